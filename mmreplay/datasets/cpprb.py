"""The transitions that cpprb saves: rows in slot order, with the ring's cursor lost."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.batch import differ
from mmreplay.datasets import flat
from mmreplay.datasets.blocks import CUT, Block, Job
from mmreplay.datasets.containers import npz_arrays
from mmreplay.datasets.lazy import rolled
from mmreplay.schema import build


def _load(job: Job) -> dict[str, Any]:
    with npz_arrays(job.path) as arrays:
        saved = {key: array.whole() for key, array in arrays.items()}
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


def read(job: Job) -> Iterator[Block]:
    table = flat.table_of(job, _load(job))
    count = job.total = len(table.terminated)
    if table.next_obs is None or not count:
        job.note("Without next observations, a wrapped buffer's oldest row cannot be found.")
        yield from table.blocks(job)
        return
    ended = table.terminated | table.truncated
    breaks = differ(table.next_obs, build(table.obs, lambda a: np.roll(a, -1, axis=0))) & ~ended
    is_unwrapped, inner = breaks[-1], np.flatnonzero(breaks[:-1])
    is_wrapped = not is_unwrapped and not ended[-1]  # the last slot runs on into the first
    # Where time limits are flagged too, a break without a flag can only be the join.
    if len(inner) == 1 and (is_wrapped or (ended[-1] and table.truncated.any())):
        job.note("The buffer had wrapped; its oldest row is found by the break after the newest.")
        start = int(inner[0]) + 1
        trees = {k: getattr(table, k) for k in ("obs", "action", "reward", "next_obs", "extras")}
        marks = {k: np.roll(getattr(table, k), -start) for k in ("terminated", "truncated", "ends")}
        trees = {
            k: build(v, lambda a: rolled(a, start, count))
            for k, v in trees.items()
            if v is not None
        }
        yield from replace(table, **trees, **marks, starts_episode=False).blocks(job)
        return
    if is_wrapped or (len(inner) and not is_unwrapped):
        job.note(
            "The buffer may have wrapped at a row that cannot be found; rows are in slot order."
        )
    at = 0
    table.starts_episode &= not is_wrapped
    for block in table.blocks(job):
        if not is_unwrapped:  # any unflagged break may be the join, and so is no episode start
            block.first = np.where(
                np.isin(np.arange(at, at + len(block)), inner + 1), CUT, block.first
            )
        at += len(block)
        yield block
