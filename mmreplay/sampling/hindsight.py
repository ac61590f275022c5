"""Hindsight relabelling: transitions as if their goal had been one that was in fact reached."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mmreplay._util.values import MAX_ID, Array, Ids, as_array, one_of, real_number
from mmreplay.errors import ArgumentError, CastError
from mmreplay.sampling.columns import column
from mmreplay.schema import Leaf
from mmreplay.storage.store import Store

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Hindsight:
    """Gives a `share` of the rows of a batch a new goal from their own run.

    `reward(achieved, desired)` takes two arrays of goals and returns one reward for each row.
    The goal is what was achieved at a step from this one on ("future"), at the run's last step
    ("final"), or at any held step of the run ("episode"). Observations must be dicts.
    """

    reward: Callable[[Array, Array], Any]
    strategy: Literal["future", "final", "episode"] = "future"
    share: float = 0.8
    _: KW_ONLY
    achieved_key: str = "achieved_goal"
    desired_key: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.reward):
            raise CastError(f"reward: expected a function, got {self.reward!r}")
        one_of(self.strategy, "strategy", ("future", "final", "episode"))
        real_number(self.share, "share", 0.0, 1.0)


class Relabelling:
    """The new goals of one batch, whose rows begin at the ids `firsts`."""

    def __init__(self, store: Store, how: Any, firsts: Ids, rng: "Generator") -> None:
        if not isinstance(how, Hindsight):
            raise CastError(f"hindsight: expected a mmreplay.Hindsight, got {how!r}")
        self._store, self._how = store, how
        self._check_goals()
        log = store.log
        self.chosen = rng.random(len(firsts)) < how.share
        counts, sources = log.reach(firsts, MAX_ID, True)
        if how.strategy != "final":
            earliest = -log.behind(firsts) if how.strategy == "episode" else 0
            sources = log.offsets(firsts, rng.integers(earliest, counts))
        self._goals = column(store, f"next_obs.{how.achieved_key}", sources)
        unknown = ~log.endings(sources)[2]
        self._goals[unknown] = column(store, f"obs.{how.achieved_key}", sources[unknown])

    def _check_goals(self) -> None:
        obs = (self._store.columns.schema or {}).get("obs")
        keys = self._how.achieved_key, self._how.desired_key
        goals = [obs.get(key) if isinstance(obs, dict) else None for key in keys]
        shapes = [goal.shape for goal in goals if isinstance(goal, Leaf)]
        if len(shapes) < 2 or shapes[0] != shapes[1]:
            names = [leaf.name for leaf in self._store.columns.observed]
            raise ArgumentError(
                f"hindsight: expected obs to have arrays {keys[0]!r} and {keys[1]!r} of one shape, "
                f"got {names}"
            )

    def spare_unknown(self, ids: Ids, has_next_obs: Array) -> None:
        """Leaves alone the rows that have a step whose outcome, and so whose reward, is unknown."""
        self.chosen &= (has_next_obs | (ids < 0)).all(axis=tuple(range(1, ids.ndim)))

    def rewards(self, window: Ids, stored: Array) -> Array:
        rewards = stored.astype(np.promote_types(stored.dtype, np.float32))
        places = self._places(window >= 0)
        if len(places[0]):
            achieved = column(self._store, f"next_obs.{self._how.achieved_key}", window[places])
            new = as_array(self._how.reward(achieved, self._goals[places[0]]), "hindsight reward")
            expected = (len(achieved), *stored.shape[window.ndim :])
            if new.shape != expected:
                raise ArgumentError(f"hindsight reward: expected shape {expected}, got {new.shape}")
            rewards[places] = new
        return rewards

    def set_goals(self, obs: Any, real: Array) -> None:
        if isinstance(obs, dict) and self._how.desired_key in obs:
            places = self._places(real)
            obs[self._how.desired_key][places] = self._goals[places[0]]

    def _places(self, real: Array) -> tuple[Array, ...]:
        return np.nonzero(real & self.chosen.reshape(-1, *[1] * (real.ndim - 1)))
