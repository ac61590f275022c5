"""Whole channel-last stacks, one row for each environment; uniform or prioritized."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._util.state import Seed
from mmreplay._util.values import Array, Ids, as_array, as_ids, whole_number
from mmreplay.batch import Batch
from mmreplay.classic._adapter import Adapter, Path, shape_of
from mmreplay.errors import ArgumentError, OutOfRangeError
from mmreplay.sampling import samplers
from mmreplay.sampling.samplers import Prioritized
from mmreplay.schema import MAX_STACK_DEPTH, Field, Stack
from mmreplay.sources.adding import transitions_of

__all__ = ["PriorityExperienceReplay", "ReplayMemory"]

_NEW_ERROR = 0.5
_STREAMS = 4096  # The rows of one `append` go round so many.


class _Windowed(Adapter):
    _kind = "ReplayMemory"
    _priority: float | None = None

    def __init__(
        self,
        max_size: int,
        window_size: int,
        input_shape: Sequence[int],
        *,
        path: Path = None,
        seed: Seed = None,
    ) -> None:
        depth = whole_number(window_size, "window_size", 1)
        image = shape_of(input_shape, "input_shape")
        if len(image) < 2:
            raise ArgumentError(f"input_shape: expected a height and a width, got {input_shape}")
        self._shape = (*image[:2], depth)
        super().__init__(
            f"windowed.{self._kind}",
            path,
            seed,
            whole_number(max_size, "max_size", 1),
            schema={"obs": Field(self._shape), "reward": "float64"},
            stack=Stack(depth, 2) if depth <= MAX_STACK_DEPTH else None,
        )

    def __len__(self) -> int:
        return len(self.replay)

    def append(
        self,
        old_state: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        new_state: ArrayLike,
        is_terminal: ArrayLike,
    ) -> None:
        """Each argument is a sequence with one item for each environment."""
        given = {"old_state": old_state, "action": action, "reward": reward}
        given |= {"new_state": new_state, "is_terminal": is_terminal}
        arrays = {name: as_array(value, name) for name, value in given.items()}
        lengths = {name: len(array) if array.ndim else None for name, array in arrays.items()}
        count = lengths["reward"]
        if count is None or any(length != count for length in lengths.values()):
            raise ArgumentError(f"append: expected sequences of one length, got {lengths}")
        if count:
            for name in ("old_state", "new_state"):
                arrays[name] = self._stacks(arrays[name], name)
            before, actions, rewards, after, ends = arrays.values()
            streams = np.arange(count) % _STREAMS
            step = before, actions, rewards, after, ends.reshape(-1), False
            rows = transitions_of(step, None, streams, count)
            if self._priority is not None:
                samplers.require_priorities(self.replay.sampler, "priority")
                rows.priorities = np.full(count, self._priority, np.float32)
            self._table.append(rows)

    def _stacks(self, states: Array, name: str) -> Array:
        """Axes of length 1 may come and go, and a state may be flat; nothing else may differ."""
        given = [length for length in states.shape[1:] if length != 1]
        wanted = [length for length in self._shape if length != 1]
        if given not in (wanted, [math.prod(wanted)]):
            raise ArgumentError(
                f"{name}: expected states of shape {self._shape}, got {states.shape[1:]}"
            )
        return states.reshape(-1, *self._shape)

    def _ids(self, indexes: ArrayLike) -> Ids:
        places = as_ids(indexes, "indexes").reshape(-1)
        held = self.replay.ids
        outside = places[(places < -len(held)) | (places >= len(held))]
        if outside.size:
            raise OutOfRangeError(f"indexes: {outside[0]} is outside the {len(held)} rows held")
        return np.where(places < 0, held.stop, held.start) + places


def _as_list(batch: Batch) -> list[Array]:
    return [batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated]


class ReplayMemory(_Windowed):
    def sample(self, batch_size: int, indexes: ArrayLike | None = None) -> list[Array]:
        """[old_states, actions, rewards, new_states, terminals] of distinct rows.

        At most `batch_size` are drawn. `indexes` names the rows instead, counted from the oldest.
        """
        with self._table.lock:
            if indexes is not None:
                ids = self._ids(indexes)
            else:
                count = min(whole_number(batch_size, "batch_size", 0), len(self))
                ids = self._distinct_ids(count)
            if self.replay.added:
                return _as_list(self.replay.get(ids))
        states = np.empty((0, *self._shape))
        return [states, np.empty(0, int), np.empty(0), states.copy(), np.empty(0, bool)]


class PriorityExperienceReplay(_Windowed):
    """Mass is ``(error + e) ** a``. Both can be assigned, and are kept with the store."""

    _kind = "PriorityExperienceReplay"
    _priority = _NEW_ERROR

    def __init__(
        self,
        max_size: int,
        window_size: int,
        input_shape: Sequence[int],
        *,
        path: Path = None,
        seed: Seed = None,
    ) -> None:
        super().__init__(max_size, window_size, input_shape, path=path, seed=seed)
        if not isinstance(self.replay.sampler, Prioritized):
            self.replay.sampler = Prioritized(alpha=0.6, epsilon=0.01, stratified=True)

    @property
    def _sampler(self) -> Prioritized:
        sampler = self.replay.sampler
        samplers.require_priorities(sampler, "PriorityExperienceReplay")
        assert isinstance(sampler, Prioritized)
        return sampler

    @property
    def e(self) -> float:
        return self._sampler.epsilon

    @e.setter
    def e(self, value: float) -> None:
        self.replay.sampler = replace(self._sampler, epsilon=value)

    @property
    def a(self) -> float:
        return self._sampler.alpha

    @a.setter
    def a(self, value: float) -> None:
        self.replay.sampler = replace(self._sampler, alpha=value)

    def sample(
        self, batch_size: int, indexes: ArrayLike | None = None
    ) -> tuple[list[Array], Ids, Array, float, int]:
        """(rows, handles, masses, total mass, rows held): a row from each part of the mass."""
        replay = self.replay
        with self._table.lock:
            batch = replay.sample(batch_size) if indexes is None else replay.get(self._ids(indexes))
            masses = self._table.masses(batch.ids)
            return _as_list(batch), batch.ids, masses, replay.total_mass, len(replay)

    def update(self, idx_list: ArrayLike, error_list: ArrayLike) -> None:
        """A signed error counts by its size. Handles of rows that have left are skipped."""
        errors = as_array(error_list, "error_list")
        self.replay.update_priorities(idx_list, np.abs(errors * 1.0))
