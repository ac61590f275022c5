"""Writing one episode as HDF5 datasets of its own, as Minari and d3rlpy keep them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmreplay.values import Array


@contextmanager
def new_file(path: str) -> Iterator[Any]:
    import h5py

    with open(path, "w+b", buffering=0) as raw, h5py.File(raw, "w") as file:
        yield file


class EpisodeWriter:
    """Fills datasets of known length, piece by piece. Rows past that length are dropped."""

    def __init__(self, group: Any) -> None:
        self._group, self._open = group, dict[str, tuple[Any, int]]()

    def put(self, name: str, values: Array, length: int) -> None:
        if name not in self._open:
            shape = (length, *values.shape[1:])
            self._open[name] = self._group.create_dataset(name, shape, values.dtype), 0
        dataset, at = self._open[name]
        values = values[: length - at]
        if values.size:
            dataset[at : at + len(values)] = values
        self._open[name] = dataset, at + len(values)
