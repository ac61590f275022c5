"""`export_dataset`: from one commit of a store to another format, whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from mmreplay import opening
from mmreplay._util.progress import progress
from mmreplay._util.staging import is_vacant, publish, workspace
from mmreplay._util.system import explained, sync_file, sync_folder
from mmreplay._util.values import PathLike, absolute_path, as_ids, real_number, whole_number
from mmreplay.datasets import formats
from mmreplay.datasets.containers.files import files_under
from mmreplay.datasets.core.choosing import verdicts
from mmreplay.datasets.core.export import Export, Run, walk
from mmreplay.datasets.core.summary import Summary
from mmreplay.errors import ArgumentError, CastError, EmptyError, ExistsError
from mmreplay.replay import Replay
from mmreplay.storage.read_ahead import read_ahead


def export_dataset(
    replay: Replay | PathLike,
    dest: PathLike,
    format: str | None = None,
    *,
    ids: range | None = None,
    episodes: ArrayLike | None = None,
    min_return: float | None = None,
    fraction: float = 1.0,
    seed: object = 0,
    zarr_format: int = 3,
    force: bool = False,
) -> Summary:
    """Writes a store, episode by episode, in `format` or in the one that the suffix tells.

    The selections combine: a range of `ids`, `episodes` by their places in `replay.episodes()`,
    a `min_return`, and a seeded `fraction` of the episodes that are left. A writer commits first.
    """
    given_dest = dest
    dest = absolute_path(dest, "dest")
    keep = verdicts(fraction, seed)
    chosen = formats.for_export(dest, format)
    summary = Summary(chosen.name)
    version = whole_number(zarr_format, "zarr_format", 2, 3)
    for other in formats.FORMATS:
        if other.check_dest:
            other.check_dest(given_dest, chosen.name)
    with _one_commit(replay, dest) as reader:
        _require_replaceable(dest, reader.path, force=force)
        runs = [run for run in _runs(reader, ids, episodes, min_return) if next(keep)]
        if not runs:
            raise EmptyError(
                f"there is nothing to export: no transition of {reader.path} is selected"
            )
        summary.transitions = sum(run.length for run in runs)
        summary.episodes = len(runs)
        if (
            not chosen.holds_mid_episode_starts
            and not reader.column("is_first", [r.first for r in runs]).all()
        ):
            summary._note("Some episodes lack their first steps, which this format cannot say.")
        with (
            workspace(dest) as stage,
            explained(f"write {dest}"),
            progress(summary.transitions, "exporting", " transitions") as advance,
            read_ahead(reader._handle.store, summary.transitions) as look,
        ):
            export = Export(
                reader,
                runs,
                summary,
                lambda rows: (look(), advance(rows)),
                dest=given_dest,
                zarr_format=version,
            )
            new = f"{stage.folder}/new"
            assert chosen.write is not None
            chosen.write(export, new)
            _require_replaceable(dest, reader.path, force=force)
            _sync_all(new)
            publish(stage, new, dest)
    return summary


@contextmanager
def _one_commit(replay: object, dest: str) -> Iterator[Replay]:
    """A reader that nothing moves on. Its maps outlive whatever a writer evicts meanwhile."""
    if hasattr(replay, "_as_one_store"):  # a ShardedReplay
        with replay._as_one_store(dest) as whole, _one_commit(whole, dest) as reader:
            yield reader
        return
    if not isinstance(replay, Replay):
        reader = opening.open(absolute_path(replay, "replay"), "r")
    elif replay._handle.writer is None:
        with replay._handle.lock:
            yield replay
        return
    else:
        with replay._handle.lock:
            replay.commit()
            reader = opening.open(replay.path, "r")
    with reader:
        yield reader


def _runs(reader: Replay, ids: object, places: object, min_return: object) -> Iterator[Run]:
    if ids is not None and not (isinstance(ids, range) and ids.step == 1):
        raise CastError(f"ids: expected a range with step 1, got {ids!r:.80}")
    found = reader.episodes()
    if places is not None:
        wanted = as_ids(places, "episodes").ravel().tolist()
        if outside := [place for place in wanted if not -len(found) <= place < len(found)]:
            raise ArgumentError(
                f"episodes: the store has {len(found)}, so there is no number {outside[0]}"
            )
        found = [found[place] for place in sorted({place % len(found) for place in wanted})]
    if min_return is not None:
        least = real_number(min_return, "min_return", -np.inf)
        found = [episode for episode in found if np.all(episode.total_reward >= least)]
    for episode in found:
        run = Run(episode.stream, episode.first_id, episode.last_id, episode.length)
        if ids is None or (run.first in ids and run.last in ids):
            yield run
        elif run.first < ids.stop and run.last >= ids.start:
            parts = (
                p[(ids.start <= p) & (p < ids.stop)]
                for p in walk(reader._handle.store, run, 1 << 16)
            )
            if inside := [(int(p[0]), int(p[-1]), len(p)) for p in parts if len(p)]:
                yield Run(run.stream, inside[0][0], inside[-1][1], sum(part[2] for part in inside))


def _require_replaceable(dest: str, store: str, *, force: bool) -> None:
    if is_vacant(dest):
        return
    if not force:
        raise ExistsError(errno.EEXIST, f"{dest} already exists; pass `force` to replace it")
    marks = (os.path.join(dest, mark) for known in formats.FORMATS for mark in known.folder_marks)
    is_dataset = not os.path.isdir(dest) or any(map(os.path.exists, marks))
    if not is_dataset or os.path.commonpath([dest, store]) in (dest, store):
        raise ExistsError(errno.EEXIST, f"{dest} is not a dataset, so even `force` leaves it alone")


def _sync_all(new: str) -> None:
    for file in files_under(new) or [new]:
        with open(file, "rb") as opened:
            sync_file(opened.fileno())
    for folder, _, _ in os.walk(new):
        sync_folder(folder)
