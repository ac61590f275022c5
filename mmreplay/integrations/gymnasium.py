"""Gymnasium wrappers that store what passes through them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from mmreplay.batch import differ
from mmreplay.errors import ArgumentError, ClosedError, needs
from mmreplay.kernel import MAX_STREAMS
from mmreplay.replay import Replay
from mmreplay.schema import build
from mmreplay.values import Array, Ids, one_of, whole_number

with needs("mmreplay[gymnasium]"):
    import gymnasium

from mmreplay.integrations import _spaces

__all__ = ["Record", "RecordVector"]

_REQUIRED = object()
_MODES = ("NextStep", "SameStep", "Disabled")


class Record(gymnasium.Wrapper):
    """Adds each step of `env` to one stream of `replay`, which stays the caller's to close.

    `info_keys` names the entries of a step's info that become extras. As a dict, it also gives the
    value to store where one is absent.
    """

    replay: Replay

    def __init__(
        self,
        env: Any,
        replay: Replay,
        *,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        stream: int = 0,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ArgumentError(f"env: expected one environment, got {env!r}; see RecordVector")
        super().__init__(env)
        self.replay, self._defaults = replay, _defaults(info_keys)
        self._stream = whole_number(stream, "stream", 0, MAX_STREAMS - 1)
        self._obs: Any = None
        self._is_first = self._ended = self._resets_itself = False
        while isinstance(env, gymnasium.Wrapper):
            self._resets_itself |= isinstance(env, gymnasium.wrappers.Autoreset)
            env = env.env
        _spaces.introduce(replay, _env_id(env), self.observation_space, self.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._is_first, self._ended = _copy(obs), True, False
        return obs, info

    def step(self, action: Any) -> Any:
        obs, taken, first = _started(self._obs), _copy(action), self._is_first
        result = next_obs, reward, terminated, truncated, info = self.env.step(action)
        self._obs, self._is_first = _copy(next_obs), self._ended and self._resets_itself
        self._ended = bool(terminated or truncated)
        if self._is_first:  # that step was the reset
            return result
        if first:
            _spaces.declare(
                self.replay, obs=(self.observation_space, obs), action=(self.action_space, taken)
            )
        extras = {key: _entry(info, key, value) for key, value in self._defaults.items()}
        fields = obs, taken, reward, next_obs, terminated, truncated
        self.replay.add(*fields, stream=self._stream, extras=extras, first=first or None)
        return result

    def close(self) -> None:
        """Closes the environment, and commits."""
        super().close()
        with suppress(ClosedError):
            self.replay.commit()


class RecordVector(gymnasium.vector.VectorWrapper):
    """Adds each real step of sub-environment i to stream `first_stream + i` of `replay`.

    `autoreset_mode` is needed only for an environment that does not declare its own.
    """

    replay: Replay

    def __init__(
        self,
        envs: Any,
        replay: Replay,
        *,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        first_stream: int = 0,
        autoreset_mode: Any = None,
    ) -> None:
        if not isinstance(envs, gymnasium.vector.VectorEnv):
            raise ArgumentError(f"envs: expected a vector environment, got {envs!r}; see Record")
        super().__init__(envs)
        self.replay, self._defaults, count = replay, _defaults(info_keys), envs.num_envs
        self._first_stream = whole_number(first_stream, "first_stream", 0, MAX_STREAMS - count)
        self._mode, self._is_ale = _mode(envs, autoreset_mode), hasattr(envs.unwrapped, "ale")
        if self._is_ale and self._mode == "SameStep" and self._defaults:
            raise ArgumentError(
                "info_keys: in SameStep mode, ale-py does not give the info of a game's last "
                'step; use autoreset_mode="NextStep"'
            )
        self._in_turns = getattr(envs.unwrapped, "batch_size", count) < count and self._is_ale
        self._all = self._listening = np.arange(count)  # those to which the next actions go
        self._obs: Any = None  # this and the actions have a row for every sub-environment
        self._actions: Any = None
        self._is_first, self._recorded = np.ones((2, count), bool)
        self._resetting = np.zeros(count, bool)  # its next observation follows no real step
        self._origins = np.zeros(count, np.int64)
        _spaces.introduce(
            replay, _env_id(envs), self.single_observation_space, self.single_action_space
        )

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")  # the call below pops it
        obs, info = self.env.reset(seed=seed, options=options)
        if mask is None or self._obs is None:
            mask = np.ones(self.num_envs, bool)
        elif not self._is_ale and not hasattr(self.unwrapped, "env_fns"):
            mask = mask | differ(self._obs, obs)  # it may know nothing of partial resets
        self._is_first[mask] = self._resetting[mask] = True
        rows = self._rows(info)
        self._resetting[rows[mask[rows]]] = False
        self._observe(rows, obs, info)
        return obs, info

    def step(self, actions: Any) -> Any:
        self._act(actions)
        return self._record(self.env.step(actions))

    def send(self, actions: Any) -> None:
        """The first half of a step of ale-py's vector environment."""
        self._act(actions)
        self.env.send(actions)

    def recv(self) -> Any:
        """The second half."""
        return self._record(self.env.recv())

    def close(self, **kwargs: Any) -> None:
        """Closes the environments, and commits."""
        super().close(**kwargs)
        with suppress(ClosedError):
            self.replay.commit()

    def _rows(self, info: Any) -> Ids:
        return info["env_id"].astype(np.int64) if self._in_turns else self._all

    def _kept(self, held: Any, rows: Ids, values: Any) -> Any:
        """`held` with these rows replaced by copies."""
        if not self._in_turns:
            return _copy(values)
        if held is None:
            held = np.zeros((self.num_envs, *values.shape[1:]), values.dtype)
        held[rows] = values
        return held

    def _act(self, actions: Any) -> None:
        _started(self._obs)
        self._actions = self._kept(self._actions, self._listening, actions)

    def _observe(self, rows: Ids, obs: Any, info: Any) -> None:
        self._obs, self._listening = self._kept(self._obs, rows, obs), rows
        if self._is_ale:
            self._origins[rows] = _origins(info)

    def _record(self, result: Any) -> Any:
        shown, reward, terminated, truncated, info = result
        rows, ended = self._rows(info), np.logical_or(terminated, truncated)
        obs, actions = (x[rows] if self._in_turns else x for x in (self._obs, self._actions))
        real, first = ~self._resetting[rows], self._is_first[rows]
        restarted = ended & (self._mode == "SameStep")  # where `shown` begins another episode
        if self._is_ale:  # a lost life can end an episode and yet reset nothing
            new_game = real & (_origins(info) != self._origins[rows])
            restarted &= new_game
            real &= restarted | ~new_game
        self._resetting[rows] = ended & (self._mode == "NextStep" and not self._is_ale)
        self._is_first[rows] = restarted | ~real
        self._observe(rows, shown, info)

        next_obs = _with_finals(shown, restarted, info) if restarted.any() else shown
        if real.any():
            if first.all():
                spaces = self.single_observation_space, self.single_action_space
                _spaces.declare(self.replay, obs=(spaces[0], obs), action=(spaces[1], actions))
            self.replay.add_batch(
                *(obs, actions, reward, next_obs, terminated, truncated),
                streams=rows + self._first_stream,
                mask=real & self._recorded[rows],
                extras={key: self._column(info, key, real, restarted) for key in self._defaults},
                first=[f or None for f in first.tolist()] if first.any() else None,
            )
        return result

    def _column(self, info: Any, key: str, real: Array, restarted: Array) -> Any:
        """One info entry for each row. That of a restarted row is under `final_info`."""
        entries = {}
        for row in np.flatnonzero(real).tolist():
            own = _row_of(info, row, (key, "final_info"))
            own = own.get("final_info", {}) if restarted[row] else own
            entries[row] = _entry(own, key, self._defaults[key])
        filler = next(iter(entries.values()))
        return _stacked([entries.get(row, filler) for row in range(len(real))])


