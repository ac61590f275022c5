"""Dopamine's circular replay checkpoints, and the DQN Replay logs that are a series of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mmreplay._util.values import Array, Nested
from mmreplay.datasets.core.job import Job
from mmreplay.datasets.core.trajectories import LOST_FINALS
from mmreplay.datasets.formats import dopamine_checkpoints
from mmreplay.datasets.formats.base import Format
from mmreplay.datasets.formats.dopamine_checkpoints import CORE, Checkpoint, folder_of
from mmreplay.transitions import Boundary, Transitions

# Beside the columns, rows have "/end" and "/first": no file name can have a slash.


@dataclass
class _Unpadder:
    """Drops the zero rows before each episode. They are found by position: a frame can be black."""

    padding: int
    since_end: int  # rows since an episode ended, padding included

    def real(self, rows: dict[str, Array]) -> dict[str, Array]:
        places = np.arange(len(rows["/end"]))
        ended = np.where(rows["/end"], places + 1, -self.since_end)
        starts = np.maximum.accumulate(np.append(-self.since_end, ended))
        ages = places - starts[:-1]
        self.since_end = len(places) - int(starts[-1])
        rows = rows | {
            "/first": np.where(ages == self.padding, Boundary.EPISODE_START, Boundary.UNKNOWN)
        }
        is_real = ages >= self.padding
        return rows if is_real.all() else {name: array[is_real] for name, array in rows.items()}


def _zero_rows(rows: dict[str, Array], limit: int) -> int:
    limit = min(limit, len(rows["/end"]))
    return next((i for i in range(limit) if any(a[i].any() for a in rows.values())), limit)


def read(job: Job) -> Iterator[Transitions]:
    checkpoints = dopamine_checkpoints.chosen(job)
    job.note(LOST_FINALS)
    job.note(f"Observations are single frames; sample with history={checkpoints[0].padding + 1}.")
    job.note("Rewards are as Dopamine stored them, which by default is clipped to [-1, 1].")
    series = [checkpoints[:1]]
    for earlier, checkpoint in pairwise(checkpoints):
        if checkpoint.follow(earlier):
            series[-1].append(checkpoint)
        else:
            series.append([checkpoint])
            job.note(
                f"Checkpoint {checkpoint.suffix} does not go on where {earlier.suffix} stops, so "
                "the two are not joined."
            )
    job.total = sum(checkpoint.count for checkpoint in checkpoints)
    for joined in series:
        yield from _transitions(_real_rows(job, joined))


def _real_rows(job: Job, joined: list[Checkpoint]) -> Iterator[dict[str, Array]]:
    head = joined[0]
    unpadder = None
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
            if is_cut and head.added < head.capacity:
                job.note(
                    f"Checkpoint {head.suffix} begins in mid-episode although its add_count says "
                    "that it never wrapped, as the final log of a DQN Replay run does. Only the "
                    "rows before its cursor are read."
                )
            unpadder = _Unpadder(head.padding, head.padding - zeros + is_cut)
        rows = unpadder.real(rows)
        if is_cut:
            rows["/first"][:1] = Boundary.MID_EPISODE_START
        if len(rows["/end"]):
            yield rows


def _transitions(pieces: Iterator[dict[str, Array]]) -> Iterator[Transitions]:
    """Each piece waits for the next, which has its last row's successor."""
    rows = next(pieces, None)
    while rows is not None:
        following = next(pieces, None)
        frames = rows["observation"]
        after = np.concatenate([frames[1:], (following or rows)["observation"][:1]])
        known = ~rows["/end"]
        known[-1] &= following is not None
        extras: dict[str, Nested] = {k: v for k, v in rows.items() if k not in CORE and k[0] != "/"}
        ends = rows["terminal"], rows["/end"] & ~rows["terminal"], known
        yield Transitions(
            frames, rows["action"], rows["reward"], after, *ends, rows["/first"], extras
        )
        rows = following


FORMAT = Format(name="dopamine", detect=lambda probe: bool(folder_of(probe.path)), read=read)
