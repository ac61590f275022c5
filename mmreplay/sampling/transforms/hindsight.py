"""Hindsight relabelling: transitions as if their goal had been one that was in fact reached."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from mmreplay._util.values import MAX_ID, Array, Ids, as_array, one_of, real_number
from mmreplay.errors import ArgumentError, CastError
from mmreplay.sampling.queries import column
from mmreplay.schema import Leaf
from mmreplay.storage.pin import Pin

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Hindsight:
    """Gives a `share` of the rows of a batch a new goal from their own run.

    `reward(achieved, desired)` takes two arrays of goals and returns one reward for each row.
    The goal is what was achieved at a step from this one on ("future"), at the run's last step
    ("final"), or at any held step of the run ("episode"). Observations must be dicts.
    """

    reward: Callable[[Array, Array], object]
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


Hindsight.__module__ = "mmreplay"  # Saved pickles name no private module.


class Relabelling:
    """The new goals of one batch, whose rows begin at the ids `firsts`."""

    def __init__(self, pin: Pin, how: Hindsight, firsts: Ids, rng: "Generator") -> None:
        self._pin = pin
        self._how = how
        self._check_goals()
        self.has_framed_goals = f"obs.{how.desired_key}" in pin.columns.frame_names
        log = pin.log
        self.chosen = rng.random(len(firsts)) < how.share
        counts, self._goal_ids = log.reach(firsts, MAX_ID, sequence=True)
        if how.strategy != "final":
            earliest = -log.behind(firsts) if how.strategy == "episode" else 0
            self._goal_ids = log.offsets(firsts, rng.integers(earliest, counts))

    @cached_property
    def _goals(self) -> Array:
        key = self._how.achieved_key
        goals: Array = column(self._pin, self._goal_ids, f"next_obs.{key}")
        unknown = ~self._pin.log.endings(self._goal_ids)[2]
        goals[unknown] = column(self._pin, self._goal_ids[unknown], f"obs.{key}")
        return goals

    def _check_goals(self) -> None:
        obs = (self._pin.columns.schema or {}).get("obs")
        keys = self._how.achieved_key, self._how.desired_key
        goals = [obs.get(key) if isinstance(obs, dict) else None for key in keys]
        shapes = [goal.shape for goal in goals if isinstance(goal, Leaf)]
        if len(shapes) < 2 or shapes[0] != shapes[1]:
            names = [leaf.name for leaf in self._pin.columns.observed]
            raise ArgumentError(
                f"hindsight: expected obs to have arrays {keys[0]!r} and {keys[1]!r} of one shape, "
                f"got {names}"
            )

    def spare_unknown(self, ids: Ids, has_next_obs: Array) -> None:
        """Leaves alone the rows that have a step whose outcome, and so whose reward, is unknown."""
        self.chosen &= (has_next_obs | (ids < 0)).all(axis=tuple(range(1, ids.ndim)))

    def rewards(self, horizon: Ids, stored: Array) -> Array:
        rewards = stored.astype(np.promote_types(stored.dtype, np.float32))
        places = self._places(horizon >= 0)
        if len(places[0]):
            achieved = column(self._pin, horizon[places], f"next_obs.{self._how.achieved_key}")
            new = as_array(self._how.reward(achieved, self._goals[places[0]]), "hindsight reward")
            expected = (len(achieved), *stored.shape[horizon.ndim :])
            if new.shape != expected:
                raise ArgumentError(f"hindsight reward: expected shape {expected}, got {new.shape}")
            rewards[places] = new
        return rewards

    def set_goals(self, obs: object, real: Array) -> None:
        if isinstance(obs, dict) and self._how.desired_key in obs:
            places = self._places(real)
            obs[self._how.desired_key][places] = self._goals[places[0]]

    def _places(self, real: Array) -> tuple[Array, ...]:
        return np.nonzero(real & self.chosen.reshape(-1, *[1] * (real.ndim - 1)))
