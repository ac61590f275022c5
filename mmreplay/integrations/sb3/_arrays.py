"""The stock buffer's arrays, shaped (buffer_size, n_envs, ...), read from the store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from mmreplay._util.values import Array, Ids
from mmreplay.errors import warn

if TYPE_CHECKING:
    from mmreplay.integrations.sb3._buffer import ReplayBuffer

MAX_EAGER_BYTES = 64 << 20


@dataclass(frozen=True)
class _Ring:
    """Maps the stock buffer's slots to ids. The newest row lies just before `pos`."""

    rows: int
    n_envs: int
    pos: int
    ids: range

    def ids_at(self, rows: Ids, envs: Ids) -> Ids:
        age = (self.pos - 1 - rows) % self.rows
        return self.ids.stop - (age + 1) * self.n_envs + envs


class LazyArray(NDArrayOperatorsMixin):
    """Reads only the slots that an index names. Any other use reads the whole array."""

    def __init__(
        self, ring: _Ring, read: Callable[[Ids], Array], item: tuple[int, ...], dtype: DTypeLike
    ) -> None:
        self._ring = ring
        self._read = read
        self.shape = (ring.rows, ring.n_envs, *item)
        self.dtype = np.dtype(dtype)
        self.ndim = len(self.shape)
        self.size = int(np.prod(self.shape))
        self.nbytes = self.size * self.dtype.itemsize

    def __getitem__(self, key: Any) -> Any:
        # Indexing broadcast grids lets NumPy decide what any index means, and costs no memory.
        rows = self._grid(0)[key]
        envs = self._grid(1)[key]
        ids = self._ring.ids_at(_collapsed(rows), _collapsed(envs))
        distinct, which = np.unique(ids, return_inverse=True)
        item_size = int(np.prod(self.shape[2:]))
        offsets = np.broadcast_to(np.arange(item_size).reshape(self.shape[2:]), self.shape)[key]
        values = self._values(distinct).reshape(len(distinct), item_size)
        picked = values[which.reshape(np.shape(ids)), _collapsed(offsets)]
        return np.broadcast_to(picked, np.shape(rows))[()]

    def _grid(self, axis: int) -> Ids:
        others = [other for other in range(self.ndim) if other != axis]
        return np.broadcast_to(np.expand_dims(np.arange(self.shape[axis]), others), self.shape)

    def _values(self, ids: Ids) -> Array:
        """Slots that hold nothing yet are zeros, as in the stock buffer."""
        values = np.zeros((*ids.shape, *self.shape[2:]), self.dtype)
        is_held = ids >= self._ring.ids.start
        if is_held.any():
            values[is_held] = self._read(ids[is_held]).reshape(-1, *self.shape[2:])
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        rows = np.arange(self._ring.rows)[:, None]
        return np.asarray(self._values(self._ring.ids_at(rows, np.arange(self.shape[1]))), dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any
    ) -> object:
        if any(isinstance(output, LazyArray) for output in options.get("out", ())):
            raise ValueError("output array is read-only")
        arrays = [np.asarray(given) if isinstance(given, LazyArray) else given for given in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(_read_only(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<array of shape {self.shape} and dtype {self.dtype}, read when it is indexed>"


def _collapsed(grid: Ids) -> Ids:
    """Shrinks to length 1 the axes along which the grid only repeats."""
    grid = np.asarray(grid)
    return grid[tuple(slice(None) if stride else slice(1) for stride in grid.strides)]


def _read_only(lazy: LazyArray) -> Array:
    array = np.asarray(lazy)
    array.flags.writeable = False
    return array


class _Dones(np.ndarray[Any, Any]):
    """Programs mark a restart by writing here, so a write is no error. The store sees restarts."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.flags.writeable:  # an array that was computed from this one
            super().__setitem__(key, value)
        else:
            warn("writing to `dones` changes nothing: stored transitions are final")


class StockArray:
    """One of the arrays, as an attribute of the buffer. It is read again after every change."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: "ReplayBuffer | None", owner: type | None = None) -> Any:
        if buffer is None:
            return self
        ring = _Ring(buffer.buffer_size, buffer.n_envs, buffer.pos, buffer.replay.ids)
        if self._name == "dones" and buffer.optimize_memory_usage:
            return np.array(self._read(buffer, ring))  # the library writes to it
        cached = buffer._arrays.get(self._name)
        if cached is None or cached[0] != ring:
            cached = buffer._arrays[self._name] = (ring, self._read(buffer, ring))
        return cached[1]

    def _read(
        self, buffer: "ReplayBuffer", ring: _Ring
    ) -> Array | LazyArray | dict[str, Array | LazyArray]:
        column = buffer.replay.column
        if self._name in ("observations", "next_observations"):
            field = "obs" if self._name == "observations" else "next_obs"
            space = buffer.observation_space
            if not isinstance(buffer.obs_shape, dict):
                return _observations(ring, partial(column, field), buffer.obs_shape, space.dtype)
            return {
                key: _observations(ring, partial(column, f"{field}.{key}"), shape, space[key].dtype)
                for key, shape in buffer.obs_shape.items()
            }
        if self._name == "actions":
            dtype = buffer._action_dtype

            def actions(ids: Ids) -> Array:
                return buffer._library_actions(column("action", ids))

            return _read_only(LazyArray(ring, actions, (buffer.action_dim,), dtype))
        readers: dict[str, Callable[[Ids], Array]] = {
            "rewards": partial(column, "reward"),
            "dones": lambda ids: column("terminated", ids) | column("truncated", ids),
            "timeouts": lambda ids: column("truncated", ids) & ~column("terminated", ids),
        }
        array = _read_only(LazyArray(ring, readers[self._name], (), np.float32))
        return array.view(_Dones) if self._name == "dones" else array


def _observations(
    ring: _Ring, read: Callable[[Ids], Array], item: tuple[int, ...], dtype: DTypeLike
) -> Array | LazyArray:
    lazy = LazyArray(ring, read, item, dtype)
    return lazy if lazy.nbytes > MAX_EAGER_BYTES else _read_only(lazy)
