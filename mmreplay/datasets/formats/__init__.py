"""The formats that can be imported, and recognising one from its content."""

import os
import pickle
from collections.abc import Callable, Iterator

from mmreplay.datasets.containers.files import is_zip, numbered, visible_files, zip_files
from mmreplay.datasets.containers.hdf5 import hdf5_file, hdf5_member
from mmreplay.datasets.containers.zarr import ZARR_MARKS, zarr_group, zarr_root_in
from mmreplay.datasets.core import placeholders, unsupported
from mmreplay.datasets.core.job import Job
from mmreplay.datasets.core.roles import ROLES
from mmreplay.datasets.formats import (
    cpprb,
    d3rlpy,
    diffusion_policy,
    dopamine,
    dopamine_checkpoints,
    dreamer,
    flat,
    native,
    robomimic,
    sb3,
)
from mmreplay.datasets.formats.minari import reading
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.storage.claim import has_store
from mmreplay.transitions import Transitions

READERS: dict[str, Callable[[Job], Iterator[Transitions]]] = {
    "hdf5": native.read_hdf5,
    "zarr": native.read_zarr,
    "minari": reading.read,
    "d4rl": flat.read,
    "d3rlpy": d3rlpy.read,
    "dopamine": dopamine.read,
    "sb3": sb3.read,
    "robomimic": robomimic.read,
    "diffusion_policy": diffusion_policy.read,
    "dreamer": dreamer.read,
    "cpprb": cpprb.read,
    "arrays": flat.read,
}
_NAMES = ", ".join(READERS)
TAKE_TIME_LIMITS = ("d4rl", "d3rlpy", "cpprb", "arrays")
FREE_ROLES = dict.fromkeys(TAKE_TIME_LIMITS, ROLES) | {
    "robomimic": ("obs", "next_obs", "action", "reward", "extras"),
    "diffusion_policy": ("obs", "action", "reward", "terminated", "truncated", "extras"),
    "dreamer": ("obs", "action", "extras"),
}


def recognise(path: str) -> str:
    container = _container(path)
    if container is None:
        require_supported(path)
        hint = ". If it holds datasets, import each by itself" if os.path.isdir(path) else ""
        raise FormatError(f"{path} is in none of the formats that can be imported: {_NAMES}{hint}")
    if container == "zarr":
        return _zarr_kind(path)
    if container == "hdf5":
        return _hdf5_kind(path)
    if container == "npz":
        return _npz_kind(path, {name.removesuffix(".npy") for name in zip_files(path)})
    return container


def require_supported(path: str) -> None:
    """Refuses, by name, what is known to be something that cannot be imported."""
    if _container(path) is not None:
        return
    if has_store(path):
        raise FormatError(f"{path} is a store already; `mmreplay snapshot` copies one")
    if os.path.isdir(path):
        what = unsupported.by_marks(path)
        if what is None:
            files = [os.path.join(path, name) for name in visible_files(path)]
            for file in files:
                placeholders.require_content(file)
            what = unsupported.by_contents(path, files)
    elif is_zip(path):
        what = unsupported.by_members(zip_files(path))
    else:
        what = unsupported.by_signature(path) or unsupported.by_appearance(path)
    if what:
        raise FormatError(
            f"{path} is {what}. That is not supported, and is in none of the formats that can be "
            f"imported: {_NAMES}"
        )


def _container(path: str) -> str | None:
    """The format, or the kind of file that holds it, as far as names and first bytes tell."""
    placeholders.require_content(path)
    if dopamine_checkpoints.folder_of(path):
        return "dopamine"
    if os.path.isdir(path):
        if any(os.path.lexists(os.path.join(path, mark)) for mark in ZARR_MARKS):
            return "zarr"
        if dreamer.chunks_in(path):
            return "dreamer"
        # Last, since any folder may have a metadata.json.
        return "minari" if reading.data_folder(path) and not unsupported.by_marks(path) else None
    if reading.data_folder(path):
        return "minari"
    if is_zip(path):
        names = zip_files(path)
        if zarr_root_in(names) is not None:
            return "zarr"
        return "npz" if any(name.endswith(".npy") for name in names) else None
    if unsupported.by_signature(path):  # HDF5 would find a file inside a tar, and miss the others
        return None
    import h5py

    if h5py.is_hdf5(path):
        return "hdf5"
    with open(path, "rb") as file:
        return "sb3" if file.read(1) == pickle.PROTO else None


def _npz_kind(path: str, keys: set[str]) -> str:
    if {"safe", "data"} <= keys:
        return "cpprb"
    if dreamer.is_chunk(path, keys):
        return "dreamer"
    if {"is_first", "is_last", "is_terminal"} <= keys and not any("next" in key for key in keys):
        if unsupported.episode_file(path):
            return "dreamer"  # which says why it cannot read one of DreamerV2
        raise ArgumentError(
            f"{path} does not show how its rows line up. Pass `format`: dreamer if a row has the "
            "reward and flags that came with its observation, or arrays if it is one transition."
        )
    return "arrays"


def _zarr_kind(path: str) -> str:
    with zarr_group(path) as group:
        return "zarr" if native.ATTRIBUTE in group.attrs else "diffusion_policy"


def _hdf5_kind(path: str) -> str:
    with hdf5_file(path) as file:
        keys = set(file)
        if native.ATTRIBUTE in file.attrs:
            return "hdf5"
        if d3rlpy.is_version_2(file) or "episode_terminals" in keys:
            return "d3rlpy"
        if hasattr(data := hdf5_member(file, "data"), "keys") and numbered(data, "demo_"):
            return "robomimic"
        is_d4rl = {"observations", "actions", "rewards", "terminals"} <= keys
        is_images = is_d4rl and getattr(hdf5_member(file, "observations"), "dtype", None) == "u1"
        return "d4rl" if is_d4rl and ("timeouts" in keys or not is_images) else "arrays"
