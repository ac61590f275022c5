"""What a recorder tells a store about its environment."""

import weakref
from dataclasses import dataclass, field

from gymnasium import Space

from mmreplay.errors import CastError, warn
from mmreplay.integrations import _spaces
from mmreplay.integrations._gymnasium import specs
from mmreplay.replay import Replay
from mmreplay.sources.mixes import Mix


@dataclass
class Introduction:
    env_id: str | None
    env_spec: str | None
    observation_space: Space
    action_space: Space
    _is_complete: bool = field(default=False, compare=False)

    def make(self, replay: Replay) -> None:
        """Checks that the store can take this environment's steps, and notes it in the metadata."""
        if isinstance(replay, Mix):
            raise CastError("replay: a mix can only be sampled; record into one of its stores")
        if not hasattr(replay, "add"):
            raise CastError(f"replay: expected a store from mmreplay.open, got {replay!r}")
        _spaces.introduce(replay, self.env_id, self.observation_space, self.action_space)
        self._note_spec(replay)
        _latest[replay] = self

    def before_step(self, replay: Replay, obs: object, action: object) -> None:
        """Completes the introduction when the first step is about to be stored."""
        if self._is_complete:
            return
        # While the store was empty, another recorder may have put its own environment there.
        if _latest.get(replay, self) != self:
            self.make(replay)
        _spaces.declare(
            replay, obs=(self.observation_space, obs), action=(self.action_space, action)
        )
        self._is_complete = True

    def _note_spec(self, replay: Replay) -> None:
        """The store has a spec only while that builds the environment of every row."""
        metadata = dict(replay.metadata)
        stored = metadata.pop("env_spec", None)
        if not len(replay):
            replay.metadata = metadata | ({"env_spec": self.env_spec} if self.env_spec else {})
        elif stored is not None and not specs.are_alike(stored, self.env_spec):
            warn(
                f"{replay.path} holds play of an environment that may have other arguments or "
                'wrappers than this one, so metadata["env_spec"] is removed'
            )
            replay.metadata = metadata


_latest: "weakref.WeakKeyDictionary[Replay, Introduction]" = weakref.WeakKeyDictionary()
