"""The episode files of d3rlpy 2. Those of version 1 are flat, and read as such."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.datasets import flat
from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import hdf5_file, hdf5_tree
from mmreplay.datasets.episodic import EpisodeWriter, new_file
from mmreplay.datasets.source import Source
from mmreplay.datasets.table import Lazy, Table, last_only
from mmreplay.errors import ArgumentError
from mmreplay.schema import Leaf, leaves

FINAL_ROW = "last_row_is_final_observation"  # our own attribute, which d3rlpy ignores


def is_version_2(file: Any) -> bool:
    return "num_episodes" in file and ("columns" in file or "rewards_0" in file)


def read(job: Job) -> Iterator[Block]:
    with hdf5_file(job.path) as file:
        if is_version_2(file):
            if job.fields or job.max_episode_steps:
                raise ArgumentError("`fields` and `max_episode_steps` do not apply to d3rlpy 2")
            job.summary._note(
                "Truncated and unfinished episodes look alike, and both are marked truncated."
            )
            for number in range(int(hdf5_tree(file["num_episodes"])[()])):
                yield from _episode(file, number).blocks(job)
            return
    yield from flat.read(job)


def _episode(file: Any, number: int) -> Table:
    name, parts = f"observations_{number}", list[Any]()
    while f"{name}_{len(parts)}" in file:
        parts.append(hdf5_tree(file[f"{name}_{len(parts)}"]))
    action, reward, ending = (
        hdf5_tree(file[f"{k}_{number}"]) for k in ("actions", "rewards", "terminated")
    )
    count, terminated = len(reward) - bool(ending.attrs.get(FINAL_ROW)), bool(ending[()])
    if count < len(reward):
        action, reward = (
            Lazy((len(a) - 1, *a.shape[1:]), a.dtype, lambda lo, hi, a=a: a[lo:hi])
            for a in (action, reward)
        )
    ends = last_only(count, terminated), last_only(count, not terminated)
    return Table(
        tuple(parts) or hdf5_tree(file[name]), action, reward, *ends, name=f"episode {number}"
    )


def write(source: Source, path: str) -> None:
    if not isinstance(source.schema["action"], Leaf):
        raise ArgumentError("d3rlpy takes one array as an action, and this store has several")
    note, nested = source.summary._note, not isinstance(source.schema["obs"], Leaf)
    note("d3rlpy has no streams, extras, priorities, metadata or terminal observations.")
    if nested:
        note(f"Observations become tuples: {[x.name for x in leaves(source.schema['obs'])]}.")
    with new_file(path) as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"], file["version"] = len(source.runs), "2.1"
        for number, (run, has_final) in enumerate(zip(source.runs, source.has_final, strict=True)):
            terminated = bool(source.replay.column("terminated", [run.last])[0])
            # d3rlpy trains on all but the last row of an episode that does not terminate.
            padded, writer = bool(has_final and not terminated), EpisodeWriter(file)
            for batch, ends in source.batches([run]):
                rows = [(batch.obs, batch.action, batch.reward, slice(None))]
                if padded and ends[-1]:
                    rows.append(
                        (
                            batch.next_obs,
                            batch.action * False,
                            batch.reward * False,
                            slice(-1, None),
                        )
                    )
                for obs, action, reward, which in rows:
                    named = {
                        f"observations_{number}" + f"_{i}" * nested: a
                        for i, a in enumerate(leaves(obs))
                    }
                    named |= {f"actions_{number}": action, f"rewards_{number}": reward}
                    for name, values in named.items():
                        writer.put(
                            name,
                            values[which, None] if values.ndim == 1 else values[which],
                            run.length + padded,
                        )
            file[f"terminated_{number}"] = np.bool_(terminated)
            if padded:
                file[f"terminated_{number}"].attrs[FINAL_ROW] = True
