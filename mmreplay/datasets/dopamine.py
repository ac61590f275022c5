"""Dopamine's circular replay checkpoints, and the DQN Replay logs that are a series of them."""

import gzip
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay import opening, pickles
from mmreplay.datasets.blocks import CUT, FOLLOWS, START, Block, Job, ahead, block_rows, row_bytes
from mmreplay.datasets.containers import MAX_INFLATION, NpyStream
from mmreplay.datasets.table import LOST_FINALS, flags
from mmreplay.values import Array

_STORE = re.compile(r"\$store\$_(.+)_ckpt\.([0-9]+)\.gz")
# Beside the columns, rows have "/end" and "/first": no file name can have a slash.
_CORE = ("observation", "action", "reward", "terminal")


def folder_of(path: str) -> str | None:
    for folder in (path, os.path.join(path, "replay_logs"), os.path.join(path, "checkpoints")):
        if os.path.isdir(folder) and any(map(_STORE.fullmatch, os.listdir(folder))):
            return folder
    return os.path.dirname(path) if _STORE.fullmatch(os.path.basename(path)) else None


def _gzip() -> Any:
    """ISA-L, where it is installed, inflates several times faster."""
    try:
        from isal import igzip
    except ImportError:
        return gzip
    return igzip


class _Checkpoint:
    def __init__(self, job: Job, folder: str, suffix: int, names: list[str]) -> None:
        self._job, self._folder, self.suffix, self.names = job, folder, suffix, names
        with self.array("$store$_terminal") as terminal:
            self.capacity = terminal.shape[0]
        with self.array("add_count") as count, self.array("invalid_range") as invalid:
            self.added, around = int(count.whole()), invalid.whole().tolist()
        self.cursor = self.added % max(self.capacity, 1)
        self.count = min(self.added, self.capacity)
        self.oldest = self.cursor if self.added >= self.capacity else 0
        self.padding = len(around) - around.index(self.cursor) - 1 if self.added > 0 else 0

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}_ckpt.{self.suffix}.gz"

    @contextmanager
    def array(self, name: str) -> Iterator[NpyStream]:
        if not os.path.exists(path := self._path(name)):
            raise self._job.fail(f"{os.path.basename(path)} is missing")
        with _gzip().open(path) as file:
            yield NpyStream(file, path, MAX_INFLATION * os.path.getsize(path))
            while file.read(1 << 20):  # the checksum comes last
                pass

    def timeouts(self) -> list[int] | None:
        if not os.path.exists(path := self._path("episode_end_indices")):
            return None
        with gzip.open(path) as file:
            return [int(index) for index in pickles.load(file, path)]  # type: ignore[arg-type]

    def rows(self) -> Iterator[dict[str, Array]]:
        """Every row, padding included, oldest first."""
        job, order = self._job, (self.oldest + np.arange(self.count)) % max(self.capacity, 1)
        with ExitStack() as stack:
            arrays = {
                name: stack.enter_context(self.array(f"$store$_{name}")) for name in self.names
            }
            if any(array.shape[:1] != (self.capacity,) for array in arrays.values()):
                raise job.fail(f"columns of unequal length in checkpoint {self.suffix}")
            frames = arrays.pop("observation")
            small = {name: array.whole() for name, array in arrays.items()}
            small["terminal"] = flags(job, small["terminal"], "terminal")
            timeouts = self.timeouts()
            if timeouts is None:
                job.note("Time limits are stored as terminals, and cannot be told from them.")
            small["/end"] = small["terminal"] | np.isin(np.arange(self.capacity), timeouts or [])
            at = 0
            for piece in self._frames(frames):
                rows, at = order[at : at + len(piece)], at + len(piece)
                yield {"observation": piece} | {name: array[rows] for name, array in small.items()}

    def _frames(self, frames: NpyStream) -> Iterator[Array]:
        """gzip cannot seek, so the newer part of a wrapped ring waits in a temporary store."""
        step = block_rows(2 * row_bytes(frames))
        with opening.open(None, stack=None, commit_every=None) as spool:
            newer = (frames[at : min(at + step, self.oldest)] for at in range(0, self.oldest, step))
            with closing(ahead(newer, 2)) as pieces:
                for piece in pieces:
                    nothing = np.zeros(len(piece), bool)
                    spool.extend(piece, nothing, nothing, None, False)
            for low in range(self.oldest, self.count, step):
                yield frames[low : min(low + step, self.count)]
            for low in spool.ids[::step]:
                yield spool.column("obs", spool.ids[low : low + step])


