"""Opening HDF5, Zarr and NumPy files so that they can neither run code nor reach other files."""

import itertools
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, NoReturn

import numpy as np

from mmreplay._util import pickles
from mmreplay._util.values import Array
from mmreplay.datasets import placeholders
from mmreplay.datasets.blocks import Job
from mmreplay.datasets.inventory import Watched
from mmreplay.errors import FormatError

Files = dict[str, Callable[[], bytes]]

ZARR_MARKS = (".zgroup", "zarr.json")
_ZARR_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "crc32", "crc32c"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("bytes", "sharding_indexed", "transpose"),
}
_MAX_CHUNK_BYTES = 2 << 30
_MAX_MEMBERS = 10_000
MAX_INFLATION = 1100  # deflate cannot shrink anything more


def files_under(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def visible_files(folder: str) -> list[str]:
    """By their names within the folder, without .git and the like, which hold no data."""
    names = (os.path.relpath(file, folder) for file in files_under(folder))
    return sorted(name for name in names if f"{os.sep}." not in os.sep + name)


@contextmanager
def hdf5_file(path: str) -> Iterator[Any]:
    import h5py

    def check(name: bytes, link: Any) -> bytes | None:
        return name if link.type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else None

    with h5py.File(path, "r", locking=False, rdcc_nbytes=8 << 20) as file:
        if outside := file.id.links.visit(check, info=True):
            raise FormatError(
                f"{path}: {outside!r} is an external link, and those are not followed"
            )
        yield file


class Hollow:
    """Stands for a member of an HDF5 file that has no values. Only asking for its shape fails."""

    dtype = np.dtype(object)

    def __init__(self, problem: str) -> None:
        self._problem = problem

    @property
    def shape(self) -> tuple[int, ...]:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise FormatError(self._problem)


def hdf5_member(group: Any, name: str) -> Any:
    """A group, a dataset with values, or else a Hollow."""
    import h5py

    try:
        node = group[name]
    except (KeyError, RuntimeError):  # the second is for links that lead round in a circle
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            raise
        problem = "is missing" if link is None else f"is a dangling link to {link.path!r}"
    else:
        if isinstance(node, h5py.Group) or getattr(node, "shape", None) is not None:
            return node
        problem = "is an empty dataset" if isinstance(node, h5py.Dataset) else "is a named type"
    path = f"{group.name}/{name}".lstrip("/")
    return Hollow(f"{group.file.filename}: {path!r} {problem}")


def hdf5_tree(node: Any, level: int = 0, visits: Iterator[int] | None = None) -> Any:
    """A dataset; or a group as a dict, or as a tuple where Minari's `_index_N` names say so."""
    if isinstance(node, Hollow):
        return node
    visits = visits or itertools.count()  # links can make a tiny file a vast tree
    if level > 16 or next(visits) > _MAX_MEMBERS:
        raise FormatError(
            f"{node.file.filename}: {node.name!r:.80} is nested too deeply or too widely"
        )
    if hasattr(node, "shape"):
        if node.external or node.is_virtual:
            raise FormatError(f"{node.file.filename}: {node.name!r} keeps its data in another file")
        return node
    keys = [key for key in node if isinstance(key, str)]  # a name that is not UTF-8 comes as bytes
    parts = {key: hdf5_tree(hdf5_member(node, key), level + 1, visits) for key in keys}
    indexed = [f"_index_{i}" for i in range(len(parts))]
    return tuple(parts[key] for key in indexed) if parts and set(parts) == set(indexed) else parts


def numbered(names: Any, prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in the order of the numbers."""
    found = [name for name in map(text, names) if re.fullmatch(re.escape(prefix) + "[0-9]+", name)]
    return sorted(found, key=lambda name: int(name[len(prefix) :]))


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_zip(path: str) -> bool:
    """By its start. The zipfile module looks near the end, where any data may have the mark."""
    with open(path, "rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def zip_files(path: str) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [info.filename for info in archive.infolist() if not info.is_dir()]


def zarr_root_in(names: list[str]) -> str | None:
    """Where in a zip the Zarr tree begins, if it holds one."""
    roots = [os.path.dirname(name) for name in names if os.path.basename(name) in ZARR_MARKS]
    return min(roots, key=len, default=None)


@contextmanager
def zarr_group(path: str) -> Iterator[Any]:
    import zarr

    if os.path.isdir(path):
        for name in (*ZARR_MARKS, ".zattrs"):
            placeholders.require_content(os.path.join(path, name))
        yield zarr.open_group(
            zarr.storage.LocalStore(path, read_only=True), mode="r", use_consolidated=False
        )
        return
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if outside := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
        raise FormatError(f"{path}: the member {outside[0]!r} points outside the archive")
    with zarr.storage.ZipStore(path, mode="r") as store:
        yield zarr.open_group(store, mode="r", path=zarr_root_in(names), use_consolidated=False)


@contextmanager
def zarr_files(path: str) -> Iterator[Files]:
    """A reader for each file of a Zarr folder or zip, by its name within the tree."""
    if os.path.isdir(path):
        yield {os.path.relpath(name, path): partial(_contents, name) for name in files_under(path)}
        return
    with zipfile.ZipFile(path) as archive:
        root = os.path.join(zarr_root_in(archive.namelist()) or "", "")
        names = (name for name in archive.namelist() if name.startswith(root))
        yield {name.removeprefix(root): partial(archive.read, name) for name in names}


def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def zarr_array(job: Job, group: Any, name: str) -> Any:
    """Some codecs unpickle, so only known ones are let through."""
    try:
        array = group[name]
    except KeyError:
        raise job.fail(f"it lacks the array {name!r}") from None
    except ValueError as error:  # such as a codec that zarr does not have
        raise job.fail(f"the array {name!r} cannot be opened: {error}") from None
    metadata = array.metadata.to_dict()
    codecs = json.dumps(
        [metadata.get(k) for k in ("codecs", "filters", "compressor")], default=repr
    )
    for codec in re.findall(r'"(?:id|name)": "(?:numcodecs\.)?([^"]*)"', codecs):
        if codec not in _ZARR_CODECS:
            raise job.fail(f"{name!r} uses the codec {codec!r}, which is not read")
    if math.prod(array.chunks) * array.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise job.fail(f"{name!r} has chunks of shape {array.chunks}, over the limit of 2 GiB")
    return array


class NpyStream:
    """A .npy array in a compressed stream, read forwards; the last row can be read again."""

    def __init__(self, file: IO[bytes], name: str, limit: int) -> None:
        readers = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
        self.shape, fortran, self.dtype = readers[np.lib.format.read_magic(file)[0] > 1](file)
        self._file, self._name, self._start = file, name, file.tell()
        self._width = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._kept: tuple[int, Array] | None = None
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > limit:
            raise FormatError(f"{name} declares the shape {self.shape}, which its file cannot hold")
        if fortran and len(self.shape) > 1 and not self.dtype.hasobject:
            self._kept = 0, self._rows(0, self.shape[0]).reshape(self.shape[::-1]).T

    def _rows(self, low: int, high: int) -> Array:
        self._file.seek(self._start + low * self._width)
        data = self._file.read((high - low) * self._width)
        if len(data) < (high - low) * self._width:
            raise FormatError(f"{self._name} is truncated")
        return np.frombuffer(data, self.dtype).reshape(high - low, *self.shape[1:])

    def __getitem__(self, rows: slice) -> Array:
        low, high = rows.start, rows.stop
        at, kept = self._kept or (0, np.empty(0))
        if at <= low and high <= at + len(kept) and len(kept):
            return kept[low - at : high - at]
        overlaps = len(kept) == 1 and at == low
        values = (
            np.concatenate([kept, self._rows(low + 1, high)]) if overlaps else self._rows(low, high)
        )
        self._kept = high - 1, values[-1:].copy()
        return values

    def whole(self) -> Any:
        """All of it. An array of objects goes through the allow-list, and comes as a flat list."""
        if self.dtype.hasobject:
            return [pickles.plain(item) for item in pickles.load(self._file, self._name)]
        return self[0 : self.shape[0]] if self.shape else self._rows(0, 1)[0]


@contextmanager
def npz_arrays(path: str) -> Iterator[dict[str, NpyStream]]:
    """Members are only ever read from the archive, so their names lead nowhere."""
    placeholders.require_content(path)
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        limit = MAX_INFLATION * os.path.getsize(path)
        yield {
            info.filename.removesuffix(".npy"): NpyStream(
                stack.enter_context(archive.open(info)),
                f"{path}: {info.filename!r}",
                min(info.file_size, limit),
            )
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }


@contextmanager
def watched_npz_arrays(job: Job, path: str) -> Iterator[dict[str, Watched]]:
    """The same, with all that the archive holds in the job's inventory."""
    with npz_arrays(job.use_file(path)) as arrays:
        job.inventory.see("files", [name for name in zip_files(path) if not name.endswith(".npy")])
        yield {name: job.inventory.watch(name, array) for name, array in arrays.items()}
