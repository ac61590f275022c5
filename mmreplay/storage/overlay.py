"""Write-backs to a mutable extra. Its column never changes; a journal holds the newer values."""

from collections.abc import Iterator

import numpy as np

from mmreplay._util.values import Array, Ids
from mmreplay.errors import DamageError
from mmreplay.schema import Leaf
from mmreplay.storage.folder import Folder
from mmreplay.storage.journal import FLUSH_BYTES, Journal, Mark
from mmreplay.storage.store import Store

MIN_COMPACTED_BYTES = 256 << 10


def overlay_of(store: Store, leaf: Leaf) -> "Overlay":
    if leaf.name not in store.overlays:
        store.overlays[leaf.name] = Overlay(leaf)
    overlay: Overlay = store.overlays[leaf.name]
    return overlay


class Overlay:
    """An index from ids to the journal's records, (id, value), of which the last one counts."""

    def __init__(self, leaf: Leaf) -> None:
        self._name = leaf.name
        self._record = np.dtype([("id", "<i8"), ("value", leaf.dtype, leaf.shape)])
        self._chunk = max(1, FLUSH_BYTES // self._record.itemsize)
        self._mark: Mark | None = None
        self._first = 0
        self._numbers = np.zeros(0, np.uint32)  # for id `_first + i`: 1 + its record's number, or 0
        self._compact_at = MIN_COMPACTED_BYTES

    def apply(self, store: Store, ids: Ids, values: Array) -> None:
        """Replaces the stored `values` of `ids` wherever there is a write-back."""
        journal = Journal(store, self._name)
        if not journal.pieces:
            return
        self._catch_up(store, journal)
        numbers = np.where(ids < 0, 0, self._numbers[np.maximum(ids - self._first, 0)])
        written = numbers > 0
        values[written] = self._read(journal, numbers[written].astype(np.int64) - 1)["value"]

    def compact_if_due(self, store: Store, folder: Folder) -> None:
        """All of the file work that an update needs, so that the update itself cannot fail."""
        journal = Journal(store, self._name)
        self._catch_up(store, journal)
        if journal.size >= self._compact_at:
            live = int(np.count_nonzero(self._numbers[store.log.start - self._first :]))
            size = live * self._record.itemsize
            if journal.size >= 2 * size:
                journal.replace(self._live_records(store, journal), folder)
            self._compact_at = max(MIN_COMPACTED_BYTES, 2 * size, journal.size + size // 2)
        journal.flush_if_due(folder)

    def update(self, store: Store, ids: Ids, values: Array) -> None:
        records = np.empty(len(ids), self._record)
        records["id"], records["value"] = ids, values
        if len(ids):
            Journal(store, self._name).append(records.tobytes())

    def _live_records(self, store: Store, journal: Journal) -> Iterator[bytes]:
        for at in range(store.log.start - self._first, len(self._numbers), self._chunk):
            numbers = self._numbers[at : at + self._chunk].astype(np.int64)
            if numbers.any():
                yield self._read(journal, numbers[numbers > 0] - 1).tobytes()

    def _read(self, journal: Journal, numbers: Ids) -> Array:
        width, first = self._record.itemsize, 0
        records = np.empty((len(numbers), width), np.uint8)
        for piece in journal.pieces:
            count, rest = divmod(piece.sizes()[0], width)
            if rest:
                raise DamageError(f"{piece.paths[0]} ends inside a record")
            here = (first <= numbers) & (numbers < first + count)
            records[here] = piece.records(0, numbers[here] - first, width)
            first += count
        return records.view(self._record)[:, 0]

    def _catch_up(self, store: Store, journal: Journal) -> None:
        """Makes the index cover the ids held, and all of the journal."""
        log, unread = store.log, journal.unread(self._mark)
        if unread is None or log.start < self._first:
            self._mark, unread = None, 0
            self._first, self._numbers = log.start, np.zeros(0, np.uint32)
        if log.stop > self._first + len(self._numbers):
            kept = self._numbers[log.start - self._first :]
            numbers = np.zeros((log.stop - log.start) * 9 // 8 + 1, np.uint32)
            numbers[: len(kept)] = kept
            self._first, self._numbers = log.start, numbers
        count = journal.size // self._record.itemsize
        for at in range(unread // self._record.itemsize, count, self._chunk):
            fresh = np.arange(at, min(at + self._chunk, count))
            ids = self._read(journal, fresh)["id"]
            held = (log.start <= ids) & (ids < log.stop)
            np.maximum.at(self._numbers, ids[held] - self._first, (fresh[held] + 1).astype("u4"))
        self._mark = journal.mark()
