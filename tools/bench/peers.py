"""mmreplay and its peers behind one interface, each used in the way that it documents."""

import logging
import warnings
from pathlib import Path
from typing import Any

import cpprb
import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import mmreplay
from tools.bench.measure import folder_bytes

Array = np.ndarray
logging.getLogger("torchrl").setLevel(logging.WARNING)


class Buffer:
    """Built from a capacity, an example observation and action, and an empty folder."""

    streams = 1

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        raise NotImplementedError

    def add_batch(self, obs: Array, action: Any, reward: Any, next_obs: Array, done: Any) -> None:
        """One step of `streams` environments, for a library that was built with so many."""
        self.add(obs, action, reward, next_obs, done)

    def sample(self, count: int) -> Any:
        raise NotImplementedError

    def size(self) -> int:
        """Bytes held, in memory or on disk."""
        raise NotImplementedError

    def finish(self) -> None:
        """Ends a timed run of adds."""


class Ours(Buffer):
    def __init__(
        self, capacity: int, obs: Array, action: Any, folder: Path, **options: Any
    ) -> None:
        self.replay = replay = mmreplay.open(folder, capacity=capacity, seed=0, **options)
        self.add, self.sample, self.finish = replay.add, replay.sample, replay.commit
        self.add_batch = replay.add_batch

    def size(self) -> int:
        return folder_bytes(Path(self.replay.path))


def spaces(obs: Array, action: Any) -> tuple[gymnasium.Space, gymnasium.Space]:
    box = gymnasium.spaces.Box
    actions = box(-1, 1, np.shape(action)) if np.ndim(action) else gymnasium.spaces.Discrete(18)
    return box(0, 255, obs.shape, obs.dtype), actions


class StableBaselines(Buffer):
    lean = False

    def __init__(self, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.buffer = ReplayBuffer(
                capacity,
                *spaces(obs, action),
                device="cpu",
                n_envs=self.streams,
                optimize_memory_usage=self.lean,
                handle_timeout_termination=not self.lean,
            )
        self.sample, self.infos = self.buffer.sample, [{}] * self.streams

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        self.buffer.add(obs, next_obs, np.asarray(action), reward, done, self.infos)

    def size(self) -> int:
        return sum(value.nbytes for value in vars(self.buffer).values() if isinstance(value, Array))


class StableBaselinesLean(StableBaselines):
    lean = True


class Cpprb(Buffer):
    """With whole stacks, because its frame sharing takes only channel-last ones."""

    kind = cpprb.ReplayBuffer

    def __init__(self, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        observed = {"shape": obs.shape, "dtype": obs.dtype}
        acted = {"shape": np.shape(action) or 1, "dtype": np.asarray(action).dtype}
        fields = {"obs": observed, "act": acted, "rew": {}, "next_obs": observed, "done": {}}
        self.buffer = self.kind(capacity, fields)
        self.sample = self.buffer.sample

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        self.buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)

    def size(self) -> int:
        row = self.buffer.sample(1)
        return self.buffer.get_buffer_size() * sum(value.nbytes for value in row.values())


class CpprbPrioritized(Cpprb):
    kind = cpprb.PrioritizedReplayBuffer


class TorchRL(Buffer):
    def __init__(
        self, capacity: int, obs: Array, action: Any, folder: Path, **options: Any
    ) -> None:
        storage = LazyMemmapStorage(capacity, scratch_dir=folder)
        self.buffer, self.folder = TensorDictReplayBuffer(storage=storage, **options), folder
        self.sample = self.buffer.sample

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        after = {"observation": torch.from_numpy(next_obs), "reward": reward, "done": [done]}
        step = {"observation": torch.from_numpy(obs), "action": action, "next": after}
        self.buffer.add(TensorDict(step, []))

    def add_batch(self, obs: Array, action: Any, reward: Any, next_obs: Array, done: Any) -> None:
        after = {"observation": next_obs, "reward": reward, "done": done[:, None]}
        step = {"observation": obs, "action": action, "next": after}
        self.buffer.extend(TensorDict(step, [len(obs)]))

    def size(self) -> int:
        return folder_bytes(self.folder)


class NumpyRing(Buffer):
    """The class that people write for themselves."""

    def __init__(self, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        examples = obs, np.asarray(action), np.float32(0), obs, np.False_
        self.columns = [np.zeros((capacity, *e.shape), e.dtype) for e in examples]
        self.capacity, self.added, self.rng = capacity, 0, np.random.default_rng(0)

    def add(self, *step: Any) -> None:
        for column, value in zip(self.columns, step, strict=True):
            column[self.added % self.capacity] = value
        self.added += 1

    def sample(self, count: int) -> Any:
        rows = self.rng.integers(min(self.added, self.capacity), size=count)
        return [column[rows] for column in self.columns]

    def size(self) -> int:
        return sum(column.nbytes for column in self.columns)


class NumpyFrameRing(NumpyRing):
    """Keeps each frame once and ignores episode ends, so it does less than a correct buffer."""

    def __init__(self, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        super().__init__(capacity, obs[0], action, folder)
        del self.columns[0]

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        super().add(action, reward, next_obs[-1], done)

    def sample(self, count: int) -> Any:
        actions, rewards, frames, dones = self.columns
        rows = self.rng.integers(4, min(self.added, self.capacity), size=count)
        stacks = rows[:, None] + np.arange(-4, 0)
        return frames[stacks], actions[rows], rewards[rows], frames[stacks + 1], dones[rows]


class FiveFrameRing(NumpyFrameRing):
    """Gathers each row's five frames once, and returns obs and next_obs as two views of them.

    Indexing a sliding window copies the five in one piece, which is faster than `take`.
    """

    def __init__(self, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        super().__init__(capacity, obs, action, folder)
        windows = np.lib.stride_tricks.sliding_window_view(self.columns[2], 5, axis=0)
        self.windows = np.moveaxis(windows, -1, 1)

    def sample(self, count: int) -> Any:
        actions, rewards, _, dones = self.columns
        rows = self.rng.integers(4, min(self.added, self.capacity), size=count)
        five = self.windows[rows - 4]
        return five[:, :4], actions[rows], rewards[rows], five[:, 1:], dones[rows]


LIBRARIES = {
    "Stable-Baselines3": StableBaselines,
    "Stable-Baselines3, memory mode": StableBaselinesLean,
    "cpprb": Cpprb,
    "TorchRL memmap": TorchRL,
}
RINGS = {
    "NumPy ring": NumpyRing,
    "NumPy ring, each frame once": NumpyFrameRing,
    "NumPy ring, five frames and two views": FiveFrameRing,
}
