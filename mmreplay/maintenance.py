"""Verifying a store, and copying what is intact in a damaged one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mmreplay import kernel
from mmreplay._util import state
from mmreplay._util.progress import progress
from mmreplay._util.staging import staged
from mmreplay._util.values import absolute_path
from mmreplay.batch import Batch
from mmreplay.errors import DamageError
from mmreplay.sampling import views
from mmreplay.sampling.options import PLAIN
from mmreplay.sampling.priorities import JOURNAL, Priorities
from mmreplay.schema import transition_bytes
from mmreplay.storage.folder import Folder
from mmreplay.storage.header import STREAMS_JOURNAL
from mmreplay.storage.rows import CUT, Steps
from mmreplay.storage.salvage import Fault, block_faults, open_damaged
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer

CHUNK_BYTES = 16 << 20
MAX_CHUNK_ROWS = 1 << 14


@dataclass
class Report:
    held: int
    faults: list[Fault]
    lost: list[range] = field(default_factory=list)

    @property
    def intact(self) -> int:
        return self.held - sum(map(len, self.lost))


def verify(path: str) -> Report:
    """Checks every byte of the newest commit, and decodes every transition."""
    store, faults = _open(path)
    return _survey(store, faults, lambda _: None)


def repair(path: str, dest: str) -> Report:
    """Makes a new store of the intact transitions. Runs are broken wherever one is lost."""
    source, faults = _open(path)
    state.generator_from_json(source.header.state.get("generator"), source.path)
    with staged(absolute_path(dest, "dest")) as stage:
        store = Store(stage.folder)
        store.header = replace(
            source.header,
            lineage=store.header.lineage,
            start=0,
            added=0,
            streams=0,
            segments=[],
            journals={},
        )
        store.log = store.columns.new_log(1)
        writer = Writer(store, Folder(stage), None)
        old, new = Priorities(source), Priorities(store)
        last_kept = np.full(kernel.MAX_STREAMS, -2)

        def keep(batch: Batch) -> None:
            _append(writer, source, batch, last_kept)
            if source.journals.get(JOURNAL):
                ids = np.arange(store.log.stop - len(batch), store.log.stop)
                new.update(store, ids, old.tree(source).get(batch.ids), own=False)

        try:
            report = _survey(source, faults, keep)
            new.save(store, writer.folder)
            writer.commit(source.header.state)
        finally:
            writer.folder.close()
            store.close()
    return report


def _open(path: str) -> tuple[Store, list[Fault]]:
    """A damaged journal is set aside whole, so that it costs its updates and not the rows."""
    store, faults = open_damaged(absolute_path(path))
    for name, pieces in list(store.journals.items()):
        faults.extend(fault for piece in pieces for fault in block_faults(piece))
        hit = [f.file for f in faults for piece in pieces if f.file.startswith(piece.name)]
        if hit:
            del store.journals[name]
            if name != STREAMS_JOURNAL:
                what = "priorities" if name == JOURNAL else f"write-backs to {name}"
                faults.append(Fault(hit[0], f"the {what} are lost, and a repair goes without them"))
    if store.journals.get(JOURNAL):
        Priorities(store).tree(store)
    return store, faults


def _append(writer: Writer, source: Store, batch: Batch, last_kept: np.ndarray) -> None:
    rows, columns = writer.lay_out(Steps.of(batch))
    rows.first[:] = source.log.beginnings(batch.ids)[0]
    before = source.log.offsets(batch.ids, np.full(len(batch), -1))
    for row, (id_, stream) in enumerate(
        zip(batch.ids.tolist(), batch.streams.tolist(), strict=True)
    ):
        if not rows.first[row] and before[row] != last_kept[stream]:
            rows.first[row] = CUT  # equal observations must not bridge a gap
        last_kept[stream] = id_
    writer.append(rows, columns)


def _survey(store: Store, faults: list[Fault], keep: Callable[[Batch], None]) -> Report:
    log = store.log
    report = Report(log.stop - log.start, faults)
    chunk = min(max(1, CHUNK_BYTES // transition_bytes(store.columns.schema)), MAX_CHUNK_ROWS)
    with progress(report.held, "checking", " transitions") as advance:
        for segment in store.segments:
            faults.extend(block_faults(segment))
            for start in range(max(segment.first, log.start), segment.stop, chunk):
                ids = range(start, min(start + chunk, segment.stop))
                for batch in _readable(store, ids, report):
                    keep(batch)
                advance(len(ids))
    return report


def _readable(store: Store, ids: range, report: Report) -> Iterator[Batch]:
    """The transitions that can be read, found by halving; the others go into the report."""
    try:
        batch = views.transitions(store, np.arange(ids.start, ids.stop), PLAIN)
    except DamageError as error:
        if not report.faults:  # all checksums hold, yet the bytes make no sense
            report.faults.append(Fault(store.path, str(error)))
    else:
        yield batch
        return
    if len(ids) > 1:
        yield from _readable(store, ids[: len(ids) // 2], report)
        yield from _readable(store, ids[len(ids) // 2 :], report)
    elif report.lost and report.lost[-1].stop == ids.start:
        report.lost[-1] = range(report.lost[-1].start, ids.stop)
    else:
        report.lost.append(ids)