def _checkpoints(job: Job) -> list[_Checkpoint]:
    folder = folder_of(job.path)
    if folder is None:
        raise job.fail("it has no files named like $store$_observation_ckpt.0.gz")
    names: dict[int, list[str]] = {}
    for match in filter(None, map(_STORE.fullmatch, sorted(os.listdir(folder)))):
        names.setdefault(int(match[2]), list(_CORE))
        names[int(match[2])] += [match[1]] * (match[1] not in _CORE)
    one = _STORE.fullmatch(os.path.basename(job.path))
    found = [
        _Checkpoint(job, folder, k, names[k]) for k in ([int(one[2])] if one else sorted(names))
    ]
    if all(checkpoint.cursor == checkpoint.capacity - 1 for checkpoint in found[:-1]):
        return found
    job.note(
        f"The checkpoints are overlapping copies of one ring; only {found[-1].suffix} is read."
    )
    return found[-1:]


@dataclass
class _Unpadder:
    """Drops the zero rows before each episode. They are found by position: a frame can be black."""

    padding: int
    since_end: int  # rows since an episode ended, padding included

    def real(self, rows: dict[str, Array]) -> dict[str, Array]:
        places = np.arange(len(rows["/end"]))
        ended = np.where(rows["/end"], places + 1, -self.since_end)
        starts = np.maximum.accumulate(np.append(-self.since_end, ended))
        ages, self.since_end = places - starts[:-1], len(places) - int(starts[-1])
        rows = rows | {"/first": np.where(ages == self.padding, START, FOLLOWS)}
        return (
            rows
            if (ages >= self.padding).all()
            else {k: v[ages >= self.padding] for k, v in rows.items()}
        )


def _zero_rows(rows: dict[str, Array], limit: int) -> int:
    limit = min(limit, len(rows["/end"]))
    return next((i for i in range(limit) if any(a[i].any() for a in rows.values())), limit)


def read(job: Job) -> Iterator[Block]:
    checkpoints = _checkpoints(job)
    job.total = sum(checkpoint.count for checkpoint in checkpoints)
    job.note(LOST_FINALS)
    job.note(f"Observations are single frames; sample with history={checkpoints[0].padding + 1}.")
    job.note("Rewards are as Dopamine stored them, which by default is clipped to [-1, 1].")
    series: list[list[_Checkpoint]] = []
    for checkpoint in checkpoints:
        if series and checkpoint.added - series[-1][-1].added == checkpoint.capacity:
            series[-1].append(checkpoint)
        else:
            series.append([checkpoint])
    for joined in series:
        yield from _transitions(_real_rows(joined))


def _real_rows(joined: list[_Checkpoint]) -> Iterator[dict[str, Array]]:
    head, unpadder = joined[0], None
    pieces = (rows for checkpoint in joined for rows in checkpoint.rows())
    for rows in pieces:
        while (
            unpadder is None and len(rows["/end"]) <= head.padding and (more := next(pieces, None))
        ):
            rows = {name: np.concatenate([rows[name], more[name]]) for name in rows}
        is_cut = False
        if unpadder is None:
            # Only here can padding have lost the end before it, and be known by its zeros alone.
            zeros = _zero_rows(rows, head.padding)
            is_cut = not zeros and (head.padding > 0 or head.added > head.capacity)
            unpadder = _Unpadder(head.padding, head.padding - zeros + is_cut)
        rows = unpadder.real(rows)
        if is_cut:
            rows["/first"][:1] = CUT
        if len(rows["/end"]):
            yield rows


def _transitions(pieces: Iterator[dict[str, Array]]) -> Iterator[Block]:
    """Each piece waits for the next, which has its last row's successor."""
    rows = next(pieces, None)
    while rows is not None:
        following, frames = next(pieces, None), rows["observation"]
        after = np.concatenate([frames[1:], (following or rows)["observation"][:1]])
        known = ~rows["/end"]
        known[-1] &= following is not None
        extras: dict[str, Any] = {k: v for k, v in rows.items() if k not in _CORE and k[0] != "/"}
        ends = rows["terminal"], rows["/end"] & ~rows["terminal"], known
        yield Block(frames, rows["action"], rows["reward"], after, *ends, rows["/first"], extras)
        rows = following
