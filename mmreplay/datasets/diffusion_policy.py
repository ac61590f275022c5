"""The Zarr replay buffers of diffusion-policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import ChunkedRows, zarr_array, zarr_group
from mmreplay.datasets.roles import Roles
from mmreplay.datasets.table import Lazy, Table, flags, is_numeric


def read(job: Job) -> Iterator[Block]:
    with zarr_group(job.path) as group:
        offsets = zarr_array(job, group, "meta/episode_ends")
        job.require_plausible(offsets)
        offsets = offsets[:]
        if (
            offsets.ndim != 1
            or offsets.dtype.kind not in "iu"
            or (np.diff(offsets.astype(int), prepend=0) < 0).any()
        ):
            raise job.fail("meta/episode_ends is not a list of increasing row numbers")
        count = job.total = int(offsets.max(initial=0))
        arrays = {
            key: zarr_array(job, group, f"data/{key}") for key in sorted(group["data"].array_keys())
        }
        job.require_plausible(arrays)
        for key, array in arrays.items():
            if array.shape[0] < count:
                raise job.fail(
                    f"columns of unequal length: {key!r} has {array.shape[0]} rows, not {count}"
                )
            if array.shape[0] > count:
                job.summary.note("Rows after the last episode's end are left out.")
        roles = Roles(job, {k: _first_rows(a, count) for k, a in arrays.items() if is_numeric(a)})
        action, reward = roles.take("action", required=True), roles.take("reward")
        found = [roles.take(role) for role in ("terminated", "truncated")]
        ends = [np.zeros(count, bool) if a is None else flags(job, a, "flags") for a in found]
        obs = roles.given("obs") or roles.left
        if not obs:
            raise job.fail("it has no array beside the action")
        if "obs" not in job.fields:
            job.summary.note(f"All of {list(obs)} are taken as observations; `fields` can choose.")
        if reward is None:
            job.summary.note("The file has no rewards, so all are 0.")
        last = np.isin(np.arange(1, count + 1), offsets)
        if found[0] is None and found[1] is None:
            job.summary.note("The file does not say how episodes end, so all are marked truncated.")
        extras = roles.given("extras") or {}
        yield from Table(
            obs, action, reward, ends[0], ends[1] | last & ~ends[0], extras=extras
        ).blocks(job)


def _first_rows(array: Any, count: int) -> Lazy:
    return Lazy((count, *array.shape[1:]), array.dtype, ChunkedRows(array).rows)
