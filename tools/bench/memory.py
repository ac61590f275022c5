"""Memory over three wraps, noise frames and import time: python -m tools.bench.memory"""

import argparse
import itertools
import statistics
import subprocess
import sys

import numpy as np

import mmreplay
from tools.bench.atari_play import FRAME_BYTES, play
from tools.bench.measure import anonymous_bytes, folder_bytes, print_machine, print_table, scratch


def wraps(capacity: int) -> None:
    """A DQN's pattern: one batch of 32 for every 256 steps, over a recording played in a loop."""
    recording, rows = play("ms_pacman"), []
    steps = itertools.cycle(list(recording.steps()))
    before = anonymous_bytes()
    with scratch() as folder, mmreplay.open(folder, capacity=capacity) as replay:
        for wrap in range(4):
            peak = 0
            for i, step in enumerate(itertools.islice(steps, capacity)):
                replay.add(*step)
                if i % 256 == 0:
                    replay.sample(32)
                    peak = max(peak, anonymous_bytes())
            replay.commit()
            rows.append([wrap, (peak - before) / 1e6, folder_bytes(folder) / 1e6])
    print_table(["wraps", "peak anonymous memory added, MB", "disk, MB"], rows)


def noise() -> None:
    frames = np.random.default_rng(0).integers(256, size=(20_004, 84, 84), dtype=np.uint8)
    with scratch() as folder:
        with mmreplay.open(folder) as replay:
            for i in range(20_000):
                replay.add(frames[i : i + 4], 0, 0.0, frames[i + 1 : i + 5], False)
        print(f"Noise: {folder_bytes(folder) / 20_000 / FRAME_BYTES:.4f} frames per transition")


def import_time() -> None:
    for statement in ("import mmreplay", "from mmreplay import open"):
        code = f"import numpy; from time import time; t = time(); {statement}; print(time() - t)"
        times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
        print(f"{statement}, after NumPy: {statistics.median(times) * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    print_machine()
    wraps(parser.parse_args().capacity)
    noise()
    import_time()


if __name__ == "__main__":
    main()
