"""robomimic's demonstrations."""

import json
from collections.abc import Iterator

from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import hdf5_file, hdf5_tree, numbered, text
from mmreplay.datasets.roles import Roles
from mmreplay.datasets.table import Table, flags, last_only
from mmreplay.errors import ArgumentError
from mmreplay.schema import build


def read(job: Job) -> Iterator[Block]:
    with hdf5_file(job.path) as file:
        data = file["data"]
        job.total = int(data.attrs.get("total", 0)) or None
        if "env_args" in data.attrs:
            job.metadata = {"env_args": json.loads(text(data.attrs["env_args"]))}
        job.summary.note(
            "Each demo is one episode. It terminates if its last `dones` is set, and is truncated "
            "otherwise; the extra `dones` has the whole column."
        )
        for name in numbered(data, "demo_"):
            yield from _demo(job, name, hdf5_tree(data[name])).blocks(job)


def _demo(job: Job, name: str, demo: dict) -> Table:  # type: ignore[type-arg]
    roles = Roles(job, demo)
    if "obs" not in demo and "obs" not in job.fields:
        raise ArgumentError(
            f"{job.path} has no observations. Extract them with robomimic, or take the simulator's "
            "states as obs with `fields`."
        )
    obs, action, reward = (
        roles.take("obs"),
        roles.take("action", required=True),
        roles.take("reward"),
    )
    next_obs = roles.given("next_obs") if "obs" in job.fields else demo.get("next_obs")
    if "obs" in job.fields and "next_obs" not in job.fields:
        paths = {id(array): key for key, array in demo.get("obs", {}).items()}
        following = demo.get("next_obs", {})
        try:
            next_obs = build(obs, lambda array: following[paths[id(array)]])
        except KeyError:
            next_obs = None
    if isinstance(obs, dict) and list(obs) == ["flat"] and next_obs is not None:
        job.summary.note(
            "The last next_obs of a demo converted from D4RL is false, and is dropped."
        )
        next_obs = None
    count, extras = action.shape[0], roles.given("extras") or {}
    if "dones" in demo:
        extras["dones"] = dones = flags(job, demo["dones"], "dones")
    done = "dones" in demo and bool(dones[-1:].any())
    if reward is None:
        job.summary.note("The file has no rewards, so all are 0.")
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
