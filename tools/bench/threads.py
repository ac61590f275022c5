"""How long `add` takes beside a thread that loops `sample(512)`: python -m tools.bench.threads"""

import argparse
import threading
import time
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

import mmreplay
from tools.bench.atari_play import play
from tools.bench.measure import print_machine, print_table, scratch

ADDS = 1000
ROUNDS = 5


def add_times(
    writer: mmreplay.Replay, sampled: mmreplay.Replay, steps: Iterator[tuple], pause: float
) -> list[float]:
    """In microseconds. The pause stands for the environment's step."""
    done = threading.Event()

    def keep_sampling() -> None:
        while not done.is_set():
            sampled.sample(512)

    thread = threading.Thread(target=keep_sampling)
    thread.start()
    times = []
    for step in islice(steps, ADDS):
        time.sleep(pause)
        start = time.perf_counter()
        writer.add(*step)
        times.append((time.perf_counter() - start) * 1e6)
    done.set()
    thread.join()
    return times


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    recording = list(play("ms_pacman").steps())
    rows = []
    for sampler in (mmreplay.Uniform(), mmreplay.Prioritized()):
        with scratch() as folder, mmreplay.open(folder / "store", sampler=sampler) as writer:
            steps = cycle(recording)
            for step in islice(steps, len(recording)):
                writer.add(*step)
            writer.commit()
            sampled = writer, mmreplay.open(writer.path, "r")
            rounds = [[add_times(writer, s, steps, 2e-4) for s in sampled] for _ in range(ROUNDS)]
        same, other = np.percentile(rounds, [50, 99], axis=(0, 2)).T
        rows.append(
            [type(sampler).__name__, same[0], other[0], same[0] / other[0], same[1], other[1]]
        )
    head = ["same handle, median µs", "another", "ratio", "same, 99th percentile", "another"]
    print_table(["sampler", *head], rows)


if __name__ == "__main__":
    main()
