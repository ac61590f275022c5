"""Reading the leaves that `fields` names, and nesting them as they were added."""

from collections.abc import Iterable
from typing import Any

from mmreplay.errors import ArgumentError, NotHeldError
from mmreplay.schema import Leaf, build, leaves
from mmreplay.storage.columns import Columns
from mmreplay.storage.store import Store
from mmreplay.values import Array, Ids

GROUPS = ("obs", "action", "reward", "next_obs", "extras")
ALWAYS_READ = ("terminated", "truncated", "has_next_obs", "discount", "steps", "ids", "streams")


def field_names(fields: Any) -> tuple[str, ...]:
    if fields is None:
        return GROUPS
    names = (
        tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else (fields,)
    )
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"fields: expected names, got {fields!r}")
    return names


def full_name(name: str, columns: Columns) -> str:
    """The path of a field, of a part of one, or of an extra that goes by its key alone."""
    paths = [*columns.index, *(f"next_{leaf.name}" for leaf in columns.observed), *GROUPS]
    for candidate in (name, f"extras.{name}"):
        if any(_within(path, candidate) for path in paths):
            return candidate
    known = [*paths[: -len(GROUPS)], *ALWAYS_READ]
    raise NotHeldError(f"there is no field {name!r}; the store has {', '.join(map(repr, known))}")


def _within(path: str, name: str) -> bool:
    return path == name or path.startswith(name + ".")


def _prune(tree: Any, path: str, names: list[str]) -> Any:
    """The part of a tree that the names select. A tuple keeps its length, with None in the gaps."""
    if any(_within(path, name) for name in names):
        return tree
    if isinstance(tree, Leaf) or not any(_within(name, path) for name in names):
        return None
    if isinstance(tree, tuple):
        return tuple(_prune(part, f"{path}.{i}", names) for i, part in enumerate(tree))
    parts = {key: _prune(part, f"{path}.{key}", names) for key, part in tree.items()}
    return {key: part for key, part in parts.items() if part is not None}


class Selection:
    """A plan for reading some fields, made once and used for many batches."""

    def __init__(self, columns: Columns, fields: tuple[str, ...]) -> None:
        assert columns.schema is not None
        names = [full_name(name, columns) for name in fields if name not in ALWAYS_READ]
        self._trees = {}
        for group in GROUPS:
            tree = _prune(columns.schema[group.removeprefix("next_")], group, names)
            self._trees[group] = build(tree, lambda leaf: leaf and columns.index[leaf.name])
        wanted = {
            group: [index for index in leaves(tree) if index is not None]
            for group, tree in self._trees.items()
        }
        self._n_plain = n_plain = len(columns.plain)
        self.reward_column = wanted["reward"]
        self._values = wanted["action"] + wanted["extras"]
        self._paired = [[i for i in wanted[group] if i < n_plain] for group in ("obs", "next_obs")]
        self._screens = [
            (index, index in wanted["obs"], index in wanted["next_obs"])
            for index in sorted({*wanted["obs"], *wanted["next_obs"]})
            if index >= n_plain
        ]

    def read(self, store: Store, ids: Ids, refs: Ids, next_refs: Ids) -> tuple[Any, Any, Any, Any]:
        """obs, action, next_obs and extras."""
        log, values = store.log, self._values
        now: dict[int | None, Array] = dict(zip(values, log.take(values, ids, False), strict=True))
        later: dict[int | None, Array] = {}
        for found, paired, at in (
            (now, self._paired[0], refs),
            (later, self._paired[1], next_refs),
        ):
            if paired:
                found.update(zip(paired, log.take(paired, at, True), strict=True))
        for index, obs, next_obs in self._screens:
            now[index], later[index] = log.gather(
                index - self._n_plain, refs if obs else None, next_refs if next_obs else None
            )
        trees = self._trees
        return (
            build(trees["obs"], now.get),
            build(trees["action"], now.get),
            build(trees["next_obs"], later.get),
            build(trees["extras"], now.get),
        )
