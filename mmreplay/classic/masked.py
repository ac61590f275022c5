"""Single screens in; stacks out, with masks for the frames before an episode's start."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mmreplay._util.values import Array, Ids, whole_number
from mmreplay.classic._adapter import Adapter, Path, shape_of, single
from mmreplay.errors import ArgumentError, EmptyError, OutOfRangeError
from mmreplay.sampling.options import MAX_HISTORY
from mmreplay.schema import Field, Leaf, declare

__all__ = ["ReplayMemory"]

_ACTION, _REWARD, _FLAG = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(bool)


class ReplayMemory(Adapter):
    """The k-th append has the id k. It waits in the notes until its successor is appended."""

    def __init__(
        self,
        input_shape: Any,
        input_dtype: DTypeLike,
        capacity: int,
        frame_history: int,
        *,
        path: Path = None,
        seed: Any = None,
    ) -> None:
        self.capacity = whole_number(capacity, "capacity", 1)
        self.frame_history = whole_number(frame_history, "frame_history", 1, MAX_HISTORY)
        screen = Field(shape_of(input_shape, "input_shape"), input_dtype)
        schema = declare({"obs": screen, "action": ((), _ACTION), "reward": ((), _REWARD)})
        self._screen = Leaf("S1", schema["obs"].shape, schema["obs"].dtype)
        super().__init__(
            "masked.ReplayMemory", path, seed, self.capacity, schema=schema, stack=None
        )

    def append(self, S1: Any, A: Any, R: Any, S2: Any, T: Any) -> None:
        """A step's successor is the next `S1`. `S2` counts only at a terminal step."""
        step = self._screen.convert(S1), single(A, "A", _ACTION), single(R, "R", _REWARD)
        terminal = single(T, "T", _FLAG)
        with self._handle.lock:
            waiting = self._notes.get("waiting")
            if waiting is not None:
                screen, action, reward = waiting
                self.replay.add(screen, action, reward, step[0], False)
                self._notes["waiting"] = None
            if terminal:
                self.replay.add(*step, self._final_screen(S2), True)
            else:
                if waiting is None:
                    self._handle.write(lambda _: None)  # fails as any other write would
                self._notes["waiting"] = [step[0].copy(), int(step[1]), float(step[2])]

    def _final_screen(self, screen: Any) -> Array | None:
        try:
            return self._screen.convert(screen)
        except ArgumentError:
            return None

    @property
    def _appended(self) -> int:
        return self.replay.added + (self._notes.get("waiting") is not None)

    def size(self) -> int:
        return min(self._appended - self.replay.ids.start, self.capacity)

    @property
    def t(self) -> int:
        return self._appended % self.capacity

    @property
    def filled(self) -> bool:
        return self.size() == self.capacity

    def _readable(self) -> range:
        """The steps whose history has not been overwritten, and whose successor has come."""
        oldest, added = self._appended - self.size(), self.replay.added
        whole = oldest + self.frame_history - 1
        if oldest:
            starts = self.replay.column("is_first", range(oldest, min(whole, added))).tolist()
            oldest = oldest + starts.index(True) if True in starts else whole
        return range(oldest, added)

    def get_sample(self, index: int) -> tuple[Any, ...]:
        """(S0, a, r, S1, t, mask, mask2) of the step in a slot."""
        slot = whole_number(index, "index", -(2**62))
        with self._handle.lock:
            newest = self._appended - 1
            step = newest - (newest - slot) % self.capacity
            if not 0 <= slot < self.capacity or step <= newest - self.size():
                raise OutOfRangeError(f"index: slot {slot} holds no step")
            if step not in self._readable():
                why = (
                    "successor has not come"
                    if step == self.replay.added
                    else "history is overwritten"
                )
                raise OutOfRangeError(f"index: the step in slot {slot} cannot be read: its {why}")
            return tuple(part[0] for part in self._read(np.array([step])))

    def sample(self, n: int) -> tuple[Array, ...]:
        """The seven parts of `get_sample`, each for `n` draws with replacement."""
        count = whole_number(n, "n", 0, 2**31)
        with self._handle.lock:
            steps = self._readable()
            if not steps:
                raise EmptyError("cannot sample: no step has both its history and its successor")
            return self._read(self._handle.rng.integers(steps.start, steps.stop, count))

    def _read(self, ids: Ids) -> tuple[Array, ...]:
        batch = self.replay.get(ids, history=self.frame_history)
        mask = batch.history_mask.astype(np.float32)
        mask2 = np.ones_like(mask)
        mask2[:, :-1] = mask[:, 1:]
        last = (0, *range(2, batch.obs.ndim), 1)
        before, after = batch.obs.transpose(last), batch.next_obs.transpose(last)
        return before, batch.action, batch.reward, after, batch.terminated, mask, mask2
