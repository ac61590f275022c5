"""The Zarr replay buffers of diffusion-policy."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.datasets import jpeg2000
from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import zarr_array, zarr_files, zarr_group
from mmreplay.datasets.lazy import ChunkedRows, Lazy
from mmreplay.datasets.roles import Roles, nested
from mmreplay.datasets.table import Table, ends_at, flags, is_numeric


def read(job: Job) -> Iterator[Block]:
    with zarr_group(job.path) as group, zarr_files(job.path) as files:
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
        arrays = dict(_arrays(job, group, files))
        job.require_plausible(arrays)
        for key, array in arrays.items():
            if array.shape[0] < count:
                raise job.fail(
                    f"columns of unequal length: {key!r} has {array.shape[0]} rows, not {count}"
                )
            if array.shape[0] > count:
                job.note("Rows after the last episode's end are left out.")
        roles = Roles(job, nested({k: _in_chunks(a, count) for k, a in arrays.items()}))
        action, reward = roles.take("action", required=True), roles.take("reward")
        found = [roles.take(role) for role in ("terminated", "truncated")]
        ends = [np.zeros(count, bool) if a is None else flags(job, a, "flags") for a in found]
        obs = roles.given("obs") or roles.left
        if not obs:
            raise job.fail("it has no array beside the action")
        if "obs" not in job.fields:
            job.note(f"All of {list(obs)} are taken as observations; `fields` can choose.")
        if reward is None:
            job.note("The file has no rewards, so all are 0.")
        last = ends_at(offsets, count)
        if found[0] is None and found[1] is None:
            job.note("The file does not say how episodes end, so all are marked truncated.")
        extras = roles.given("extras") or {}
        yield from Table(
            obs, action, reward, ends[0], ends[1] | last & ~ends[0], extras=extras
        ).blocks(job)


def _arrays(job: Job, group: Any, files: jpeg2000.Files) -> Iterator[tuple[str, Any]]:
    """Listed from the files, because zarr cannot list a group that has an unknown codec."""
    for name in sorted(files):
        if not (match := re.fullmatch(r"data/(.+)/(\.zarray|zarr\.json)", name)):
            continue
        key, about = match[1], json.loads(files[name]())
        if about.get("node_type") == "group":
            continue
        if jpeg2000.is_used_by(about):
            yield key, jpeg2000.Frames(job, files, f"data/{key}", about)
        elif about.get("dtype") != "|O" and is_numeric(
            array := zarr_array(job, group, f"data/{key}")
        ):
            yield key, array
        else:
            job.note(f"{key!r} is left out: it does not hold numbers.")


def _in_chunks(array: Any, count: int) -> Lazy:
    return Lazy((count, *array.shape[1:]), array.dtype, ChunkedRows(array).rows)
