"""robomimic's demonstrations."""

import json
from collections.abc import Iterator
from typing import Any

from mmreplay.batch import differ
from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import hdf5_file, hdf5_tree, numbered, text
from mmreplay.datasets.roles import Roles
from mmreplay.datasets.table import Table, flags, last_only
from mmreplay.errors import ArgumentError


def read(job: Job) -> Iterator[Block]:
    with hdf5_file(job.path) as file:
        data = file["data"]
        job.total = int(data.attrs.get("total", 0)) or None
        if "env_args" in data.attrs:
            job.metadata = {"env_args": json.loads(text(data.attrs["env_args"]))}
        job.note(
            "Each demo is one episode. It terminates if its last `dones` is set, and is truncated "
            "otherwise; the extra `dones` has the whole column. Some conversions set that last "
            "flag at time limits too."
        )
        if "mask" in file:
            job.note("All demos are read, whatever splits `mask` puts them in.")
        for name in numbered(data, "demo_"):
            yield from _demo(job, name, hdf5_tree(data[name])).blocks(job)


def _has_false_final(demo: dict[str, Any]) -> bool:
    """The converter from D4RL writes the one key `flat`, and repeats the last obs."""
    groups = [demo.get(name) for name in ("obs", "next_obs")]
    lasts = [g["flat"][-1:] for g in groups if isinstance(g, dict) and list(g) == ["flat"]]
    return len(lasts) == 2 and lasts[0].shape == lasts[1].shape and not differ(*lasts).any()


def _demo(job: Job, name: str, demo: dict[str, Any]) -> Table:
    roles = Roles(job, demo)
    if "obs" not in demo and "obs" not in job.fields:
        raise ArgumentError(
            f"{job.path} has no observations. Extract them with robomimic, or take the simulator's "
            "states as obs with `fields`."
        )
    obs, action, reward = (
        roles.take("obs", required=True),
        roles.take("action", required=True),
        roles.take("reward"),
    )
    next_obs = roles.take_next_obs()
    if isinstance(next_obs, dict) and not next_obs:
        next_obs = None
    if next_obs is not None and _has_false_final(demo):
        job.note("The last next_obs of a demo converted from D4RL is false, and is dropped.")
        next_obs = None
    count, extras = action.shape[0], roles.given("extras") or {}
    if "dones" in demo:
        extras["dones"] = dones = flags(job, demo["dones"], "dones")
    done = "dones" in demo and bool(dones[-1:].any())
    if reward is None:
        job.note("The file has no rewards, so all are 0.")
    return Table(
        obs,
        action,
        reward,
        last_only(count, done),
        last_only(count, not done),
        next_obs,
        None,
        extras,
        name=name,
    )
