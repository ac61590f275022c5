"""File sets: append-only, checksummed files that share a name and are committed together."""

import errno
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from mmreplay import kernel
from mmreplay._util.system import explained
from mmreplay.errors import DamageError, MissingFileError
from mmreplay.schema import Leaf
from mmreplay.storage.columns import Columns
from mmreplay.storage.folder import Folder
from mmreplay.storage.header import SET_NAME, Framing, SetInfo

SUMS = ".crc"
COMPARED_BYTES = 4 << 20
JOURNAL_SUFFIXES = ["journal"]


def is_data_file(name: str) -> bool:
    return bool(re.fullmatch(SET_NAME + r"\.[a-z0-9-]+(\.crc)?", name))


def new_name(first: int) -> str:
    """Names are never reused, so a reader can never take one file for another."""
    return f"{first:012d}-{os.urandom(8).hex()}"


def _layout(leaf: Leaf, framing: Framing) -> tuple[int, int, int, int, int, str]:
    depth = framing.stack.depth
    outer = math.prod(leaf.shape[: framing.stack.axis]) if depth > 1 else 1
    return depth, outer, leaf.size // depth // outer, framing.pitch, framing.pixel, framing.codec


def _sums_size(size: int) -> int:
    return size // kernel.BLOCK * 4


class FileSet(kernel.Files):
    """A segment (if it has `columns`) or a piece of a journal. Empty files are never created."""

    def __init__(self, folder: str, info: SetInfo, columns: Columns | None) -> None:
        self.folder = folder
        self.name = info.name
        self.sealed = info.sealed
        self.framings = info.framings
        self.suffixes = columns.suffixes if columns else JOURNAL_SUFFIXES
        self._identity = info
        self._inodes: dict[str, int] = {}
        screens = zip(columns.screens if columns else (), info.framings, strict=True)
        super().__init__(
            [f"{folder}/{info.name}.{suffix}" for suffix in self.suffixes],
            info.salt,
            info.first,
            [_layout(*screen) for screen in screens],
        )

    @classmethod
    def new(
        cls, folder: str, columns: Columns | None, first: int, framings: tuple[Framing, ...] = ()
    ) -> "FileSet":
        salt = int.from_bytes(os.urandom(4))
        return cls(
            folder, SetInfo(new_name(first), salt, [], [], False, first, 0, framings), columns
        )

    @property
    def stop(self) -> int:
        return self.first + self.rows

    def info(self) -> SetInfo:
        """Describes the set; nothing may be pending."""
        return replace(
            self._identity,
            sizes=self.stored(),
            sums=self.tail_sums(),
            sealed=self.sealed,
            rows=self.rows,
        )

    def files(self, sizes: list[int] | None = None) -> Iterator[tuple[str, int]]:
        """The name and size of each file, checksums included, when the data have these sizes."""
        for suffix, size in zip(
            self.suffixes, self.stored() if sizes is None else sizes, strict=True
        ):
            if size:
                yield f"{self.name}.{suffix}", size
            if size >= kernel.BLOCK:
                yield f"{self.name}.{suffix}{SUMS}", _sums_size(size)

    def prepare(self, sizes: list[int], growing: bool) -> None:
        """Checks and maps the files at these sizes, so that `settle` can follow."""
        for index, (path, size, stored) in enumerate(
            zip(self.paths, sizes, self.stored(), strict=True)
        ):
            if size < stored:
                raise DamageError(f"{path} was committed with {stored} bytes, and now with {size}")
            with explained(f"map {path}"):
                try:
                    found = self._inspect(index, size) if size > stored else {}
                    is_copy = any(self._inodes.get(p, inode) != inode for p, inode in found.items())
                    if is_copy:
                        self._require_same_start(index)
                    self.map(index, size, path + SUMS, growing, is_copy)
                    self._inodes |= found
                except FileNotFoundError as error:
                    message = f"{error.filename} is missing, and the store's header names it"
                    raise MissingFileError(errno.ENOENT, message) from None

    def flush(self, folder: Folder) -> None:
        """Writes what is pending. If that fails it stays pending, and can be written again."""
        sizes, stored, sums = self.sizes(), self.stored(), self.tail_sums()
        if sizes == stored:
            return
        for index, suffix in enumerate(self.suffixes):
            if sizes[index] > stored[index]:
                data, block_sums, sums[index] = self.pending(index)
                folder.write(f"{self.name}.{suffix}", stored[index], data)
                if block_sums:
                    folder.write(
                        f"{self.name}.{suffix}{SUMS}", _sums_size(stored[index]), block_sums
                    )
        self.prepare(sizes, growing=not self.sealed)
        self.settle(self.rows, sizes, sums)

    def resume(self) -> None:
        """Seals the set if it is shared, or if a killed writer left uncommitted bytes in it.

        Those are never overwritten, because that writer's forked children may still read them.
        """
        with explained(f"inspect {self.paths[0]}"):
            found = [(size, os.stat(f"{self.folder}/{name}")) for name, size in self.files()]
        self.sealed |= any(stat.st_nlink > 1 or stat.st_size > size for size, stat in found)

    def is_mapped_from(self, path: str) -> bool:
        """Whether the file at `path` is still the one that this set reads."""
        try:
            return os.stat(path).st_ino == self._inodes.get(path)
        except OSError:
            return False

    def _inspect(self, index: int, size: int) -> dict[str, int]:
        """The inodes of a file and of its checksums, which must be long enough for `size`."""
        inodes = {}
        data = self.paths[index]
        for path, least in ((data, size), (data + SUMS, _sums_size(size))):
            if least:
                found = os.stat(path)
                if found.st_size < least:
                    raise DamageError(
                        f"{path} is truncated: expected {least} bytes, found {found.st_size}"
                    )
                inodes[path] = found.st_ino
        return inodes

    def _require_same_start(self, index: int) -> None:
        """A file may give way to a longer copy of itself, as on overlayfs or under rsync."""
        path = self.paths[index]
        size = self.stored()[index]
        with open(path, "rb") as file:
            for at in range(0, size, COMPARED_BYTES):
                known = self.read(index, at, min(COMPARED_BYTES, size - at))
                if file.read(len(known)) != known:
                    raise DamageError(
                        f"{path} has been replaced while it was open; open the store again"
                    )
