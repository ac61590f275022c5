"""Where an export may go under the folder in which Minari keeps its datasets.

Minari takes each folder there that has an entry "data" for a dataset, and its path for the id.
One that is no valid id makes the listing of all datasets fail. Hidden folders are passed over.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmreplay._util.values import PathLike
from mmreplay.errors import ArgumentError

_NAME = re.compile(r"[-\w]+-v[0-9]+")
_NAMESPACE = re.compile(r"[-\w][-\w/]*[-\w]")
_NAMESPACE_FILE = "namespace_metadata.json"


class Place(NamedTuple):
    """The id of a dataset that is written to some path."""

    dataset_id: str
    namespaces: tuple[Path, ...] = ()  # These folders lie between the root and the dataset.
    note: str | None = None

    def mark_namespaces(self) -> None:
        for folder in self.namespaces:
            with suppress(FileExistsError), open(folder / _NAMESPACE_FILE, "x") as file:
                file.write("{}")


def place_of(dest: PathLike, format: str) -> Place:
    """Refuses a destination, of any format, that would break Minari's listing."""
    # Minari follows links, so a path can lie under the root as it is given, or as it resolves.
    given = Path(os.path.abspath(os.path.expanduser(os.fsdecode(dest))))
    real = Path(os.path.realpath(given))
    for find_root in (_configured_root, _root_above_namespaces):
        under = [(root, path) for path in (real, given) if (root := find_root(path))]
        if places := [_place_under(root, path, format) for root, path in under]:
            return places[-1]
    name = _valid_name(real.name)
    note = f"Minari lists a dataset only under its id, so name the folder {name!r} to install it."
    return Place(name, note=None if name == real.name else note)


def _configured_root(path: Path) -> Path | None:
    """The folder along `path` that Minari uses now, or by default."""
    roots = [os.environ.get("MINARI_DATASETS_PATH"), os.path.expanduser("~/.minari/datasets")]
    for root in filter(None, roots):
        for folder in (path, *path.parents):
            if os.path.realpath(folder) == os.path.realpath(root):
                return folder
    return None


def _root_above_namespaces(path: Path) -> Path | None:
    namespaces = [folder for folder in path.parents if os.path.exists(folder / _NAMESPACE_FILE)]
    return namespaces[-1].parent if namespaces else None


def _valid_name(name: str) -> str:
    name = re.sub(r"[^-\w]", "_", name)
    return name if _NAME.fullmatch(name) else f"{name or 'dataset'}-v0"


def _place_under(root: Path, path: Path, format: str) -> Place:
    names = path.relative_to(root).parts
    folders = [root.joinpath(*names[:level]) for level in range(len(names))]
    for folder, name in zip(folders, names, strict=True):
        if name.startswith(".") or os.path.exists(folder / "data"):
            why = f"{name!r} is hidden" if name.startswith(".") else f"{folder} is a dataset"
            return Place(_valid_name(path.name), note=f"Minari will not list it, since {why}.")
        if name == "data":
            raise ArgumentError(
                f"dest: Minari would take {folder} for a dataset once it has an entry named "
                f"'data', and fail to list those in {root}; choose another name"
            )
    namespace = "/".join(names[:-1])
    if format == "minari" and not (names and _NAME.fullmatch(names[-1])):
        better = path.with_name(_valid_name(path.name)) if names else root / "name-v0"
        raise ArgumentError(
            f"dest: {path} is not a dataset's id under {root}, and Minari would fail to list any "
            f"dataset there. An id ends in a version, as in {better}"
        )
    if format == "minari" and namespace and not _NAMESPACE.fullmatch(namespace):
        raise ArgumentError(
            f"dest: {namespace!r} is not a namespace, and Minari would fail to list any dataset in "
            f"{root}. A namespace has two or more letters, digits, '-' or '_'"
        )
    return Place("/".join(names), tuple(folders[1:]))
