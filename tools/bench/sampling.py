"""Vectors, priorities and sequences, beside the peers: python -m tools.bench.sampling"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, SliceSampler, TensorDictReplayBuffer

import mmreplay
from tools.bench import peers
from tools.bench.atari_play import Play, play
from tools.bench.measure import print_machine, print_table, race, scratch

EPISODE = 1000
SLICES = {"slice_len": 64, "end_key": ("next", "done"), "cache_values": True}


class Vectors:
    """17 floats, 6 actions, in episodes of 1,000 steps. No buffer looks at the values."""

    def __init__(self, size: int) -> None:
        rng = np.random.default_rng(0)
        self.size, self.obs = size, rng.normal(size=(size + 1, 17)).astype(np.float32)
        self.actions = rng.normal(size=(size, 6)).astype(np.float32)
        self.rewards = rng.normal(size=size).astype(np.float32)
        self.ends = np.arange(size) % EPISODE == EPISODE - 1
        self.columns = self.obs[:-1], self.actions, self.rewards, self.obs[1:], self.ends

    def steps(self) -> Iterator[tuple[Any, ...]]:
        obs, actions, rewards, nexts, ends = (column[: 10 * EPISODE] for column in self.columns)
        return itertools.cycle(
            zip(obs, actions, rewards.tolist(), nexts, ends.tolist(), strict=True)
        )

    def filled(self, kind: type[peers.Buffer], folder: Path, **options: Any) -> Any:
        buffer = kind(self.size, self.obs[0], self.actions[0], folder, **options)
        if isinstance(buffer, peers.Ours):
            buffer.replay.extend(*self.columns)
            buffer.finish()
        elif isinstance(buffer, peers.TorchRL):
            buffer.buffer.extend(tensordict(*self.columns))
        elif isinstance(buffer, peers.Cpprb):
            buffer.add(*self.columns)
        else:
            for step in zip(*self.columns, strict=True):
                buffer.add(*step)
        return buffer


def tensordict(obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> TensorDict:
    after = {"observation": next_obs, "reward": reward, "done": done[:, None]}
    return TensorDict({"observation": obs, "action": action, "next": after}, [len(obs)])


def report(title: str, times: dict[str, float]) -> None:
    ours = times["mmreplay"]
    print_table(
        [title, "µs", "times mmreplay's"], ([k, t * 1e6, t / ours] for k, t in times.items())
    )


def uniform(data: Vectors, folder: Path) -> None:
    kinds = {"mmreplay": peers.Ours, **peers.LIBRARIES, "NumPy ring": peers.NumpyRing}
    buffers = {name: data.filled(kind, folder / name) for name, kind in kinds.items()}
    report("sample(256)", race({k: partial(b.sample, 256) for k, b in buffers.items()}, 1000))

    def adder(buffer: peers.Buffer, count: int) -> Callable[[], None]:
        steps = data.steps()

        def add() -> None:
            for step in itertools.islice(steps, count):
                buffer.add(*step)
            buffer.finish()

        return add

    counts = {name: 1000 if "TorchRL" in name else 20_000 for name in buffers}
    times = race({name: adder(buffers[name], n) for name, n in counts.items()}, 1, rounds=3)
    report("add", {name: time / counts[name] for name, time in times.items()})
    buffers["mmreplay"].replay.close()


def prioritized(data: Vectors, folder: Path) -> None:
    rng = np.random.default_rng(0)
    fresh = itertools.cycle(rng.exponential(size=(64, 256)))
    start, every = rng.exponential(size=data.size), np.arange(data.size)
    cpprb = data.filled(peers.CpprbPrioritized, folder).buffer
    cpprb.update_priorities(every, start)

    def ours(name: str, **options: Any) -> Callable[[], None]:
        replay = data.filled(
            peers.Ours, folder / name, sampler=mmreplay.Prioritized(**options)
        ).replay
        replay.update_priorities(every, start)
        return lambda: replay.update_priorities(replay.sample(256).ids, next(fresh))

    calls = {
        "mmreplay": ours("proportional"),
        "mmreplay, rank-based": ours("ranks", rank_based=True),
        "cpprb": lambda: cpprb.update_priorities(cpprb.sample(256)["indexes"], next(fresh)),
    }
    report("prioritized sample(256) and update", race(calls, 500))


def vector_sequences(data: Vectors, folder: Path) -> None:
    replay = data.filled(peers.Ours, folder / "ours").replay
    torchrl = data.filled(peers.TorchRL, folder / "torchrl", sampler=SliceSampler(**SLICES))
    calls = {"mmreplay": partial(replay.sample_sequences, 16, 64)}
    report("16 x 64 vectors", race(calls | {"TorchRL": partial(torchrl.sample, 16 * 64)}, 200))


def atari(recording: Play, size: int, folder: Path) -> None:
    with mmreplay.open(folder / "ours", capacity=size, sampler=mmreplay.Prioritized()) as replay:
        for step in itertools.islice(itertools.cycle(list(recording.steps())), size):
            replay.add(*step)
        replay.update_priorities(replay.ids, np.random.default_rng(0).exponential(size=size))
        replay.commit()
        plain = mmreplay.open(folder / "ours", "r", sampler=mmreplay.Uniform())
        calls = {"mmreplay": plain.sample, "prioritized, 3-step": partial(replay.sample, n_step=3)}
        for call in calls.values():  # touch the whole store: first reads pay for page faults
            for _ in range(size // 5000):
                call(512)
        for count, repeats in ((32, 500), (512, 30)):
            report(
                f"Atari sample({count})",
                race({k: partial(c, count) for k, c in calls.items()}, repeats),
            )

        # A million stacked pairs would take TorchRL 56 GB, so it holds the recording once.
        storage = LazyMemmapStorage(len(recording), scratch_dir=folder / "torchrl")
        torchrl = TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(**SLICES))
        torchrl.extend(tensordict(*map(np.array, zip(*recording.steps(), strict=True))))
        calls = {"mmreplay": partial(plain.sample_sequences, 16, 64)}
        report("16 x 64 Atari", race(calls | {"TorchRL": partial(torchrl.sample, 16 * 64)}, 10))


def main() -> None:
    parts = {part.__name__: part for part in (uniform, prioritized, vector_sequences, atari)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--size", type=int, default=1_000_000)
    args = parser.parse_args()
    print_machine()
    for name in args.parts:
        with scratch() as folder:
            data = (play("ms_pacman"), args.size) if name == "atari" else (Vectors(args.size),)
            parts[name](*data, folder)


if __name__ == "__main__":
    main()
