"""What the classic classes share."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from mmreplay import opening
from mmreplay._util.state import Seed
from mmreplay._util.values import Array, Ids, PathLike, as_array, cast, whole_number
from mmreplay.errors import ArgumentError

Path = PathLike | None
Shape = int | Iterable[int]
FLOAT64 = np.dtype(np.float64)
_AS_THEY_ARE = {(float, "d"), (np.float64, "d"), (bool, "?"), (np.float32, "f")}


class Adapter:
    """Owns a store. What a class must remember beside the rows goes in `_adapter_state`.

    A commit can come at the start of any writing call and takes that as it is, so a class
    changes it right after the call that it describes.
    """

    def __init__(self, kind: str, path: Path, seed: Seed, capacity: int, **options: Any) -> None:
        if path is not None:
            _require_kind(path, kind)
        self.replay = opening.open(path, capacity=capacity, seed=seed, **options)
        self._table = self.replay._table
        self._adapter_state = self._table.adapter_state
        self._adapter_state["classic"] = kind

    def _distinct_ids(self, count: int) -> Ids:
        """Draws uniformly from all rows held. The caller holds the lock."""
        held = self.replay.ids
        return held.start + self._table.rng.choice(len(held), count, replace=False)

    def close(self) -> None:
        """Commits, and releases the store."""
        self.replay.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _require_kind(path: PathLike, kind: str) -> None:
    """Looks as a reader, because a writer would already apply its capacity."""
    try:
        existing = opening.open(path, "r")
    except FileNotFoundError:
        return
    with existing:
        found = existing._table.adapter_state.get("classic")
        if existing.added and found != kind:
            maker = "mmreplay.open" if found is None else f"classic.{found}"
            raise ArgumentError(f"{existing.path} was written by {maker}, not by classic.{kind}")


def shape_of(shape: Shape, name: str) -> tuple[int, ...]:
    lengths = shape if np.iterable(shape) else [shape]
    return tuple(whole_number(length, name, 1) for length in lengths)


def flat(value: object, size: int, name: str, dtype: np.dtype[np.generic] = FLOAT64) -> Array:
    """`size` values in any shape, as one row."""
    array = as_array(value, name)
    if array.size != size:
        raise ArgumentError(f"{name}: expected {size} value(s), got shape {array.shape}")
    return cast(array, dtype, name).reshape(size)


def single(value: object, name: str, dtype: np.dtype[np.generic] = FLOAT64) -> Any:
    """One value of `dtype`, from a scalar or from an array that holds just one."""
    if (type(value), dtype.char) in _AS_THEY_ARE:
        return value
    if type(value) is int and dtype.char == "B" and 0 <= value < 256:
        return value
    return flat(value, 1, name, dtype)[0]
