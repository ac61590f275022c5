"""Transitions on their way to a shard: a small store in memory, so each frame travels once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmreplay import kernel
from mmreplay._util.lock import Lock
from mmreplay._util.values import MAX_ID, Array
from mmreplay.sampling import views
from mmreplay.sampling.options import PLAIN
from mmreplay.schema import transition_bytes
from mmreplay.storage.columns import Columns
from mmreplay.storage.filesets import FileSet
from mmreplay.storage.folder import Folder
from mmreplay.storage.header import TAIL_BYTES, Framing, Header
from mmreplay.storage.rows import Rows, Steps
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer

UNPACKED_BYTES = 4 << 20  # at a time


@dataclass
class Parcel:
    columns: Columns
    segments: list[tuple[tuple[Framing, ...], int, list[bytes]]]  # with the rows and the files
    first: list[int]  # as in Rows
    priorities: list[float]  # NaN where none was given

    @property
    def size(self) -> int:
        return sum(len(data) for *_, files in self.segments for data in files)

    def unpack(self) -> Iterator[tuple[Steps, Array, Array]]:
        """The transitions in order, each stretch with its `first` and its priorities."""
        store, segments, stop = Store("a parcel"), [], 0
        for framings, rows, files in self.segments:
            segments.append(FileSet.new(store.path, self.columns, stop, framings))
            nothing, stop = [0] * len(files), stop + rows
            segments[-1].prepare(nothing, growing=False)
            segments[-1].settle(rows, nothing, nothing)
            for index, data in enumerate(files):
                segments[-1].put(index, data)
        store.header.columns, store.log = self.columns, self.columns.new_log(1)
        store.log.set_segments(tuple(segments), 0, stop)
        store.log.set_tails(bytes(kernel.MAX_STREAMS * TAIL_BYTES))
        size = 1 + UNPACKED_BYTES // transition_bytes(self.columns.schema)
        for at in range(0, stop, size):
            steps = Steps.of(views.transitions(store, np.arange(at, min(at + size, stop)), PLAIN))
            yield (
                steps,
                np.array(self.first[at : at + size]),
                np.array(self.priorities[at : at + size]),
            )


class Packer(Writer):
    """A writer whose rows stay pending until they are taken out as a parcel."""

    def __init__(self, header: Header) -> None:
        store = Store("a parcel")
        store.header, store.log = header, header.columns.new_log(1)
        super().__init__(store, Folder(Lock(store.path)), None)
        self.first: list[int] = []
        self.priorities: list[float] = []

    def flush(self) -> None:
        """There is no folder."""

    def _goal(self, segment: FileSet) -> tuple[int, int]:
        return MAX_ID // 2, 0

    def put(self, rows: Rows, priorities: Array) -> None:
        before = self.store.log.stop
        try:
            self.append(rows, self.store.columns)
        finally:  # Ctrl-C may leave some of the rows
            stored = rows.chosen[: self.store.log.stop - before]
            self.first += rows.first[stored].tolist()
            self.priorities += priorities[stored].tolist()

    def take(self) -> Parcel:
        segments = [
            (s.framings, s.rows, [s.pending(index)[0] for index in range(len(s.paths))])
            for s in self.store.segments
        ]
        parcel = Parcel(self.store.columns, segments, self.first, self.priorities)
        self.first, self.priorities = [], []
        self.clear()
        self.appender.flushed()
        return parcel
