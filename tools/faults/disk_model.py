"""A disk that promises only what POSIX does, fed with recorded file operations.

A write is durable once its file is synced, and a name once its folder is. Until then any of them
may be lost, in any combination, and a write may be torn. A rename is atomic.
"""

import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SECTOR = 512


@dataclass(frozen=True)
class Change:
    """`kind` is "write", "create", "rename", "remove" or "sync"; nodes are numbers."""

    kind: str
    node: int
    at: int = 0
    data: bytes = b""
    names: tuple[tuple[str, int | None], ...] = ()


@dataclass
class Recorder:
    """An `interposed` handler that lists the changes made under `root`, which is node 0."""

    root: Path
    changes: list[Change] = field(default_factory=list)
    folders: set[int] = field(default_factory=lambda: {0})

    def __post_init__(self) -> None:
        self._nodes = {os.stat(self.root).st_ino: 0}

    def _node(self, path: Any) -> int:
        return self._nodes[os.stat(path).st_ino]

    def __call__(self, name: str, real: Callable[..., Any], *args: Any) -> Any:
        is_new = name == "mkdir" or (name == "open" and not os.path.exists(args[0]))
        result = real(*args)
        if name == "pwrite":
            self.changes.append(
                Change("write", self._node(args[0]), args[2], bytes(args[1][:result]))
            )
        elif name == "fsync":
            self.changes.append(Change("sync", self._node(args[0])))
        elif name in ("unlink", "rmdir"):
            self._name("remove", args[0], None)
        elif name == "rename":
            self._name("rename", args[1], self._node(args[1]), (os.path.basename(args[0]), None))
        elif name == "link":
            self._name("create", args[1], self._node(args[1]))
        elif is_new:
            node = self._nodes[os.stat(args[0]).st_ino] = len(self.changes) + 1
            self.folders.update([node] if name == "mkdir" else [])
            self._name("create", args[0], node)
        return result

    def _name(self, kind: str, path: str, node: int | None, *more: tuple[str, None]) -> None:
        folder, name = os.path.split(path)
        self.changes.append(Change(kind, self._node(folder), names=((name, node), *more)))


Survives = Callable[[Change], bool]


def outcomes(rng: random.Random, random_ones: int) -> Iterator[tuple[Survives, bool]]:
    """Which unsynced changes survive, and whether writes are torn: the extremes, then at random."""
    for kinds in (
        "",
        "rename",
        "remove",
        "create rename remove",
        "write create rename remove",
    ):
        yield (lambda change, kinds=kinds: change.kind in kinds.split()), False
    for _ in range(random_ones):
        chance = rng.choice([0.5, 0.9])
        yield (lambda _, chance=chance: rng.random() < chance), True


def after_power_cut(
    changes: list[Change], folders: set[int], survives: Survives, tear: random.Random | None
) -> dict[str, Any]:
    """The tree that the disk may hold: dicts for folders, and bytes for files."""
    synced = {change.node: i for i, change in enumerate(changes) if change.kind == "sync"}
    names: dict[int, dict[str, int | None]] = {node: {} for node in folders}
    data: dict[int, bytearray] = {}
    for i, change in enumerate(changes):
        durable = i < synced.get(change.node, -1)
        if change.kind == "sync" or not (durable or survives(change)):
            continue
        if change.names:
            names[change.node].update(change.names)
            continue
        file = data.setdefault(change.node, bytearray())
        written = bytearray(change.data)
        for at in (
            range(-(change.at % SECTOR), len(written), SECTOR) if tear and not durable else ()
        ):
            if tear.random() < 0.3:
                sector = slice(max(at, 0), at + SECTOR)
                written[sector] = tear.randbytes(len(written[sector]))
        file.extend(bytes(max(0, change.at - len(file))))
        file[change.at : change.at + len(written)] = written

    def tree(node: int) -> Any:
        if node not in folders:
            return bytes(data.get(node, b""))
        return {name: tree(child) for name, child in names[node].items() if child is not None}

    return tree(0)


def write_tree(tree: dict[str, Any], folder: Path) -> None:
    folder.mkdir()
    for name, content in tree.items():
        if isinstance(content, dict):
            write_tree(content, folder / name)
        else:
            (folder / name).write_bytes(content)