def _defaults(info_keys: Any) -> dict[str, Any]:
    if isinstance(info_keys, Mapping):
        return dict(info_keys)
    return dict.fromkeys([info_keys] if isinstance(info_keys, str) else info_keys, _REQUIRED)


def _entry(info: Mapping[str, Any], key: str, default: Any) -> Any:
    if key not in info and default is _REQUIRED:
        raise ArgumentError(
            f"info_keys: this step's info has no {key!r}, so the step was not stored. "
            f"info_keys={{{key!r}: 0.0}} stores that in such steps."
        )
    return info.get(key, default)


def _row_of(info: Any, row: int, keys: Iterable[str]) -> dict[str, Any]:
    """These entries of one sub-environment's info. `_key` says which of them have `key`."""
    if isinstance(info, list):
        return dict(info[row])
    present = [k for k in keys if k in info and (f"_{k}" not in info or info[f"_{k}"][row])]
    return {
        key: _row_of(info[key], row, [k for k in info[key] if not k.startswith("_")])
        if isinstance(info[key], dict)
        else info[key][row]
        for key in present
    }


def _stacked(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return np.array(values)


def _with_finals(shown: Any, restarted: Array, info: Any) -> Any:
    """`shown`, with the last observation of the old episode in each restarted row."""
    next_obs = _copy(shown)
    for row in np.flatnonzero(restarted).tolist():
        final = _row_of(info, row, ["final_obs"]).get("final_obs")
        if final is None:
            raise ArgumentError(
                f'sub-environment {row} ended in SameStep mode with no info["final_obs"], so '
                "this step was not stored"
            )
        _set_row(next_obs, row, final)
    return next_obs


def _set_row(batch: Any, row: int, value: Any) -> None:
    if isinstance(batch, dict | tuple):
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _set_row(batch[key], row, value[key])
    elif np.shape(value) != batch.shape[1:]:
        raise ArgumentError(
            f'info["final_obs"]: expected shape {batch.shape[1:]}, got {np.shape(value)}; a '
            "wrapper has changed the observations and left it out"
        )
    else:
        batch[row] = value


def _origins(info: Any) -> Ids:
    """When each game began, in emulator frames. Only a real reset changes it."""
    if isinstance(info, list):
        return np.array([_origins(own) for own in info])
    origins: Ids = info["frame_number"] - info["episode_frame_number"]
    return origins


def _copy(value: Any) -> Any:
    """Environments and agents may change in place the arrays that they give or take."""
    return build(value, _copy_leaf)


def _copy_leaf(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    return value.copy() if isinstance(value, np.ndarray) else deepcopy(value)


def _started(obs: Any) -> Any:
    if obs is None:
        raise ArgumentError("step: call reset() on the recording wrapper first")
    return obs


def _env_id(env: Any) -> str | None:
    inner = getattr(env.unwrapped, "envs", None) or [env]
    spec = env.unwrapped.spec or inner[0].unwrapped.spec
    return None if spec is None else str(spec.id)


def _mode(envs: Any, given: Any) -> str:
    # ale-py shares one metadata dict among all its instances, so the attribute comes first.
    mode = given or getattr(envs.unwrapped, "autoreset_mode", None)
    mode = mode or envs.metadata.get("autoreset_mode")
    if mode is None:
        raise ArgumentError(f"autoreset_mode: {envs} does not declare one; pass one of {_MODES}")
    return one_of(getattr(mode, "value", mode), "autoreset_mode", _MODES)
