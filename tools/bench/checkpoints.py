"""Commit, snapshot and open, beside saving a NumPy ring: python -m tools.bench.checkpoints"""

import argparse
import itertools
import os
import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay
from tools.bench.atari_play import Play, play
from tools.bench.measure import print_machine, print_table, scratch, seconds

ROUNDS = 15


def save_ring(recording: Play, size: int, folder: Path) -> float:
    """The cheapest ring to save, which holds each frame once."""
    columns = recording.frames, recording.actions, recording.rewards, recording.ends
    ring = [np.resize(column, (size, *column.shape[1:])) for column in columns]

    def save() -> None:
        with open(folder / "ring.npy", "wb") as file:
            for column in ring:
                np.save(file, column)
            file.flush()
            os.fsync(file.fileno())

    return seconds(save)


def measure(recording: Play, size: int, folder: Path) -> list[float]:
    steps, times = itertools.cycle(list(recording.steps())), []
    with mmreplay.open(folder / "store", capacity=size) as replay:

        def add(count: int) -> None:
            for step in itertools.islice(steps, count):
                replay.add(*step)

        add(size)
        for _ in range(ROUNDS):
            add(10_000)
            replay.commit()
            add(1000)
            commit = seconds(replay.commit)
            add(1000)
            snapshot = seconds(partial(replay.snapshot, folder / "snapshot"))
            opening = seconds(lambda: mmreplay.open(folder / "store", "r").sample(32))
            times.append([commit, snapshot, opening])
            shutil.rmtree(folder / "snapshot")
    return [statistics.median(found) for found in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    size, recording = parser.parse_args().size, play("ms_pacman")
    print_machine()
    found = []
    for work, count in ((save_ring, size), (measure, size), (measure, 10 * size)):
        with scratch() as folder:
            found.append(work(recording, count, folder))
    ring, small, large = found
    print(f"Saving and syncing a NumPy ring of {size:,}: {ring:.1f} s\n")
    names = ["commit of 1,000 steps", "snapshot", "open to first batch"]
    print_table(
        ["", f"{size:,}, ms", "% of saving the ring", f"{10 * size:,}, ms", "times slower"],
        (
            [name, a * 1e3, 100 * a / ring, b * 1e3, b / a]
            for name, a, b in zip(names, small, large, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
