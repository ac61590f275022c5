"""The scale of Box actions. The library works in [-1, 1], and other writers in the env's bounds."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from mmreplay._util.values import Array
from mmreplay.errors import ArgumentError, warn
from mmreplay.replay import Replay

_SLACK = 1e-4  # for rounding
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Bounds:
    low: Array
    high: Array

    def to_library(self, stored: Array) -> Array:
        """Clips too, because an agent's recorded actions may overshoot the bounds."""
        shaped = stored.reshape(-1, *self.low.shape)
        scaled: Array = 2 * (shaped - self.low) / (self.high - self.low) - 1
        return np.clip(scaled, -1, 1).astype(stored.dtype)

    def to_store(self, scaled: Array) -> Array:
        stored: Array = self.low + (scaled + 1) * (self.high - self.low) / 2
        return stored.astype(scaled.dtype)

    def covers(self, other: "Bounds") -> bool:
        return bool(np.all((other.low >= self.low - _SLACK) & (other.high <= self.high + _SLACK)))

    def matches(self, other: "Bounds") -> bool:
        return self.covers(other) and other.covers(self)

    def __str__(self) -> str:
        return f"[{self.low.min():g}, {self.high.max():g}]"


_UNIT = Bounds(np.array(-1.0), np.array(1.0))


def is_scaled(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and bool(space.is_bounded())


def stored_bounds(
    replay: Replay, space: spaces.Space, *, has_model: bool, is_checkpoint: bool
) -> Bounds | None:
    """The environment's bounds if the store's actions are in those, or None for [-1, 1].

    A store on any other scale, or on an unknown one, is refused. A checkpoint has been a buffer
    before, so its values can only earn a warning.
    """
    if not is_scaled(space) or not len(replay):
        return None
    env = Bounds(space.low.astype(np.float64), space.high.astype(np.float64))
    declared = _declared(replay, space.shape)
    if declared is not None and not declared.matches(_UNIT):
        if not declared.matches(env):
            raise ArgumentError(
                f"the actions of {replay.path} are on the scale {declared}, and this environment's "
                f"on {env}. Give the environment the store's bounds with "
                "gymnasium.wrappers.RescaleAction, or choose another path."
            )
        if not (has_model or is_checkpoint):
            raise ArgumentError(
                f"the actions of {replay.path} are on the scale {declared}, and this buffer keeps "
                "them in [-1, 1]. Use it as a model's replay_buffer_class, which rescales them, or "
                "use the store itself through mmreplay.open."
            )
        return env
    if declared is None and not is_checkpoint:
        _check_undeclared(replay, env, _seen(replay, space.shape))
    elif has_model and not _UNIT.covers(seen := _seen(replay, space.shape)):
        problem = f"{replay.path} should hold actions on the scale [-1, 1], but they span {seen}"
        if not (is_checkpoint or env.matches(_UNIT)):
            raise ArgumentError(
                f"{problem}. If two scales are mixed in it, choose another path. {_way_out(env)}"
            )
        warn(f"{problem}. They are sampled as they are.")
    return None


def _check_undeclared(replay: Replay, env: Bounds, seen: Bounds) -> None:
    problem = f"{replay.path} does not say on which scale its actions are. They span {seen}"
    fits_narrower_env = _UNIT.covers(env) and env.covers(seen) and not env.matches(_UNIT)
    if not _UNIT.covers(seen) or fits_narrower_env:
        raise ArgumentError(
            f"{problem}, and Stable-Baselines3 rescales this environment's {env} to [-1, 1]. "
            f"{_way_out(env)} If they are rescaled already, give -1 and 1 there."
        )
    if env.covers(seen) and not env.matches(_UNIT):
        warn(
            f"{problem}, and are taken to be rescaled from this environment's {env} to [-1, 1] "
            f"already. {_way_out(env)}"
        )


def _way_out(env: Bounds) -> str:
    low, high = (b.item(0) if np.ptp(b) == 0 else b.tolist() for b in (env.low, env.high))
    return (
        "If all are on the environment's scale, open the store and set "
        f'metadata["action_space"] = {{"type": "Box", "low": {low}, "high": {high}}}.'
    )


def _declared(replay: Replay, shape: tuple[int, ...]) -> Bounds | None:
    try:
        space = replay.metadata["action_space"]
        low = np.broadcast_to(np.array(space["low"], np.float64), shape)
        high = np.broadcast_to(np.array(space["high"], np.float64), shape)
    except (LookupError, TypeError, ValueError):  # the metadata is the user's, and may be anything
        return None
    return Bounds(low, high)


def _seen(replay: Replay, shape: tuple[int, ...]) -> Bounds:
    """The least and the greatest value of each component."""
    low = np.full(shape, np.inf)
    high = np.full(shape, -np.inf)
    for first in range(0, len(replay), _ROWS_AT_ONCE):
        actions = replay.column("action", replay.ids[first : first + _ROWS_AT_ONCE])
        if not isinstance(actions, np.ndarray) or actions[0].size != low.size:
            raise ArgumentError(f"action: {replay.path} does not hold arrays of the shape {shape}")
        low = np.fmin(low, np.fmin.reduce(actions).reshape(shape))
        high = np.fmax(high, np.fmax.reduce(actions).reshape(shape))
    return Bounds(low, high)
