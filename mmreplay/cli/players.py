"""Random play of Gymnasium environments into a store. Gymnasium and ale-py load on first use."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Protocol

from mmreplay.cli.command import CommandError
from mmreplay.replay import Replay

if TYPE_CHECKING:
    from gymnasium import Env, Space
    from gymnasium.envs.registration import EnvSpec

    from mmreplay.integrations.gymnasium import RecordVector

_INSTALL = "pip install 'mmreplay[atari]'"
_ATARI_ENTRY_POINTS = ("ale_py.env:AtariEnv", "ale_py:AtariEnv")
_ATARI_RULES = {"repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


class Player(Protocol):
    """Copies of one environment. Copy i plays into stream i."""

    observation_space: "Space"
    action_space: "Space"

    def start(self, replay: Replay, env_seed: int, action_seed: int) -> None:
        """Starts an episode in every copy, seeding copy i with `env_seed + i`."""

    def play(self, count: int) -> None:
        """Adds one real step of each of the first `count` copies. Only the last call has fewer."""

    def close(self) -> None: ...


def find_spec(env_id: str) -> "EnvSpec":
    """The registered EnvSpec of `Id` or `module:Id`. Without a version, the newest."""
    try:
        import gymnasium
        from gymnasium.envs import registration
    except ImportError as error:
        raise CommandError(f"recording needs Gymnasium ({error}): {_INSTALL}") from error

    module, _, name = env_id.rpartition(":")
    if module:
        _import_users_module(module)
    hint = ""
    if name not in gymnasium.registry:
        try:
            importlib.import_module("ale_py")  # registers the Atari games
        except ImportError:
            hint = f" Atari games need ale-py: {_INSTALL}"
    try:
        namespace, base, version = registration.parse_env_id(name)
        if version is None and name not in gymnasium.registry:
            version = registration.find_highest_version(namespace, base)
        return gymnasium.spec(registration.get_env_id(namespace, base, version))
    except gymnasium.error.Error as error:
        raise CommandError(f"unknown environment {env_id!r}: {error}{hint}") from error


def _import_users_module(module: str) -> None:
    if os.getcwd() not in sys.path:  # as under `python -m`, but it can shadow nothing
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:  # a relative name is a TypeError
        raise CommandError(f"cannot import {module!r}: {error}") from error


def make_player(spec: "EnvSpec", copies: int) -> Player:
    import gymnasium

    try:
        return AtariPlayer(spec, copies) if _is_standard_atari(spec) else PlainPlayer(spec, copies)
    except (gymnasium.error.Error, ImportError) as error:
        raise CommandError(f"cannot make {spec.id}: {error}") from error


def _is_standard_atari(spec: "EnvSpec") -> bool:
    """Whether AtariVectorEnv can play the game as registered: it has no RAM or game modes."""
    return (
        spec.entry_point in _ATARI_ENTRY_POINTS
        and spec.kwargs.keys() <= _ATARI_RULES | {"game", "frameskip", "obs_type"}
        and spec.kwargs.get("obs_type") != "ram"
        and spec.max_episode_steps is None
        and not spec.additional_wrappers
    )


class PlainPlayer:
    """Separate environments, stepped in turn, so that the last call can leave some out."""

    def __init__(self, spec: "EnvSpec", copies: int) -> None:
        import gymnasium

        self._envs = [gymnasium.make(spec, disable_env_checker=True) for _ in range(copies)]
        self._recorders: list[Env] = []
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space

    def start(self, replay: Replay, env_seed: int, action_seed: int) -> None:
        from mmreplay.integrations.gymnasium import Record

        self.action_space.seed(action_seed)
        self._recorders = [Record(env, replay, stream=i) for i, env in enumerate(self._envs)]
        for i, env in enumerate(self._recorders):
            env.reset(seed=env_seed + i)

    def play(self, count: int) -> None:
        for env in self._recorders[:count]:
            _, _, terminated, truncated, _ = env.step(self.action_space.sample())
            if terminated or truncated:
                env.reset()

    def close(self) -> None:
        for env in self._envs:
            env.close()


class AtariPlayer:
    """ale-py's native vector environment, whose defaults are the DQN preprocessing."""

    _recorder: "RecordVector"  # `start` makes it.

    def __init__(self, spec: "EnvSpec", copies: int) -> None:
        ale_py = importlib.import_module("ale_py")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._env = importlib.import_module("ale_py.vector_env").AtariVectorEnv(
            spec.kwargs["game"],
            copies,
            autoreset_mode="SameStep",  # no dummy step after an episode's end
            reward_clipping=False,
            **{key: value for key, value in spec.kwargs.items() if key in _ATARI_RULES},
        )
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space

    def start(self, replay: Replay, env_seed: int, action_seed: int) -> None:
        from mmreplay.integrations.gymnasium import RecordVector

        self._env.action_space.seed(action_seed)
        self._recorder = RecordVector(self._env, replay)
        self._recorder.reset(seed=env_seed)

    def play(self, count: int) -> None:
        self._recorder._recorded[count:] = False
        self._recorder.step(self._env.action_space.sample())

    def close(self) -> None:
        self._env.close()
