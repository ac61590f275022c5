"""What a store is told about the environment that it records."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.errors import ArgumentError
from mmreplay.replay import Replay
from mmreplay.schema import Field


def describe(space: Any, name: str) -> dict[str, Any]:
    """A space as JSON. Refuses one whose members are not arrays of a fixed shape."""
    if isinstance(space, spaces.Dict):
        parts = {key: describe(part, f"{name}.{key}") for key, part in space.items()}
        return {"type": "Dict", "subspaces": parts}
    if isinstance(space, spaces.Tuple):
        items = [describe(part, f"{name}.{i}") for i, part in enumerate(space)]
        return {"type": "Tuple", "subspaces": items}
    for kind, keys in (
        (spaces.Box, ("low", "high")),
        (spaces.Discrete, ("n", "start")),
        (spaces.MultiDiscrete, ("nvec", "start")),
        (spaces.MultiBinary, ()),
    ):
        if isinstance(space, kind):
            head = {"type": kind.__name__, "shape": list(space.shape), "dtype": space.dtype.name}
            return head | {key: _brief(getattr(space, key)) for key in keys}
    raise ArgumentError(f"{name}: a store holds arrays of fixed shapes, and not {space}")


def _brief(values: Any) -> Any:
    """One number where all are equal: metadata is written again at every commit."""
    array = np.asarray(values)
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array.tolist()


def introduce(replay: Replay, env_id: str | None, observations: Any, actions: Any) -> None:
    """Puts the id and the spaces into the metadata, unless the store is of another environment."""
    about = {
        "observation_space": describe(observations, "obs"),
        "action_space": describe(actions, "action"),
    }
    stored = replay.metadata.get("env_id")
    if replay.added and None not in (stored, env_id) and stored != env_id:
        raise ArgumentError(
            f"{replay.path} holds play of {stored!r}, not of {env_id!r}. To mix the two, first "
            'delete replay.metadata["env_id"].'
        )
    replay.metadata = replay.metadata | about | ({"env_id": env_id} if env_id else {})


def declare(replay: Replay, **fields: tuple[Any, Any]) -> None:
    """Gives a store that has no schema yet the dtypes of each (space, first value)."""
    if not isinstance(replay, Replay):  # the first transition settles that of a ShardedReplay
        return
    with replay._handle.lock:
        header = replay._handle.store.header
        if header.columns.schema is None:
            header.declared = {k: _dtypes(*pair) for k, pair in fields.items()} | header.declared


def _dtypes(space: Any, value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        given = value if isinstance(value, Mapping) else {}
        return {key: _dtypes(part, given.get(key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        items = value if isinstance(value, tuple | list) else ()
        return tuple(_dtypes(s, items[i] if i < len(items) else None) for i, s in enumerate(space))
    # Environments and policies often give wider floats than the space says; they are not rounded.
    is_float = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
    wider = is_float and not np.can_cast(value.dtype, space.dtype)
    return Field(None, value.dtype if wider else space.dtype)
