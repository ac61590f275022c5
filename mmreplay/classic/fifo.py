"""A first-in, first-out list of [state, action, reward, next_state, done]."""

import math
from typing import Any

import numpy as np

from mmreplay._util.values import Array, as_array, whole_number
from mmreplay.classic._adapter import FLOAT64, Adapter, Path, flat
from mmreplay.errors import ArgumentError, CastError, EmptyError
from mmreplay.schema import Field

__all__ = ["Memory"]

_PARTS = ("state", "action", "reward", "next_state", "done")


class Memory(Adapter):
    """Stores float64, so that an int may be followed by a float; only uint8 states stay so.

    A sample has the dtypes that NumPy would give to all that was added.
    """

    def __init__(
        self, memory_size: int, act_dim: int, obs_dim: int, *, path: Path = None, seed: Any = None
    ) -> None:
        self.memory_size = whole_number(memory_size, "memory_size", 1)
        self.act_dim = whole_number(act_dim, "act_dim", 1)
        self.obs_dim = whole_number(obs_dim, "obs_dim", 1)
        action = Field((self.act_dim,) if self.act_dim > 1 else None)
        schema = {"obs": Field((self.obs_dim,)), "action": action, "reward": FLOAT64}
        super().__init__("fifo.Memory", path, seed, self.memory_size, schema=schema)

    def add(self, experience: Any) -> None:
        if not np.iterable(experience) or len(experience := list(experience)) != len(_PARTS):
            raise ArgumentError(f"experience: expected [{', '.join(_PARTS)}]")
        parts = [_exact(value, name) for value, name in zip(experience, _PARTS, strict=True)]
        with self._handle.lock:
            seen = self._notes.get("dtypes") or [part.dtype.str for part in parts]
            shapes = self._notes.get("shapes") or [
                (self.act_dim,) if self.act_dim > 1 else parts[i].shape for i in (1, 2, 4)
            ]
            states = (
                np.dtype(np.uint8)
                if self._notes.get("bytes", parts[0].dtype == np.uint8)
                else FLOAT64
            )
            state, next_state = (flat(parts[i], self.obs_dim, _PARTS[i], states) for i in (0, 3))
            action, rewards, dones = (
                self._shaped(parts[i], shape, _PARTS[i])
                for i, shape in zip((1, 2, 4), shapes, strict=True)
            )
            reward = parts[2].item() if parts[2].size == 1 else rewards.mean()
            extras = {"rewards": rewards, "dones": dones}
            self.replay.add(state, action, reward, next_state, bool(dones.all()), extras=extras)
            dtypes = [
                np.promote_types(a, part.dtype).str for a, part in zip(seen, parts, strict=True)
            ]
            self._notes.update(dtypes=dtypes, shapes=shapes, bytes=states != FLOAT64)

    def _shaped(self, part: Array, shape: Any, name: str) -> Array:
        if self.act_dim > 1 and part.size == 1 and name != "action":
            return np.full(shape, flat(part, 1, name)[0])
        return flat(part, math.prod(shape), name).reshape(shape)

    def select_sample(self, batch_size: int) -> list[Array]:
        """[states, actions, rewards, next_states, dones] of distinct rows."""
        count = whole_number(batch_size, "batch_size", 0)
        with self._handle.lock:
            held = self.replay.ids
            if count > len(held):
                raise EmptyError(f"cannot select {count} of the {len(held)} rows held")
            batch = self.replay.get(self._distinct_ids(count))
            parts = (
                batch.obs,
                batch.action,
                batch.extras["rewards"],
                batch.next_obs,
                batch.extras["dones"],
            )
            return [
                p.astype(d, copy=False) for p, d in zip(parts, self._notes["dtypes"], strict=True)
            ]

    def clear_memory(self) -> None:
        self.replay.clear()

    def _container_size(self) -> int:
        return len(self.replay)

    @property
    def container_size(self) -> int:
        return len(self.replay)


def _exact(value: Any, name: str) -> Array:
    array = as_array(value, name)
    wide = array.dtype.kind in "iu" and array.dtype.itemsize == 8 and array.size
    if wide and not -(2**53) <= int(array.min()) <= int(array.max()) <= 2**53:
        raise CastError(f"{name}: expected integers that fit float64, up to 2**53 in size")
    return array
