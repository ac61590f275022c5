"""The longest calls of a long run with automatic commits: python -m tools.bench.stalls"""

import argparse
import time
from itertools import cycle, islice

import numpy as np

import mmreplay
from tools.bench.atari_play import play
from tools.bench.measure import print_machine, print_table, scratch

ADDS_IN_A_STEP = 4


def run(replay: mmreplay.Replay, game: str, steps: int) -> dict[str, np.ndarray]:
    """The seconds of every call. The loop's own time between two shows what the machine does."""
    adds = np.ones(steps, np.float32)
    gaps = np.ones(steps, np.float32)
    samples = np.ones(steps // ADDS_IN_A_STEP, np.float32)
    transitions = cycle(list(play(game).steps()))
    end = time.perf_counter()
    for index, transition in enumerate(islice(transitions, steps)):
        start = time.perf_counter()
        gaps[index] = start - end
        replay.add(*transition)
        end = time.perf_counter()
        adds[index] = end - start
        if index % ADDS_IN_A_STEP == ADDS_IN_A_STEP - 1:
            start = time.perf_counter()
            replay.sample(32, overlap=True)
            end = time.perf_counter()
            samples[index // ADDS_IN_A_STEP] = end - start
    return {"add": adds, "sample(32)": samples, "the loop itself": gaps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="ms_pacman")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    args = parser.parse_args()
    print_machine()
    with scratch() as folder, mmreplay.open(folder / "store", capacity=args.capacity) as replay:
        times = run(replay, args.game, args.steps)
    rows = [
        [name, len(found), *np.quantile(found, [0.5, 0.9999, 1]) * 1e3, int((found > 0.01).sum())]
        for name, found in times.items()
    ]
    head = ["", "calls", "median, ms", "99.99th percentile", "longest", "over 10 ms"]
    print_table(head, rows)


if __name__ == "__main__":
    main()
