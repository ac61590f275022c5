"""The transitions that cpprb saves: rows in slot order, with the ring's cursor lost."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay._util.tree import map_leaves
from mmreplay.datasets.containers.npz import npz_arrays
from mmreplay.datasets.core.job import Job
from mmreplay.datasets.core.lazy import rolled
from mmreplay.datasets.core.roles import ROLES, Columns
from mmreplay.datasets.core.trajectories import is_numeric, unlike
from mmreplay.datasets.formats import flat
from mmreplay.datasets.formats.base import Format
from mmreplay.transitions import Transitions

_MEMBERS = ("safe", "version", "data", "cache", "next_of", "Nstep")


def _load(job: Job) -> dict[str, Any]:
    with npz_arrays(job.path) as arrays:
        saved = {key: array.whole() for key, array in arrays.items() if key in _MEMBERS}
        job.inventory.see("arrays", [key for key in arrays if key not in _MEMBERS])
    data, cache, next_of, n_step = (
        value[0] if isinstance(value := saved.get(key), list) else value
        for key in ("data", "cache", "next_of", "Nstep")
    )
    if not isinstance(data, dict):
        raise job.fail("it has no dict of cpprb's arrays")
    if n_step:
        raise job.fail(
            "it holds n-step transitions, from which the single steps cannot be recovered"
        )
    if saved["safe"]:
        return data
    if next_of is not None:
        for key in np.atleast_1d(saved["next_of"]).tolist():
            data[f"next_{key}"] = np.roll(data[key], -1, axis=0)
    for row, values in (cache or {}).items():
        for key, value in values.items():
            data[key] = np.require(data[key], requirements="W")
            data[key][row] = value
    return data


def read(job: Job) -> Iterator[Transitions]:
    data = _load(job)
    job.inventory.see("arrays", data)
    arrays = {k: job.inventory.watch(k, v) if is_numeric(v) else v for k, v in data.items()}
    rows = flat.trajectories_of(job, Columns(job, arrays))
    count = job.total = len(rows.terminated)
    if rows.next_obs is None or not count:
        job.note("Without next observations, a wrapped buffer's oldest row cannot be found.")
        yield from rows.blocks(job)
        return
    ended = rows.terminated | rows.truncated
    breaks = rows.breaks(job).copy()
    oldest = map_leaves(rows.obs, lambda array: array[:1])
    breaks[-1:] = unlike(oldest, map_leaves(rows.next_obs, lambda array: array[-1:]))
    breaks &= ~ended
    is_unwrapped = breaks[-1]
    inner = np.flatnonzero(breaks[:-1])
    is_wrapped = not is_unwrapped and not ended[-1]  # the last slot runs on into the first
    if is_wrapped and job.max_episode_steps:
        job.note("Time limits are counted from the first slot, which is in mid-episode.")
    # Where time limits are flagged too, a break without a flag can only be the join.
    if len(inner) == 1 and (is_wrapped or (ended[-1] and rows.truncated.any())):
        job.note("The buffer had wrapped; its oldest row is found by the break after the newest.")
        start = int(inner[0]) + 1
        trees = {k: getattr(rows, k) for k in ("obs", "action", "reward", "next_obs", "extras")}
        names = ("terminated", "truncated", "ends", "starts")
        marks = {k: np.roll(getattr(rows, k), -start) for k in names}
        trees = {
            k: map_leaves(v, lambda a: rolled(a, start, count))
            for k, v in trees.items()
            if v is not None
        }
        yield from replace(rows, **trees, **marks, starts_episode=False).blocks(job)
        return
    if is_wrapped or (len(inner) and not is_unwrapped):
        job.note(
            "The buffer may have wrapped at a row that cannot be found; rows are in slot order."
        )
    rows.starts_episode &= not is_wrapped
    rows.breaks_start_episodes &= bool(is_unwrapped)  # or else any of them may be the join
    yield from rows.blocks(job)


FORMAT = Format(
    name="cpprb",
    detect=lambda probe: {"safe", "data"} <= probe.npz_keys,
    read=read,
    free_roles=ROLES,
    takes_time_limit=True,
)
