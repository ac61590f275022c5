"""An on-policy buffer that fills once, is read, and is emptied."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._util.state import Seed
from mmreplay._util.values import Array, whole_number
from mmreplay.classic._adapter import FLOAT64, Adapter, Path, flat, single

__all__ = ["ReplayBuffer"]

_EXTRAS = ("v", "v_next", "max_v_next", "logprob", "done")


class ReplayBuffer(Adapter):
    def __init__(
        self, max_len: int, obs_dim: int, action_dim: int, *, path: Path = None, seed: Seed = None
    ) -> None:
        self.max_len = whole_number(max_len, "max_len", 1)
        self._obs_dim = whole_number(obs_dim, "obs_dim", 1)
        self._action_dim = whole_number(action_dim, "action_dim", 1)
        self._has_warned = False
        schema = {
            "obs": ((self._obs_dim,), FLOAT64),
            "action": ((self._action_dim,), FLOAT64),
            "reward": ((), FLOAT64),
            "extras": dict.fromkeys(_EXTRAS, ((), FLOAT64)),
        }
        super().__init__("rollout.ReplayBuffer", path, seed, self.max_len, schema=schema)

    @property
    def cur_ind(self) -> int:
        return len(self.replay)

    @property
    def is_full(self) -> bool:
        return len(self.replay) >= self.max_len

    def add_entry(
        self,
        state: ArrayLike,
        next_state: ArrayLike,
        action: ArrayLike,
        v: ArrayLike,
        v_next: ArrayLike,
        max_v_next: ArrayLike,
        logprob: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
    ) -> None:
        """When the buffer is full the entry is dropped, with a warning the first time."""
        values = zip(_EXTRAS, (v, v_next, max_v_next, logprob, done), strict=True)
        extras = {name: single(value, name) for name, value in values}
        step = (
            flat(state, self._obs_dim, "state"),
            flat(action, self._action_dim, "action"),
            single(reward, "reward"),
            flat(next_state, self._obs_dim, "next_state"),
        )
        with self._table.lock:
            if not self.is_full:
                self.replay.add(*step, bool(extras["done"]), extras=extras)
            elif not self._has_warned:
                self._has_warned = True
                message = (
                    f"the buffer is full at {self.max_len} entries; more are dropped until empty()"
                )
                warnings.warn(message, stacklevel=2)

    def empty(self) -> None:
        self.replay.clear()

    def sample(self, num_samples: int) -> tuple[Array, ...]:
        """(states, next_states, actions, vs, next_vs, max_next_vs, logprobs, rewards, dones).

        The rows are distinct. If no more than `num_samples` are held, all come back in order.
        """
        count = whole_number(num_samples, "num_samples", 0)
        with self._table.lock:
            held = self.replay.ids
            if not held:
                widths = self._obs_dim, self._obs_dim, self._action_dim
                vectors = [np.empty((0, width)) for width in widths]
                scalars = [np.empty(0) for _ in ("reward", *_EXTRAS)]
                return (*vectors, *scalars)
            batch = self.replay.get(self._distinct_ids(count) if count < len(held) else held)
        *values, dones = (batch.extras[name] for name in _EXTRAS)
        return batch.obs, batch.next_obs, batch.action, *values, batch.reward, dones
