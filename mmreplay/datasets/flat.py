"""Episodes laid end to end in named arrays: D4RL, d3rlpy 1, and plain .npz or HDF5 files."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmreplay.batch import differ
from mmreplay.datasets import members
from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import hdf5_file, hdf5_tree, npz_arrays
from mmreplay.datasets.roles import Roles, nested
from mmreplay.datasets.sinks import Sink
from mmreplay.datasets.source import Source
from mmreplay.datasets.table import Table, ends_at, flags, is_numeric
from mmreplay.errors import ArgumentError
from mmreplay.schema import leaves
from mmreplay.values import Array


@contextmanager
def _arrays(path: str) -> Iterator[dict[str, Any]]:
    if zipfile.is_zipfile(path):
        with npz_arrays(path) as arrays:
            yield nested(arrays)
    else:
        with hdf5_file(path) as file:
            tree = {key: hdf5_tree(file[key]) for key in file if key not in ("virtual", "metadata")}
            yield members.decoded(tree) if members.ENCODED in file.attrs else tree


def read(job: Job) -> Iterator[Block]:
    with _arrays(job.path) as arrays:
        table = table_of(job, arrays)
        job.total = len(table.terminated)
        for block in table.blocks(job):
            if table.next_obs is not None and _runs_on_after_an_end(block):
                job.note(
                    "Some episodes end with the next one's first obs as their next_obs. That is "
                    "true in a maze, and false in a file saved from D4RL's qlearning_dataset."
                )
            yield block


def _runs_on_after_an_end(block: Block) -> bool:
    ends = np.flatnonzero((block.terminated | block.truncated)[:-1])
    return bool(len(ends)) and not differ(block.rows(ends + 1).obs, block.rows(ends).next_obs).all()


def table_of(job: Job, arrays: dict[str, Any]) -> Table:
    roles = Roles(job, arrays)
    obs, action = roles.take("obs", required=True), roles.take("action", required=True)
    reward = roles.take("reward", required="reward" not in job.fields)
    if reward is None:
        job.note("No key is the reward, so all are 0.")
    next_obs = roles.take_next_obs()
    found = {role: roles.take(role) for role in ("terminated", "truncated", "ends", "starts")}
    job.require_plausible(action)
    count = next((a.shape[0] for a in leaves(action) if a.shape), 0)
    found["ends"] = _ends_as_flags(job, found["ends"], count)
    marks = {k: np.zeros(count, bool) if v is None else flags(job, v, k) for k, v in found.items()}
    for role, values in marks.items():
        if len(values) != count:
            raise job.fail(
                f"columns of unequal length: {role} has {len(values)} rows, and action {count}"
            )

    terminated = marks["terminated"]
    if roles.terminated_is_done and terminated[marks["truncated"]].all():
        terminated = terminated & ~marks["truncated"]
    truncated = marks["truncated"] | marks["ends"] & ~terminated
    ends = np.append(marks["starts"][1:], False)[:count]
    tells_timeouts = any(found[role] is not None for role in ("truncated", "ends", "starts"))
    extras = _extras(job, roles, count, next_obs)
    table = Table(obs, action, reward, terminated, truncated, next_obs, ends, extras)
    table.starts_episode = found["starts"] is None or bool(marks["starts"][:1].all())
    if job.max_episode_steps:
        ended = terminated | truncated | ends | (next_obs is not None and table.breaks(job))
        table.truncated |= _time_limits(ended, job.max_episode_steps) & ~terminated
    elif not tells_timeouts:
        if next_obs is None and (job.summary.format == "d4rl" or not terminated.any()):
            raise ArgumentError(
                f"{job.path} has neither timeouts nor next observations, so nothing shows where "
                "its episodes end. Pass the environment's time limit as `max_episode_steps`."
            )
        note = "The file does not mark time limits; `max_episode_steps` can."
        if next_obs is not None:
            note += " An episode starts wherever obs is not the last next_obs."
        job.note(note)
    return table


def _ends_as_flags(job: Job, ends: Any, count: int) -> Any:
    """Ends are a flag for each row, or for each episode the number of rows up to its end."""
    if not is_numeric(ends) or ends.dtype.kind not in "iu" or ends.shape[:1] in ((), (count,)):
        return ends
    job.require_plausible(ends)
    offsets = np.asarray(ends[0 : ends.shape[0]]).reshape(-1).astype(np.int64)
    if (np.diff(offsets, prepend=0, append=count) < 0).any():
        raise job.fail(
            f"its {len(offsets)} episode ends are neither a flag for each of the {count} rows, "
            "nor increasing row numbers"
        )
    if count - 1 in offsets[-1:]:
        job.note(
            "Each episode end is taken to be the row after the last, which leaves one row over."
        )
    return ends_at(offsets, count)


def _time_limits(ends: Array, limit: int) -> Array:
    rows = np.arange(len(ends))
    starts = np.maximum.accumulate(np.where(np.append(True, ends[:-1])[: len(ends)], rows, 0))
    return (rows - starts + 1) % limit == 0  # type: ignore[no-any-return]


def _extras(job: Job, roles: Roles, count: int, next_obs: Any) -> dict[str, Any]:
    if "extras" in job.fields:
        return roles.given("extras") or {}
    infos = roles.left.get("infos")
    is_apart = isinstance(infos, dict) and not infos.keys() & roles.left.keys()
    infos = roles.left.pop("infos") if is_apart else {}
    used = {id(array) for role in job.fields for array in leaves(roles.given(role))}
    used |= {id(array) for array in leaves(next_obs)}
    extras = {}
    for key, tree in (roles.left | infos).items():
        if any(id(array) in used for array in leaves(tree)) or not list(leaves(tree)):
            continue
        if all(is_numeric(array) and array.shape[:1] == (count,) for array in leaves(tree)):
            extras[key] = tree
        else:
            job.note(f"{key!r} is left out: it is not a number or array for each row.")
    return extras


def write_d4rl(source: Source, path: str) -> None:
    count, has_next_obs = source.summary.transitions, source.has_final.all()
    source.note("D4RL has no streams, priorities or metadata.")
    if not has_next_obs:
        source.note(
            "Some successors are unknown, so there are no next_observations: final ones are lost."
        )
    with Sink.hdf5(path) as sink:
        sink.attrs[members.ENCODED] = True
        for batch, ends in source.batches():
            unflagged = ends & ~(batch.terminated | batch.truncated)
            if unflagged.any():
                source.note(
                    "The last row of an episode that has no end flag is marked as a timeout."
                )
            columns = {"observations": batch.obs, "actions": batch.action, "rewards": batch.reward}
            columns |= {"terminals": batch.terminated, "timeouts": batch.truncated | unflagged}
            if has_next_obs:
                columns["next_observations"] = batch.next_obs
            for name, array in members.paths(columns | {"infos": batch.extras}):
                sink.append(name, array, count)
