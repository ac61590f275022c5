"""A Zarr folder or zip as an import reads it. All that is in it goes to the job's inventory."""

import json
import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmreplay.datasets import placeholders
from mmreplay.datasets.blocks import Job
from mmreplay.datasets.containers import (
    Files,
    zarr_array,
    zarr_files,
    zarr_group,
    zarr_root_in,
    zip_files,
)

_METADATA = (".zarray", ".zattrs", ".zgroup", ".zmetadata", "zarr.json")


class ZarrInput:
    """Listed from the files, because zarr cannot list a group that has an unknown codec."""

    def __init__(self, job: Job, group: Any, files: Files) -> None:
        self.group = group
        self.files = files
        self.arrays: dict[str, dict[str, Any]] = {}  # the metadata of each, by its path
        self._job = job
        self._is_folder = os.path.isdir(job.path)
        for name in sorted(files):
            if posixpath.basename(name) in _METADATA:
                self._read_metadata(name)
        job.inventory.see("arrays", self.arrays)
        self._chunks: dict[str, list[str]] = {name: [] for name in self.arrays}
        strays: list[str] = []
        for name in files:
            if posixpath.basename(name) not in _METADATA and not name.endswith("/"):
                self._chunks.get(self._array_around(name), strays).append(name)
        root = ""
        if not self._is_folder:
            members = zip_files(job.path)
            job.inventory.see("files", members)
            root = zarr_root_in(members) or ""
        job.inventory.use("files", (posixpath.join(root, name) for name in files.keys() - strays))

    def _read_metadata(self, name: str) -> None:
        self._require_content(name)
        node, file = posixpath.split(name)
        if file in (".zgroup", ".zmetadata"):
            return
        about = json.loads(self.files[name]())
        if file == ".zarray" or about.get("node_type") == "array":
            self.arrays[node] = about
        attributes = about if file == ".zattrs" else about.get("attributes") or {}
        self._job.inventory.see("attributes", attributes, owner=node)

    def _array_around(self, name: str) -> str:
        while name and name not in self.arrays:
            name = posixpath.dirname(name)
        return name

    def _require_content(self, name: str) -> None:
        if self._is_folder:
            placeholders.require_content(os.path.join(self._job.path, name))

    def array(self, name: str) -> Any:
        return zarr_array(self._job, self.group, name)

    def use(self, name: str, array: Any) -> None:
        """Zarr fills in a chunk that is missing, or whose link dangles, without a word."""
        self._job.inventory.use("arrays", [name])
        for chunk in self._chunks[name]:
            self._require_content(chunk)
        lengths = getattr(array, "shards", None) or array.chunks
        expected = math.prod(
            -(-n // length) for n, length in zip(array.shape, lengths, strict=True)
        )
        if len(self._chunks[name]) < expected:
            self._job.note(
                f"{name!r} has {len(self._chunks[name]):,} of its {expected:,} chunks, and the "
                f"rest are read as {self.arrays[name].get('fill_value') or 0}. Zarr may omit a "
                "chunk that holds nothing else, but so does a copy that was cut short."
            )


@contextmanager
def zarr_input(job: Job) -> Iterator[ZarrInput]:
    with zarr_group(job.path) as group, zarr_files(job.path) as files:
        yield ZarrInput(job, group, files)
