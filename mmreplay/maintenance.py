"""Verifying a store, and copying what is intact in a damaged one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from mmreplay import kernel, state
from mmreplay.batch import Batch
from mmreplay.errors import DamageError
from mmreplay.progress import progress
from mmreplay.sampling import views
from mmreplay.schema import leaves
from mmreplay.storage.folder import Folder
from mmreplay.storage.rows import CUT, Steps
from mmreplay.storage.salvage import Fault, block_faults, open_damaged
from mmreplay.storage.staging import staged
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer
from mmreplay.values import absolute_path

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
    store, faults = open_damaged(absolute_path(path))
    return _survey(store, faults, lambda _: None)


def repair(path: str, dest: str) -> Report:
    """Makes a new store of the intact transitions. Runs are broken wherever one is lost."""
    source, faults = open_damaged(absolute_path(path))
    with staged(absolute_path(dest, "dest")) as (stage, lock):
        store = Store(stage)
        store.header = replace(source.header, start=0, added=0, streams=0, segments=[], journals={})
        store.log = store.columns.new_log(1)
        writer = Writer(store, Folder(stage), lock, None)
        try:
            last_kept = np.full(kernel.MAX_STREAMS, -2)
            report = _survey(source, faults, lambda b: _append(writer, source, b, last_kept))
            state.generator_from_json(source.header.state.get("generator"), source.path)
            writer.commit(source.header.state)
        finally:
            writer.folder.close()
    return report


def _append(writer: Writer, source: Store, batch: Batch, last_kept: np.ndarray) -> None:
    values = batch.obs, batch.action, batch.reward, batch.next_obs
    steps = Steps(
        len(batch), *values, batch.terminated, batch.truncated, batch.extras, batch.streams
    )
    rows, columns = writer.lay_out(replace(steps, has_next_obs=batch.has_next_obs))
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
    row_bytes = sum(leaf.size for leaf in leaves(store.columns.schema or ()))
    chunk = min(max(1, CHUNK_BYTES // (2 * row_bytes + 1)), MAX_CHUNK_ROWS)
    for pieces in store.journals.values():
        faults.extend(fault for piece in pieces for fault in block_faults(piece))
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
        batch = views.transitions(store, np.arange(ids.start, ids.stop), views.PLAIN)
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
