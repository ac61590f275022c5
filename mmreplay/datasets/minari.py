"""Minari datasets: reading HDF5, Arrow and Parquet ones from 0.4 on, and writing HDF5 ones."""

import importlib
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.containers import hdf5_file, hdf5_tree, numbered, text
from mmreplay.datasets.episodic import EpisodeWriter, new_file
from mmreplay.datasets.sinks import leaf_path, safe_name
from mmreplay.datasets.source import Run, Source
from mmreplay.datasets.table import Lazy, Table, flags, is_numeric
from mmreplay.errors import MissingExtraError
from mmreplay.schema import Leaf, build, leaves
from mmreplay.values import Array

MAIN = "main_data.hdf5"
_KEPT = ("dataset_id", "algorithm_name", "author", "description", "ref_min_score", "ref_max_score")


def data_folder(path: str) -> str | None:
    if os.path.basename(path) == MAIN:
        return os.path.dirname(path)
    for folder in (os.path.join(path, "data"), path):
        if any(os.path.isfile(os.path.join(folder, name)) for name in (MAIN, "metadata.json")):
            return folder
    return None


def _need(module: str, why: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(f'{why} needs {module}: pip install "mmreplay[datasets]"') from None


def read(job: Job) -> Iterator[Block]:
    folder = data_folder(job.path)
    if folder is None:
        raise job.fail(f"it has neither metadata.json nor {MAIN}")
    about: dict[str, Any] = {}
    if os.path.exists(f"{folder}/metadata.json"):
        with open(f"{folder}/metadata.json", encoding="utf-8-sig") as file:
            about = json.load(file)
    episodes = _hdf5_episodes if about.get("data_format", "hdf5") == "hdf5" else _arrow_episodes
    count = 0
    for count, table in enumerate(episodes(job, folder, about), 1):
        if count == 1:
            job.total = int(about["total_steps"]) if "total_steps" in about else None
            job.metadata = {
                k: about[k] for k in _KEPT if isinstance(about.get(k), str | float | list)
            }
            if isinstance(about.get("env_spec"), str | bytes):
                job.metadata["env_id"] = (json.loads(about["env_spec"]) or {}).get("id")
        yield from replace(table, boxes_discrete=False).blocks(job)
    if count < int(about.get("total_episodes", 0)):
        raise job.fail(
            f"it is incomplete: {count} of its {about['total_episodes']} episodes are there"
        )


def _spaces(about: dict[str, Any]) -> list[Any]:
    return [
        json.loads(text(about.get(f"{name}_space", "null"))) for name in ("observation", "action")
    ]


def _hdf5_episodes(job: Job, folder: str, about: dict[str, Any]) -> Iterator[Table]:
    with hdf5_file(f"{folder}/{MAIN}") as file:
        about.update({key: value for key, value in file.attrs.items() if key not in about})
        names, spaces = numbered(file, "episode_"), _spaces(about)
        infos = _common_infos(job, file, names)
        for name in names:
            episode = file[name]
            obs, action = (
                _with_images(job, hdf5_tree(episode[key]), space)
                for key, space in zip(("observations", "actions"), spaces, strict=True)
            )
            terminated, truncated = (
                flags(job, hdf5_tree(episode[key]), key) for key in ("terminations", "truncations")
            )
            extras = {key: build(hdf5_tree(episode["infos"][key]), _after_reset) for key in infos}
            yield Table(
                obs,
                action,
                hdf5_tree(episode["rewards"]),
                terminated,
                truncated,
                extras=extras,
                name=name,
            )


def _after_reset(array: Any) -> Lazy:
    shape = (array.shape[0] - 1, *array.shape[1:])
    return Lazy(shape, array.dtype, lambda low, high: array[low + 1 : high + 1])


def _common_infos(job: Job, file: Any, names: list[str]) -> list[str]:
    """The infos that are numbers of one shape and dtype, after every step of every episode."""
    common: dict[str, Any] | None = None
    for name in names:
        infos, rows = file[name].get("infos", {}), (len(file[name]["rewards"]) + 1,)
        trees = {
            key: hdf5_tree(infos[key])
            for key in (infos if common is None else common)
            if key in infos
        }
        kinds = {
            key: build(tree, lambda a: (a.shape[1:], a.dtype))
            for key, tree in trees.items()
            if all(is_numeric(a) and a.shape[:1] == rows for a in leaves(tree))
        }
        common = {key: kind for key, kind in kinds.items() if common is None or common[key] == kind}
        if len(common) < len(infos):
            job.summary.note("Infos that are not numbers at every step are left out.")
        if not common:
            break
    return list(common or ())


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
    return _jpegs(job, tree, shape) if is_bytes or (is_image and tree.shape[1:] != shape) else tree


def _jpegs(job: Job, rows: Any, shape: tuple[int, ...]) -> Lazy:
    image = _need("PIL.Image", "reading JPEG frames")
    job.summary.note("Frames are stored as JPEG, so they differ a little from what was observed.")

    def decode(data: Any) -> Array:
        opened = image.open(io.BytesIO(bytes(data)), formats=["JPEG"])
        if shape and opened.size != (shape[1], shape[0]):
            raise job.fail(
                f"a JPEG frame has the size {opened.size}, and its space the shape {shape}"
            )
        return np.asarray(opened).reshape(shape) if shape else np.asarray(opened)

    frame = shape or decode(rows[0]).shape
    return Lazy(
        (len(rows), *frame),
        np.uint8,
        lambda low, high: np.stack([decode(r) for r in rows[low:high]]),
    )


def _arrow_episodes(job: Job, folder: str, about: dict[str, Any]) -> Iterator[Table]:
    kind = about["data_format"]
    if kind not in ("arrow", "parquet"):
        raise job.fail(f"it has the unknown data_format {kind!r}")
    library = _need("pyarrow.feather" if kind == "arrow" else "pyarrow.parquet", f"reading {kind}")
    obs_space, action_space = _spaces(about)
    if obs_space is None or action_space is None:
        raise job.fail("its metadata.json lacks the spaces, which alone have the shapes")
    for name in numbered(os.listdir(folder), ""):
        with open(f"{folder}/{name}/part-0.{kind}", "rb") as file:
            table = library.read_table(file)
        if "infos" in table.column_names:
            job.summary.note("The infos of Arrow and Parquet datasets are left out.")
        obs = _from_arrow(job, table["observations"].combine_chunks(), obs_space)
        steps = table.slice(0, max(0, len(table) - 1))  # the last row of the rest is padding
        action = _from_arrow(job, steps["actions"].combine_chunks(), action_space)
        reward, *ends = (
            steps[key].to_numpy() for key in ("rewards", "terminations", "truncations")
        )
        yield Table(obs, action, reward, ends[0] != 0, ends[1] != 0, name=f"episode {name}")


def _from_arrow(job: Job, column: Any, space: dict[str, Any]) -> Any:
    kind, parts = space["type"], space.get("subspaces", ())
    if kind == "Dict":
        return {key: _from_arrow(job, column.field(key), part) for key, part in parts.items()}
    if kind == "Tuple":
        return tuple(_from_arrow(job, column.field(str(i)), part) for i, part in enumerate(parts))
    if kind == "Text":
        raise job.fail("it has a Text space, and a store holds only numbers")
    shape = {"Discrete": (), "MultiDiscrete": np.shape(space.get("nvec", ()))}.get(kind)
    if shape is None:
        shape = tuple(
            np.atleast_1d(space["n"]).tolist() if kind == "MultiBinary" else space["shape"]
        )
    if "binary" in str(column.type):
        return _jpegs(job, column.to_pylist(), shape)
    values = column.flatten() if "list" in str(column.type) else column
    return values.to_numpy(zero_copy_only=False).reshape(len(column), *shape)


def write(source: Source, path: str, name: str) -> None:
    os.makedirs(f"{path}/data")
    source.summary.note("Minari has no streams, priorities or metadata; extras are its infos.")
    lengths, actions = list[int](), list[int]()
    with new_file(f"{path}/data/{MAIN}") as file:
        for run, has_final in zip(source.runs, source.has_final, strict=True):
            if length := _write_episode(source, run, has_final, file, len(lengths), actions):
                lengths.append(length)
    source.summary.transitions, source.summary.episodes = sum(lengths), len(lengths)
    action = source.schema["action"]
    action_space = _space(action)
    if isinstance(action, Leaf) and actions:
        start = min(0, *actions)
        action_space = {
            "type": "Discrete",
            "dtype": "int64",
            "start": start,
            "n": max(actions) + 1 - start,
        }
    source.summary.note(
        "The spaces are inferred from the data, and may be unlike the environment's."
    )
    about = {
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": "0.5.0",  # each release accepts only the versions that it knows
        "dataset_id": name if re.search(r"-v[0-9]+$", name) else f"{name}-v0",
        "total_episodes": len(lengths),
        "total_steps": sum(lengths),
        "observation_space": json.dumps(_space(source.schema["obs"])),
        "action_space": json.dumps(action_space),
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
        source.summary.note(
            "A last step whose successor is unknown is dropped; the one before truncates."
        )
    elif not has_final:
        source.summary.note("Where a terminal observation is unknown, zeros stand in for it.")
    if not length:
        return 0
    group = file.create_group(f"episode_{number}")
    group.attrs.update(id=number, total_steps=length)
    writer = EpisodeWriter(group)
    for batch, _ in source.batches([run]):
        later = {"observations": batch.next_obs, "infos": batch.extras}
        if batch.ids[0] == run.first:
            opening = {"observations": batch.obs, "infos": build(batch.extras, np.zeros_like)}
            for name, values in leaf_path(opening):
                writer.put(name, values[:1], length + 1)
        for name, values in leaf_path(later):
            writer.put(name, values, length + 1)
        steps = {"actions": batch.action, "rewards": batch.reward}
        for name, values in leaf_path(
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


def _space(tree: Any) -> dict[str, Any]:
    if isinstance(tree, dict):
        return {
            "type": "Dict",
            "subspaces": {safe_name(k): _space(part) for k, part in tree.items()},
        }
    if isinstance(tree, tuple):
        return {"type": "Tuple", "subspaces": [_space(part) for part in tree]}
    kind, bounds = tree.dtype.kind, (-np.inf, np.inf)
    if kind in "iub":
        bounds = (0, 1) if kind == "b" else (np.iinfo(tree.dtype).min, np.iinfo(tree.dtype).max)
    low, high = (np.full(tree.shape, bound, object).tolist() for bound in bounds)
    return {
        "type": "Box",
        "dtype": tree.dtype.name,
        "shape": list(tree.shape),
        "low": low,
        "high": high,
    }
