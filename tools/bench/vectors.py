"""Thousands of simulated robots, beside a NumPy ring: python -m tools.bench.vectors"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

import mmreplay
from tools.bench.measure import folder_bytes, print_machine, print_table, race, scratch, seconds

OBS_FLOATS = 48
ACTION_FLOATS = 12
DATA_BYTES = 4 * (OBS_FLOATS + ACTION_FLOATS + 1) + 1
EPISODE_STEPS = 500
STEPS_IN_A_TURN = 20

Step = tuple[np.ndarray, ...]


class Ring:
    """It keeps obs and next_obs side by side, and its capacity is a whole number of steps."""

    def __init__(self, capacity: int, example: Step) -> None:
        self.columns = [np.zeros((capacity, *part.shape[1:]), part.dtype) for part in example]
        self.capacity = capacity
        self.added = 0
        self.rng = np.random.default_rng(0)

    def add_batch(self, *step: np.ndarray) -> None:
        start = self.added % self.capacity
        for column, part in zip(self.columns, step, strict=True):
            column[start : start + len(part)] = part
        self.added += len(step[0])

    def sample(self, count: int) -> list[np.ndarray]:
        rows = self.rng.integers(self.capacity, size=count)
        return [column.take(rows, 0) for column in self.columns]


def simulate(envs: int) -> Iterator[Step]:
    """Random floats, which no codec shrinks."""
    rng = np.random.default_rng(0)
    obs = rng.random((envs, OBS_FLOATS), np.float32)
    while True:
        next_obs = rng.random(obs.shape, np.float32)
        action = rng.random((envs, ACTION_FLOATS), np.float32)
        ended = rng.random(envs) < 1 / EPISODE_STEPS
        yield obs, action, rng.random(envs, np.float32), next_obs, ended
        obs = next_obs.copy()
        obs[ended] = rng.random((ended.sum(), OBS_FLOATS), np.float32)


def measure(envs: int, rows: int, total_steps: int) -> list[float]:
    """The first pass is not timed, so that the ring does not pay for fresh pages."""
    capacity = rows // envs * envs
    ring = Ring(capacity, next(simulate(envs)))
    with scratch() as folder, mmreplay.open(folder / "store", capacity=capacity, seed=0) as replay:
        buffers = {"ours": replay, "ring": ring}
        steps = {name: simulate(envs) for name in buffers}

        def add(name: str, count: int) -> float:
            add_batch = buffers[name].add_batch
            return sum(seconds(partial(add_batch, *next(steps[name]))) for _ in range(count))

        for name in buffers:
            add(name, capacity // envs)
        replay.commit()
        spent = dict.fromkeys(buffers, 0.0)
        for _ in range(total_steps // STEPS_IN_A_TURN):
            for name in buffers:
                spent[name] += add(name, STEPS_IN_A_TURN)
        spent["ours"] += seconds(replay.commit)
        draws = race({name: partial(b.sample, 8192) for name, b in buffers.items()}, 50, rounds=9)
        size = folder_bytes(folder) / len(replay)
    return [
        spent["ours"] / total_steps * 1e6,
        spent["ours"] / spent["ring"],
        draws["ours"] * 1e6,
        draws["ring"] / draws["ours"],
        size,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", type=int, default=[4096, 65_536])
    parser.add_argument("--rows", type=int, default=1_000_000)
    args = parser.parse_args()
    print_machine()
    head = ["envs", "add_batch, mean µs", "in rings", "sample(8192), µs", "ring / ours"]
    print_table(
        [*head, f"bytes a row, for {DATA_BYTES} of data"],
        ([envs, *measure(envs, args.rows, 4000 * 4096 // envs // 20 * 20)] for envs in args.envs),
    )


if __name__ == "__main__":
    main()
