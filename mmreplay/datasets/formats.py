"""The formats that can be imported, and recognising one from its content."""

import os
import zipfile

from mmreplay.datasets import (
    cpprb,
    d3rlpy,
    diffusion_policy,
    dopamine,
    dreamer,
    flat,
    minari,
    native,
    robomimic,
    sb3,
)
from mmreplay.datasets.blocks import Reader
from mmreplay.datasets.containers import ZARR_MARKS, hdf5_file, zarr_group, zarr_root_in
from mmreplay.datasets.roles import ROLES
from mmreplay.errors import ArgumentError, FormatError
from mmreplay.storage.claim import has_store

READERS: dict[str, Reader] = {
    "hdf5": native.read_hdf5,
    "zarr": native.read_zarr,
    "minari": minari.read,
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
TAKE_TIME_LIMITS = ("d4rl", "d3rlpy", "cpprb", "arrays")
FREE_ROLES = dict.fromkeys(TAKE_TIME_LIMITS, ROLES) | {
    "robomimic": ("obs", "next_obs", "action", "reward", "extras"),
    "diffusion_policy": ("obs", "action", "reward", "terminated", "truncated", "extras"),
    "dreamer": ("obs", "action", "extras"),
}


def recognise(path: str) -> str:
    if dopamine.folder_of(path):
        return "dopamine"
    if os.path.isdir(path):
        if any(os.path.exists(os.path.join(path, mark)) for mark in ZARR_MARKS):
            return _zarr_kind(path)
        if dreamer.chunks_in(path):
            return "dreamer"
        if minari.data_folder(path):  # last, since any folder may have a metadata.json
            return "minari"
        if has_store(path):
            raise FormatError(f"{path} is a store already; `mmreplay snapshot` copies one")
    elif minari.data_folder(path):
        return "minari"
    else:
        import h5py

        with open(path, "rb") as file:
            start = file.read(2)
        if h5py.is_hdf5(path):
            return _hdf5_kind(path)
        if start == b"PK":
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            if zarr_root_in(names) is not None:
                return _zarr_kind(path)
            return _npz_kind(path, {name.removesuffix(".npy") for name in names})
        if start[:1] == b"\x80":
            return "sb3"
    raise FormatError(
        f"{path} is in none of the formats that can be imported: {', '.join(READERS)}"
    )


def _npz_kind(path: str, keys: set[str]) -> str:
    if {"safe", "data"} <= keys:
        return "cpprb"
    if dreamer.is_chunk(path, keys):
        return "dreamer"
    if {"is_first", "is_last", "is_terminal"} <= keys and not any("next" in key for key in keys):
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
        if hasattr(file.get("data"), "keys") and any(k.startswith("demo_") for k in file["data"]):
            return "robomimic"
        is_d4rl = {"observations", "actions", "rewards", "terminals"} <= keys
        is_images = is_d4rl and getattr(file["observations"], "dtype", None) == "u1"
        return "d4rl" if is_d4rl and ("timeouts" in keys or not is_images) else "arrays"
