"""A store as one process sees it: the mapped files of one commit, and whatever a writer adds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay import schema as schemas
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
        store = cls(path, threads)
        store.refresh()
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

    def refresh(self) -> bool:
        """Moves to the newest commit, or stays where it is and raises. True if it moved."""
        data = headers.read_bytes(self.path)
        known = {files.name: files for files in self.file_sets()}
        while data != self.encoded or not data:
            try:
                self._load(headers.decode(data, self.path), known)
            except DamageError:
                # If a writer has evicted a file since, there is a newer header.
                data, failed = headers.read_bytes(self.path), data
                if data == failed:
                    raise
            else:
                self.encoded = data
                return True
        return False

    def _load(self, header: Header, known: dict[str, FileSet]) -> None:
        same_columns = _same_columns(header.columns, self.columns)
        if same_columns:
            header.columns = self.columns
        grown: list[tuple[FileSet, SetInfo]] = []

        def attach(info: SetInfo, columns: Columns | None) -> FileSet:
            if info.name not in known:
                known[info.name] = FileSet(self.path, info, columns)
            files = known[info.name]
            if files.stored() != info.sizes or files.sealed != info.sealed:
                files.prepare(info.sizes, growing=not info.sealed)
                grown.append((files, info))
            return files

        journals = {k: [attach(i, None) for i in infos] for k, infos in header.journals.items()}
        segments = tuple(attach(info, header.columns) for info in header.segments)
        tails = b""
        if header.streams:  # read apart from `journals`, so that damage here changes nothing
            info, size = header.journals[STREAMS_JOURNAL][-1], header.streams * TAIL_BYTES
            piece = FileSet(self.path, info, None)
            piece.prepare(info.sizes, growing=False)
            piece.settle(0, info.sizes, info.sums)
            tails = piece.read(0, info.sizes[0] - size, size)
            last = np.frombuffer(tails, np.int64)[::2]
            if not -1 <= last.min() <= last.max() < header.added:
                raise DamageError(f"{piece.paths[0]} names ids that were never added")

        for files, info in grown:
            files.sealed = info.sealed
            files.settle(info.rows, info.sizes, info.sums)
        log = self.log if same_columns else header.columns.new_log(self.threads)
        log.set_segments(segments, header.start, header.added)
        log.set_tails(tails)
        self.header, self.log, self.journals = header, log, journals
        if not same_columns:
            self.overlays = {}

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
                for leaf in schemas.leaves(columns.schema or ())
            },
            "format_version": headers.VERSION,
        }


def _same_columns(a: Columns, b: Columns) -> bool:
    return (a.schema, a.plain, a.screens) == (b.schema, b.plain, b.screens)
