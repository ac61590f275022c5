"""The spaces of a Minari export: those that were recorded, or else what the data suggests."""

from typing import Any

import numpy as np

from mmreplay.datasets import members
from mmreplay.datasets.source import Source
from mmreplay.schema import Leaf


def of(source: Source, field: str, key: str, extremes: list[int]) -> dict[str, Any]:
    """`key` is the space's place in the metadata, and `extremes` those of a discrete field."""
    tree = source.schema[field]
    try:
        return _recorded(tree, source.replay.metadata[key])
    except (LookupError, TypeError, ValueError):  # the metadata is the user's, and may be anything
        source.note("The spaces are inferred from the data, and may be unlike the environment's.")
    if isinstance(tree, Leaf) and extremes:
        start = min(0, *extremes)
        return {
            "type": "Discrete",
            "dtype": "int64",
            "start": start,
            "n": max(extremes) + 1 - start,
        }
    return _inferred(tree)


def _recorded(tree: Any, space: Any) -> dict[str, Any]:
    if isinstance(tree, dict):
        parts = {
            members.name_of(k): _recorded(part, space["subspaces"][k]) for k, part in tree.items()
        }
        return {"type": "Dict", "subspaces": parts}
    if isinstance(tree, tuple):
        items = [_recorded(*pair) for pair in zip(tree, space["subspaces"], strict=True)]
        return {"type": "Tuple", "subspaces": items}
    if tuple(space["shape"]) != tree.shape:
        raise ValueError(space)
    if space["type"] == "MultiBinary":
        return {"type": "MultiBinary", "n": tree.shape[0] if len(tree.shape) == 1 else tree.shape}
    bounds = {
        "Box": ("low", "high"),
        "Discrete": ("n", "start"),
        "MultiDiscrete": ("nvec", "start"),
    }
    keys = bounds[space["type"]]
    head = {"type": space["type"], "dtype": tree.dtype.name, "shape": list(tree.shape)}
    return head | {key: np.broadcast_to(space[key], tree.shape).tolist() for key in keys}


def _inferred(tree: Any) -> dict[str, Any]:
    if isinstance(tree, dict):
        return {
            "type": "Dict",
            "subspaces": {members.name_of(k): _inferred(part) for k, part in tree.items()},
        }
    if isinstance(tree, tuple):
        return {"type": "Tuple", "subspaces": [_inferred(part) for part in tree]}
    kind, bounds = tree.dtype.kind, (-np.inf, np.inf)
    if kind in "iub":
        bounds = (0, 1) if kind == "b" else (np.iinfo(tree.dtype).min, np.iinfo(tree.dtype).max)
    low, high = (np.full(tree.shape, bound, object).tolist() for bound in bounds)
    return {
        "type": "Box",
        "dtype": tree.dtype.name,
        "shape": list(tree.shape),
        "low": low,
        "high": high,
    }
