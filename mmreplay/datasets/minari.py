"""Minari datasets: reading HDF5, Arrow and Parquet ones from 0.4 on, and writing HDF5 ones."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.datasets import members, minari_arrow, minari_spaces
from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import hdf5_file, hdf5_tree, numbered, text
from mmreplay.datasets.lazy import first_rows
from mmreplay.datasets.minari_values import after_reset, common_infos, jpegs, without_text
from mmreplay.datasets.sinks import EpisodeWriter, new_hdf5_file
from mmreplay.datasets.source import Run, Source
from mmreplay.datasets.table import Table, flags, is_numeric
from mmreplay.errors import EmptyError
from mmreplay.schema import build

_MAIN = "main_data.hdf5"
_NO_FINAL = "final_observation_is_unknown"  # our own attribute, which Minari ignores
_KEPT = ("dataset_id", "algorithm_name", "author", "description", "ref_min_score", "ref_max_score")


def data_folder(path: str) -> str | None:
    if os.path.basename(path) in (_MAIN, "metadata.json"):
        return os.path.dirname(path)
    for folder in (os.path.join(path, "data"), path):
        if any(os.path.isfile(os.path.join(folder, name)) for name in (_MAIN, "metadata.json")):
            return folder
    return None


def read(job: Job) -> Iterator[Block]:
    folder = data_folder(job.path)
    if folder is None:
        raise job.fail(f"it has neither metadata.json nor {_MAIN}")
    about: dict[str, Any] = {}
    if os.path.exists(f"{folder}/metadata.json"):
        with open(f"{folder}/metadata.json", encoding="utf-8-sig") as file:
            about = json.load(file)
    if about.get("data_format", "hdf5") == "hdf5":
        episodes = _hdf5_episodes(job, folder, about)
    else:
        episodes = minari_arrow.episodes(job, folder, about["data_format"], _spaces(about))
    count = 0
    for count, table in enumerate(episodes, 1):
        if count == 1:
            job.total = int(about["total_steps"]) if "total_steps" in about else None
            job.metadata = {
                k: about[k] for k in _KEPT if isinstance(about.get(k), str | float | list)
            }
            if isinstance(about.get("env_spec"), str | bytes):
                job.metadata["env_id"] = (json.loads(about["env_spec"]) or {}).get("id")
        if (table.terminated | table.truncated)[:-1].any():
            job.note("An episode with an end flag before its last step is split there.")
        obs, action = without_text(job, table.obs), without_text(job, table.action)
        yield from replace(
            table, obs=obs, action=action, boxes_discrete=False, is_one_episode=True
        ).blocks(job)
    if count < int(about.get("total_episodes", 0)):
        raise job.fail(
            f"it is incomplete: {count} of its {about['total_episodes']} episodes are there"
        )


def _spaces(about: dict[str, Any]) -> list[Any]:
    spaces = (about.get(f"{name}_space") for name in ("observation", "action"))
    return [json.loads(text(s)) if isinstance(s, str | bytes) else s for s in spaces]


def _hdf5_episodes(job: Job, folder: str, about: dict[str, Any]) -> Iterator[Table]:
    with hdf5_file(f"{folder}/{_MAIN}") as file:
        about.update({key: value for key, value in file.attrs.items() if key not in about})
        names, spaces = numbered(file, "episode_"), _spaces(about)
        is_encoded = members.ENCODED in file.attrs
        infos = common_infos(
            job, ((_infos(file[name]), len(file[name]["rewards"])) for name in names)
        )
        for name in names:
            episode = file[name]
            trees = [hdf5_tree(episode[key]) for key in ("observations", "actions", "rewards")]
            if name == names[0]:  # whose dtypes become the store's
                trees = [build(tree, lambda array: _widened(array, names)) for tree in trees]
            obs, action = (_with_images(job, trees[i], spaces[i]) for i in (0, 1))
            if _NO_FINAL in episode.attrs:
                obs = build(obs, lambda array: first_rows(array, array.shape[0] - 1))
            terminated, truncated = (
                flags(job, hdf5_tree(episode[key]), key) for key in ("terminations", "truncations")
            )
            extras = after_reset(_infos(episode), infos) if infos else {}
            if is_encoded:
                obs, action, extras = members.decoded((obs, action, extras))
            yield Table(obs, action, trees[2], terminated, truncated, extras=extras, name=name)


def _infos(episode: Any) -> Any:
    return hdf5_tree(episode["infos"]) if "infos" in episode else {}


def _widened(array: Any, names: list[str]) -> Any:
    """Minari does not cast, so a later episode can have floats where the first has integers."""
    import h5py

    if not is_numeric(array) or not array.shape:
        return array
    file, member = array.file.id, array.name.split("/", 2)[-1]
    dtypes = {h5py.h5d.open(file, f"{name}/{member}".encode()).dtype for name in names}
    dtype = np.result_type(*(dtype for dtype in dtypes if dtype.kind != "O"))
    return array if dtype == array.dtype else first_rows(array, array.shape[0], dtype)


def _with_images(job: Job, tree: Any, space: Any) -> Any:
    """Stored shapes tell whether images are JPEG; the metadata does not always."""
    subspaces = (space or {}).get("subspaces")
    if isinstance(tree, dict):
        return {
            k: _with_images(job, part, subspaces and subspaces.get(k)) for k, part in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(
            _with_images(job, part, subspaces and subspaces[i]) for i, part in enumerate(tree)
        )
    shape = tuple((space or {}).get("shape", ()))
    is_image = len(shape) > 1 and space["dtype"] == "uint8"
    is_bytes = (tree.dtype.metadata or {}).get("vlen") == np.uint8
    is_matrix = tree.dtype == np.uint8 and len(tree.shape) == 2 and all(tree.shape)
    if is_matrix and not space:  # JPEGs of equal length, known only by their first and last bytes
        is_bytes = bytes(tree[0, :3]) + bytes(tree[0, -2:]) == b"\xff\xd8\xff\xff\xd9"
    return jpegs(job, tree, shape) if is_bytes or (is_matrix and is_image) else tree


def write(source: Source, path: str, name: str) -> None:
    os.makedirs(f"{path}/data")
    source.note("Minari has no streams, priorities or metadata; extras are its infos.")
    lengths, actions = list[int](), list[int]()
    with new_hdf5_file(f"{path}/data/{_MAIN}") as file:
        file.attrs[members.ENCODED] = True
        for run, has_final in zip(source.runs, source.has_final, strict=True):
            if length := _write_episode(source, run, has_final, file, len(lengths), actions):
                lengths.append(length)
    if not lengths:
        raise EmptyError(
            "there is nothing to export: no selected step has the successor that Minari needs"
        )
    name = re.sub(r"[^-\w]", "_", name)  # all that Minari allows in an id
    source.summary.transitions, source.summary.episodes = sum(lengths), len(lengths)
    spaces = [
        minari_spaces.of(source, field, f"{name}_space", extremes)
        for field, name, extremes in (("obs", "observation", []), ("action", "action", actions))
    ]
    about = {
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": "0.5.0",  # each release accepts only the versions that it knows
        "dataset_id": name if re.search(r"-v[0-9]+$", name) else f"{name}-v0",
        "total_episodes": len(lengths),
        "total_steps": sum(lengths),
        "observation_space": json.dumps(spaces[0]),
        "action_space": json.dumps(spaces[1]),
    }
    with open(f"{path}/data/metadata.json", "w") as about_file:
        json.dump(about, about_file)


def _write_episode(
    source: Source, run: Run, has_final: bool, file: Any, number: int, actions: list[int]
) -> int:
    """Minari needs every step's successor. Keeps the extremes of discrete actions in `actions`."""
    is_short = not has_final and not source.replay.column("terminated", [run.last])[0]
    length = run.length - is_short
    if is_short:
        source.note("A last step whose successor is unknown is dropped; the one before truncates.")
    elif not has_final:
        source.note("Where a terminal observation is unknown, zeros stand in for it.")
    if not length:
        return 0
    group = file.create_group(f"episode_{number}")
    group.attrs.update(id=number, total_steps=length)
    if not has_final and not is_short:
        group.attrs[_NO_FINAL] = True
    writer = EpisodeWriter(group)
    for batch, _ in source.batches([run]):
        later = {"observations": batch.next_obs, "infos": batch.extras}
        if batch.ids[0] == run.first:
            opening = {"observations": batch.obs, "infos": build(batch.extras, np.zeros_like)}
            for name, values in members.paths(opening):
                writer.put(name, values[:1], length + 1)
        for name, values in members.paths(later):
            writer.put(name, values, length + 1)
        steps = {"actions": batch.action, "rewards": batch.reward}
        for name, values in members.paths(
            steps | {"terminations": batch.terminated, "truncations": batch.truncated}
        ):
            writer.put(name, values, length)
        if getattr(batch.action, "ndim", 0) == 1 and batch.action.dtype.kind in "iu":
            actions[:] = (
                min(int(batch.action.min()), *actions[:1], 0),
                max(int(batch.action.max()), *actions[1:], 0),
            )
    if is_short:
        group["truncations"][length - 1] = True
    return length
