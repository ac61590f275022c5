"""The classic classes as people write them, in memory: models for the tests and the benchmark."""

import random
from collections import deque
from typing import Any

import numpy as np


class Masked:
    def __init__(
        self, input_shape: Any, input_dtype: Any, capacity: int, frame_history: int
    ) -> None:
        self.capacity, self.history, self.count = capacity, frame_history, 0
        self.screens = np.zeros((capacity, *input_shape), input_dtype)
        self.steps: list[Any] = [None] * capacity

    def append(self, S1: Any, A: Any, R: Any, S2: Any, T: Any) -> None:
        before = self.steps[(self.count - 1) % self.capacity]
        age = 0 if before is None or before[2] else before[3] + 1  # steps since the episode began
        final = np.array(S2) if T and np.shape(S2) == np.shape(S1) else 0
        self.screens[self.count % self.capacity] = S1
        self.steps[self.count % self.capacity] = np.uint8(A), np.float32(R), bool(T), age, final
        self.count += 1

    def is_readable(self, k: int) -> bool:
        _, _, terminal, age, _ = self.steps[k % self.capacity]
        whole = k - min(age, self.history - 1) >= max(0, self.count - self.capacity)
        return whole and (terminal or k < self.count - 1)

    def get_sample(self, slot: int) -> tuple[Any, ...]:
        action, reward, terminal, age, final = self.steps[slot]
        frames = self.screens[np.arange(slot - self.history + 1, slot + 2) % self.capacity]
        mask = (np.arange(self.history + 1) >= self.history - 1 - age).astype(np.float32)
        frames[mask == 0] = 0
        if terminal:
            frames[-1] = final
        frames = np.moveaxis(frames, 0, -1)
        return frames[..., :-1], action, reward, frames[..., 1:], terminal, mask[:-1], mask[1:]

    def sample(self, n: int) -> list[Any]:
        found = []
        while len(found) < n:
            k = random.randrange(max(0, self.count - self.capacity), self.count)
            if self.is_readable(k):
                found.append(self.get_sample(k % self.capacity))
        return list(zip(*found, strict=True))


class Windowed:
    def __init__(self, max_size: int, window_size: int, input_shape: Any) -> None:
        self.rows: deque[Any] = deque(maxlen=max_size)

    def append(self, *columns: Any) -> None:
        self.rows.extend(tuple(map(np.array, row)) for row in zip(*columns, strict=True))

    def sample(self, batch_size: int, indexes: Any = None) -> list[np.ndarray]:
        if indexes is None:
            indexes = random.sample(range(len(self.rows)), min(batch_size, len(self.rows)))
        return [np.array(part) for part in zip(*(self.rows[i] for i in indexes), strict=True)]


class Prioritized(Windowed):
    def __init__(self, max_size: int, window_size: int, input_shape: Any) -> None:
        super().__init__(max_size, window_size, input_shape)
        self.ring, self.count = np.zeros(max_size), 0

    def append(self, *columns: Any) -> None:
        super().append(*columns)
        self.count += len(columns[0])
        self.update(range(self.count - len(columns[0]), self.count), [0.5] * len(columns[0]))

    def update(self, handles: Any, errors: Any) -> None:
        for k, error in zip(handles, errors, strict=True):
            if k >= self.count - len(self.rows):
                self.ring[k % len(self.ring)] = (abs(error) + 0.01) ** 0.6

    def masses(self) -> np.ndarray:
        return np.roll(self.ring[: len(self.rows)], -self.count)

    def sample(self, batch_size: int, indexes: Any = None) -> tuple[Any, ...]:
        masses = self.masses()
        ends, parts = (
            np.cumsum(masses),
            np.arange(batch_size) + np.random.default_rng().random(batch_size),
        )
        if indexes is None:
            indexes = np.searchsorted(ends, parts / batch_size * ends[-1])
        handles = np.add(indexes, self.count - len(self.rows))
        return super().sample(batch_size, indexes), handles, masses[indexes], ends[-1], len(masses)


class Fifo:
    def __init__(self, memory_size: int, act_dim: int, obs_dim: int) -> None:
        self.rows: deque[Any] = deque(maxlen=memory_size)
        self.act_dim = act_dim

    def add(self, experience: Any) -> None:
        state, action, reward, after, done = map(np.array, experience)
        if self.act_dim > 1:
            action, reward, done = (
                np.resize(part, self.act_dim) for part in (action, reward, done)
            )
        self.rows.append((state.ravel(), action, reward, after.ravel(), done))

    def select_sample(self, batch_size: int) -> list[np.ndarray]:
        return [np.array(part) for part in zip(*random.sample(self.rows, batch_size), strict=True)]


class Text:
    def __init__(self, args: Any, agent_mode: str) -> None:
        self.rows: deque[Any] = deque(maxlen=args.replay_size)
        self.batch_size = args.batch_size

    def add(self, action: Any, reward: Any, state: Any, terminal: Any) -> None:
        self.rows.append(
            (np.uint8(action), np.float16(reward), np.array(state, "f2"), bool(terminal))
        )

    def transition(self, i: int) -> tuple[Any, ...] | None:
        if i and not self.rows[i - 1][3]:
            return self.rows[i - 1][2].astype(np.float64), *self.rows[i]
        return None

    def getMinibatch(self) -> list[np.ndarray]:
        found = []
        while len(found) < self.batch_size:
            if transition := self.transition(random.randrange(len(self.rows))):
                found.append(transition)
        return [np.array(part) for part in zip(*found, strict=True)]


class Rollout:
    def __init__(self, max_len: int, obs_dim: int, action_dim: int) -> None:
        shapes = (obs_dim,), (obs_dim,), (action_dim,), *[()] * 6
        self.columns, self.count = [np.zeros((max_len, *shape)) for shape in shapes], 0

    def add_entry(self, *entry: Any) -> None:
        if self.count < len(self.columns[0]):
            for column, value in zip(self.columns, entry, strict=True):
                column[self.count] = np.reshape(value, column.shape[1:])
            self.count += 1

    def empty(self) -> None:
        self.count = 0

    def sample(self, n: int) -> tuple[np.ndarray, ...]:
        rows = np.array(
            random.sample(range(self.count), n) if n < self.count else range(self.count), int
        )
        return tuple(column[rows] for column in self.columns)
