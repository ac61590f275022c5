"""A store as one process sees it: the mapped files of one commit, and whatever a writer adds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay._util.tree import leaves
from mmreplay.errors import DamageError
from mmreplay.storage import header as headers
from mmreplay.storage.columns import ENTRY_BYTES, Columns
from mmreplay.storage.filesets import FileSet
from mmreplay.storage.header import STREAMS_JOURNAL, TAIL_BYTES, Header, SetInfo


class Store:
    """`header` holds the settings and the committed state; `log` the segments and ids."""

    def __init__(self, path: str, threads: int = 1) -> None:
        self.threads = threads
        self.path = path
        self.header = Header()
        self.encoded = b""  # the header as it is on disk
        self.log = self.columns.new_log(threads)
        self.journals: dict[str, list[FileSet]] = {}
        self.overlays: dict[str, Any] = {}  # see overlay.py

    @classmethod
    def of(cls, path: str, threads: int = 1) -> "Store":
        """The newest commit of the store at `path`."""
        store = cls(path, threads).newer()
        assert store is not None
        return store

    @property
    def columns(self) -> Columns:
        return self.header.columns

    @property
    def segments(self) -> tuple[FileSet, ...]:
        return self.log.segments

    def file_sets(self) -> Iterator[FileSet]:
        yield from self.segments
        for pieces in self.journals.values():
            yield from pieces

    def newer(self) -> "Store | None":
        """The newest commit, or None if that is this one. This one shows the same as before."""
        data = headers.read_bytes(self.path)
        known = {files.name: files for files in self.file_sets()}
        while data != self.encoded or not data:
            try:
                return self._load(data, known)
            except DamageError:
                # If a writer has evicted a file since, there is a newer header.
                data, failed = headers.read_bytes(self.path), data
                if data == failed:
                    raise
        return None

    def _load(self, encoded: bytes, known: dict[str, FileSet]) -> "Store":
        header = headers.decode(encoded, self.path)
        store = Store(self.path, self.threads)
        if _same_columns(header.columns, self.columns):
            header.columns = self.columns
            store.overlays = self.overlays
        grown: list[tuple[FileSet, SetInfo]] = []

        def attach(info: SetInfo, columns: Columns | None) -> FileSet:
            files = known.get(info.name)
            if files is None or not _can_share(files, info, is_segment=columns is not None):
                files = known[info.name] = FileSet(self.path, info, columns)
            if files.stored() != info.sizes or files.sealed != info.sealed:
                files.prepare(info.sizes, growing=not info.sealed)
                grown.append((files, info))
            return files

        store.journals = {
            name: [attach(info, None) for info in infos] for name, infos in header.journals.items()
        }
        segments = tuple(attach(info, header.columns) for info in header.segments)
        for files, info in grown:
            files.settle(info.rows, info.sizes, info.sums)
            files.sealed = info.sealed
        store.header = header
        store.encoded = encoded
        store.log = header.columns.new_log(self.threads)
        store.log.set_segments(segments, header.start, header.added)
        store.log.set_tails(store._stored_tails())
        store.log.take_warmth(self.log)
        return store

    def _stored_tails(self) -> bytes:
        if not self.header.streams:
            return b""
        piece = self.journals[STREAMS_JOURNAL][-1]
        size = self.header.streams * TAIL_BYTES
        tails = piece.read(0, piece.stored()[0] - size, size)
        last = np.frombuffer(tails, np.int64)[::2]
        if not -1 <= last.min() <= last.max() < self.header.added:
            raise DamageError(f"{piece.paths[0]} names ids that were never added")
        return tails

    def close(self) -> None:
        for files in self.file_sets():
            files.close()

    def stats(self) -> dict[str, Any]:
        columns, held = self.columns, self.log.stop - self.log.start
        disk = len(self.encoded) + sum(n for s in self.file_sets() for _, n in s.files(s.sizes()))
        observed = sum(leaf.size for leaf in columns.observed)
        others = sum(leaf.size for leaf in columns.plain if leaf not in columns.observed)
        screens = {}
        for index, leaf in enumerate(columns.screens if self.segments else ()):
            stack, table = self.segments[-1].framings[index].stack, columns.table_file(index)
            sizes = [segment.sizes() for segment in self.segments]
            screens[leaf.name] = {
                "depth": stack.depth,
                "axis": stack.axis if stack.depth > 1 else None,
                "frame_bytes": leaf.size // stack.depth,
                "frames": sum(size[table] for size in sizes) // ENTRY_BYTES,
                "stored_bytes": sum(size[table + 1] for size in sizes),
            }
        return {
            "transitions": held,
            "added": self.log.stop,
            "capacity": self.header.capacity,
            "streams": self.log.n_streams,
            "segments": len(self.segments),
            "disk_bytes": disk,
            "bytes_per_transition": disk / held if held else None,
            "uncompressed_bytes": held * (2 * observed + others + 2),
            "codec": self.header.codec,
            "stack": screens,
            "schema": {
                leaf.name: {"shape": list(leaf.shape), "dtype": leaf.dtype.name}
                for leaf in leaves(columns.schema or ())
            },
            "format_version": headers.VERSION,
        }


def _can_share(files: FileSet, info: SetInfo, *, is_segment: bool) -> bool:
    """Whether the files of an older commit can serve a newer one too.

    A segment can grow under the older commit, which reads only its own ids. A journal is read to
    its end, so it cannot. Equal sizes with other checksums are of a copy that went its own way.
    """
    return files.tail_sums() == info.sums if files.stored() == info.sizes else is_segment


def _same_columns(a: Columns, b: Columns) -> bool:
    return (a.schema, a.plain, a.screens) == (b.schema, b.plain, b.screens)
