"""The one writer of a store: appending, sealing, evicting and committing.

Rows wait in memory until a flush writes them, and count once a commit names them. Every step can
be interrupted or fail and then be repeated: what is pending is dropped only once it is on disk.
"""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

from mmreplay import kernel
from mmreplay import schema as schemas
from mmreplay._util.system import explained
from mmreplay._util.tree import leaves, map_leaves
from mmreplay._util.values import MAX_ID
from mmreplay.errors import ArgumentError, StorageError, warn
from mmreplay.schema import UNSTACKED, Leaf
from mmreplay.storage import policy, stacks
from mmreplay.storage.columns import Columns
from mmreplay.storage.filesets import FileSet, is_data_file
from mmreplay.storage.folder import Folder
from mmreplay.storage.framer import Framer
from mmreplay.storage.header import DRAFT_NAME, HEADER_NAME, MAX_HEADER_BYTES, STREAMS_JOURNAL
from mmreplay.storage.journal import Journal
from mmreplay.storage.rows import Rows, Steps, lay_out
from mmreplay.storage.store import Store

MIN_BREAKS = 50  # Fewer may be chance, such as the first short episodes with no end flag.


class Writer:
    """Writes `store`, whose header already has the wanted settings, in its locked folder."""

    def __init__(self, store: Store, folder: Folder, commit_every: float | None) -> None:
        self.store = store
        self.folder = folder
        self._hints_after: int | None = store.log.stop  # None once the hint has been given
        self._interval = math.inf if commit_every is None else commit_every
        self._deadline = kernel.clock() + self._interval
        self._flushed_at = self._tails_at = store.log.stop
        self._named = self._file_names()  # by a header that is, or may be, on disk
        self._start_appending()
        if store.encoded:
            self._recover()

    def _recover(self) -> None:
        self.folder.sync()  # the header that was read must be durable before anything is removed
        with explained(f"list {self.store.path}"):
            self.folder.created.update(filter(is_data_file, os.listdir(self.store.path)))
        self.folder.created.add(DRAFT_NAME)
        self._sweep()
        for files in self.store.file_sets():
            if not files.sealed:
                files.resume()
        log, capacity = self.store.log, self.appender.capacity
        log.set_segments(log.segments, max(log.start, log.stop - capacity), log.stop)

    def _start_appending(self) -> None:
        store, columns = self.store, self.store.columns
        slots: list[kernel.Slot] = []

        def slot(leaf: Leaf, prefix: str = "") -> kernel.Slot:
            convert = partial(leaf.convert, prefix=prefix)
            slots.append(kernel.Slot(columns.index[leaf.name], leaf.shape, leaf.dtype, convert))
            return slots[-1]

        trees: Any = columns.schema or dict.fromkeys(schemas.FIELDS, ())
        obs, action, reward, extras = (map_leaves(trees[f], slot) for f in schemas.FIELDS)
        next_obs = map_leaves(trees["obs"], partial(slot, prefix="next_"))
        appender = kernel.Appender(store.log, (obs, next_obs, action, reward, extras), slots)
        appender.capacity = store.header.capacity or MAX_ID
        appender.deadline = self._deadline
        if store.segments:
            appender.enter_segment(sum(store.segments[-1].sizes()), False)
        self.appender = appender
        self._framer = Framer(store) if columns.schema else None  # last: it marks this as done

    @property
    def commit_is_due(self) -> bool:
        return kernel.clock() >= self._deadline

    def lay_out(self, steps: Steps) -> tuple[Rows, Columns]:
        """Checks transitions against the schema, or against the one that they would set."""
        columns = self.store.columns
        if columns.schema is None:
            header = self.store.header
            schema = schemas.infer(header.declared, steps.fields(), steps.count is not None)
            observed = list(leaves(schema["obs"]))
            declared = stacks.declared_stacks(header.stack, observed)
            screens = [
                leaf.name
                for leaf in observed
                if leaf.size >= stacks.MIN_SCREEN_BYTES
                or declared.get(leaf.name, UNSTACKED).depth > 1
            ]
            columns = Columns(schema, screens)
        return lay_out(steps, columns), columns

    def hint_at_streams(self) -> None:
        """Warns once if most rows break their run, as when environments share one stream."""
        breaks = self.appender.breaks
        if self._hints_after is None or breaks < MIN_BREAKS:
            return
        added = self.store.log.stop - self._hints_after
        if 2 * breaks > added:
            self._hints_after = None
            warn(
                f"{breaks:,} of {added:,} transitions began a new episode, because their obs was "
                "not the next_obs before it. If they are of several environments, give each its "
                "own `stream=`, or use `add_batch`. If they are unrelated, pass `first=False`."
            )

    def adopt(self, columns: Columns) -> None:
        """Sets the schema, unless the store has one."""
        if self.store.columns.schema is None or self._framer is None:
            log = columns.new_log(self.store.threads)
            log.set_segments((), self.store.log.stop, self.store.log.stop)
            self.store.log, self.store.header.columns = log, columns
            self._start_appending()

    def append(self, rows: Rows, columns: Columns) -> None:
        """Stores all of the chosen rows, or raises before it has stored any."""
        if not len(rows.chosen):
            return
        self.adopt(columns)
        position, can_write = 0, True
        while position < len(rows.chosen):
            if self.appender.due:
                self._prepare(rows, position)
                try:
                    if can_write:
                        self.flush_if_due()
                except StorageError:
                    if not position or self.folder.failure:
                        raise
                    can_write = False  # the rest waits in memory, and the next call reports this
                self._allow_rows()
            position = self.appender.add_rows(
                rows.values, rows.nexts, rows.chosen, rows.streams, rows.flags, rows.first, position
            )
        if not can_write:
            self.appender.until_id = 0

    def _goal(self, segment: FileSet) -> tuple[int, int]:
        log, streams = self.store.log, self.store.log.n_streams
        capacity = self.store.header.capacity
        return policy.segment_goal(capacity, log.stop - log.start, streams, segment.rows)

    def _prepare(self, rows: Rows, position: int) -> None:
        """Leaves the newest segment open, and framed as the coming row suggests."""
        assert self._framer is not None
        store, appender = self.store, self.appender
        appender.until_id = 0  # if this is interrupted, the next add comes here again
        self._framer.probe(rows, int(rows.chosen[position]), store.log.stop)
        framings = self._framer.framings()
        last = store.segments[-1] if store.segments else None
        reframed = last is None or last.framings != framings
        if last is not None and not (last.sealed or reframed or appender.full):
            goal_rows, goal_bytes = self._goal(last)
            size = appender.segment_size
            if size < policy.MAX_SEGMENT_BYTES and (last.rows < goal_rows or size < goal_bytes):
                return
        if last is not None:
            last.sealed = True
        if reframed:
            appender.update_digests()
        appender.enter_segment(0, reframed)
        segment = FileSet.new(store.path, store.columns, store.log.stop, framings)
        kept = (*(s for s in store.segments if s.rows), segment)
        store.log.set_segments(kept, store.log.start, store.log.stop)
        self._evict()

    def _allow_rows(self) -> None:
        """Tells the kernel how far it may go before `_prepare` must look again."""
        assert self._framer is not None
        appender, segment = self.appender, self.store.segments[-1]
        goal_rows, goal_bytes = self._goal(segment)
        lacking = goal_bytes - appender.segment_size
        step = lacking if 0 < lacking < policy.UPKEEP_BYTES else policy.UPKEEP_BYTES
        if appender.segment_size < policy.TINY_SEGMENT_BYTES:
            step = min(step, policy.TINY_SEGMENT_BYTES)
        appender.until_pending = appender.pending_size + step
        limit = segment.first + goal_rows if segment.rows < goal_rows else MAX_ID
        appender.until_id = min(limit, self._framer.next_probe)

    def flush_if_due(self) -> None:
        pending_rows = self.store.log.stop - self._flushed_at
        if policy.should_flush(self.appender.pending_size, pending_rows, self.store.log.n_streams):
            self.flush()

    def flush(self) -> None:
        self._evict()
        for segment in self.store.segments:
            if segment.stop > self._flushed_at:
                self.appender.regroup(segment)
                segment.flush(self.folder)
        self.appender.flushed()
        self._flushed_at = self.store.log.stop
        for pieces in self.store.journals.values():
            for piece in pieces:
                piece.flush(self.folder)

    def _evict(self) -> None:
        """Drops the segments that hold no id. Files that a header names wait for a commit."""
        log = self.store.log
        gone = [s for s in log.segments if s.stop <= log.start and (s.rows or s.sealed)]
        if not gone:
            return
        if len(gone) == len(log.segments):
            self.appender.update_digests()
        log.set_segments(log.segments[len(gone) :], log.start, log.stop)
        names = {segment.name for segment in gone}
        for segment in gone:
            segment.close()
        if not self.folder.failure:
            unnamed = self.folder.created - self._named
            self.folder.remove_all([name for name in unnamed if name.partition(".")[0] in names])

    def clear(self) -> None:
        log = self.store.log
        self.appender.until_id = 0
        for segment in log.segments:
            segment.sealed = True
        log.set_segments(log.segments, log.stop, log.stop)
        self._evict()
        for name in self.store.journals.keys() - {STREAMS_JOURNAL}:
            del self.store.journals[name]

    def seal_for_sharing(self) -> None:
        """Seals the open file sets that a snapshot had better link than copy."""
        n_files = len(self._named)
        for files in self.store.file_sets():
            if not files.sealed and policy.should_seal_for_snapshot(sum(files.sizes()), n_files):
                self.appender.until_id = 0
                files.sealed = True

    def commit(self, state: dict[str, Any]) -> None:
        try:
            self._commit(state)
        finally:
            if self.folder.failure:
                self.appender.deadline = -math.inf
        self._deadline = self.appender.deadline = kernel.clock() + self._interval

    def _commit(self, state: dict[str, Any]) -> None:
        store, log = self.store, self.store.log
        self.folder.check()
        if self._tails_at != log.stop:
            self._record_tails()
        if self.appender.full and store.segments:
            store.segments[-1].sealed = True
        self.flush()
        header = replace(
            store.header,
            start=log.start,
            added=log.stop,
            streams=self.store.log.n_streams,
            segments=[segment.info() for segment in store.segments if segment.rows],
            journals={name: [p.info() for p in pieces] for name, pieces in store.journals.items()},
            state=state,
        )
        encoded = header.encode()
        if len(encoded) > MAX_HEADER_BYTES:
            raise ArgumentError(f"metadata: the header may have 64 MiB, and needs {len(encoded)} B")
        if encoded == store.encoded:
            return
        self.folder.sync()
        names = self._file_names()
        self._named |= names
        store.encoded = b""  # until the next line returns, either header may be the one on disk
        self.folder.replace(HEADER_NAME, DRAFT_NAME, encoded)
        store.header, store.encoded, self._named = header, encoded, names
        self._sweep()

    def _record_tails(self) -> None:
        """Only the last table counts. Its file serves several commits, so readers can find it."""
        self.appender.update_digests()
        table = self.store.log.tails()
        journal = Journal(self.store, STREAMS_JOURNAL)
        if journal.size >= max(kernel.BLOCK // 2, 16 * len(table)) or not journal.is_open:
            journal.replace([table])
        else:
            journal.append(table)
        self._tails_at = self.store.log.stop

    def _file_names(self) -> set[str]:
        return {name for files in self.store.file_sets() for name, _ in files.files()}

    def _sweep(self) -> None:
        self.folder.remove_all(self.folder.created - self._named)
