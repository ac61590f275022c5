"""Stand-ins for arrays, whose rows are read only when they are asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from mmreplay._util.values import Array


class Sliceable(Protocol):
    """An array, or anything that gives rows as one, such as an HDF5 dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


LazyTree: TypeAlias = "Sliceable | Mapping[str, LazyTree] | tuple[LazyTree, ...]"


@dataclass(eq=False)
class Lazy:
    """An array-like whose rows come from a function of (low, high)."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    read: Callable[[int, int], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows.start, rows.stop)


def rolled(array: Array, start: int, count: int) -> Lazy:
    """`count` rows of a ring, from `start` on."""

    def read(low: int, high: int) -> Array:
        return np.asarray(array[np.arange(start + low, start + high) % len(array)])

    return Lazy((count, *array.shape[1:]), array.dtype, read)


def first_rows(array: Sliceable, count: int, dtype: np.dtype[np.generic] | None = None) -> Lazy:
    dtype = array.dtype if dtype is None else dtype
    return Lazy((count, *array.shape[1:]), dtype, lambda low, high: array[low:high].astype(dtype))


class ChunkedRows:
    """Reads forwards in whole chunks, so that none is decompressed twice."""

    def __init__(self, array: Sliceable) -> None:
        self._array = array
        self._at = 0
        self._held = array[0:0]
        self.shape = array.shape
        self.dtype = array.dtype

    def rows(self, low: int, high: int) -> Array:
        end = self._at + len(self._held)
        if low < self._at or low > end:
            self._at = low
            self._held = self._held[:0]
            end = low
        if high > end:
            chunk = (getattr(self._array, "chunks", None) or (1,))[0]
            stop = min(-(-max(high, end + 4 * chunk) // chunk) * chunk, self.shape[0])
            kept = self._held[low - self._at :]
            self._at = low
            self._held = np.empty((stop - low, *self.shape[1:]), self.dtype)
            self._held[: len(kept)] = kept
            self._read_into(self._held[len(kept) :], slice(end, stop))
        return self._held[low - self._at : high - self._at]

    def _read_into(self, out: Array, rows: slice) -> None:
        if out.size and hasattr(self._array, "read_direct"):
            self._array.read_direct(out, rows)
        elif out.size and hasattr(self._array, "get_basic_selection"):
            from zarr.buffer.cpu import NDBuffer

            self._array.get_basic_selection(rows, out=NDBuffer.from_numpy_array(out))
        else:
            out[:] = self._array[rows]
