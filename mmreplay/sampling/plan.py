"""Reading the leaves that `fields` names, and nesting them as they were added."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from mmreplay._util.tree import leaves
from mmreplay._util.values import Array, Ids
from mmreplay.errors import ArgumentError, EmptyError, NotHeldError
from mmreplay.schema import Leaf, Tree
from mmreplay.storage.columns import Columns
from mmreplay.storage.columns.column import FrameColumn
from mmreplay.storage.columns.encoded import gather_encoded
from mmreplay.storage.pin import Pin
from mmreplay.storage.store import Store

GROUPS = ("obs", "action", "reward", "next_obs", "extras")
FLAGS = ("terminated", "truncated", "has_next_obs", "streams", "is_first", "ids")
ALWAYS_READ = (*FLAGS, "discount", "steps")


def field_names(fields: object) -> tuple[str, ...]:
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
    for candidate in (name, f"extras.{name}"):
        if _exists(candidate, columns):
            return candidate
    known = [*_paths(columns), *FLAGS]
    raise NotHeldError(f"there is no field {name!r}; the store has {', '.join(map(repr, known))}")


def _paths(columns: Columns) -> list[str]:
    return [*columns.index, *(f"next_{leaf.name}" for leaf in columns.observed)]


def _exists(name: str, columns: Columns) -> bool:
    return name in GROUPS or any(_within(path, name) for path in _paths(columns))


def _within(path: str, name: str) -> bool:
    return path == name or path.startswith(name + ".")


def _prune(tree: Tree, path: str, names: list[str]) -> object:
    """The part of a tree that the names select. A tuple keeps its length, with None in the gaps."""
    if any(_within(path, name) for name in names):
        return tree
    if isinstance(tree, Leaf) or not any(_within(name, path) for name in names):
        return None
    if isinstance(tree, tuple):
        return tuple(_prune(part, f"{path}.{i}", names) for i, part in enumerate(tree))
    parts = {key: _prune(part, f"{path}.{key}", names) for key, part in tree.items()}
    return {key: part for key, part in parts.items() if part is not None}


def _nester(tree: object, places: dict[str, int]) -> Callable[[list[Array]], object]:
    """A function that nests arrays like `tree`, given where in a list each leaf's array is."""
    if isinstance(tree, Leaf):
        return itemgetter(places[tree.name])
    if isinstance(tree, dict):
        named = [(key, _nester(part, places)) for key, part in tree.items()]
        return lambda arrays: {key: nest(arrays) for key, nest in named}
    if isinstance(tree, tuple):
        parts = [_nester(part, places) for part in tree]
        return lambda arrays: tuple(nest(arrays) for nest in parts)
    return lambda _: None


class ReadPlan:
    """Which columns some fields need, and how to nest them. It serves many batches."""

    def __init__(self, columns: Columns, fields: tuple[str, ...]) -> None:
        assert columns.schema is not None
        # What is always read need not be named, so such a name can only ask for an extra.
        names = [
            f"extras.{name}" if name in ALWAYS_READ else full_name(name, columns) for name in fields
        ]
        names = [name for name in names if _exists(name, columns)]
        trees = {g: _prune(columns.schema[g.removeprefix("next_")], g, names) for g in GROUPS}
        wanted = {g: [leaf for leaf in leaves(tree) if leaf] for g, tree in trees.items()}
        values = wanted["action"] + wanted["extras"]
        now = [leaf for leaf in wanted["obs"] if leaf.name not in columns.frame_names]
        later = [leaf for leaf in wanted["next_obs"] if leaf.name not in columns.frame_names]
        self._values = [columns.index[leaf.name] for leaf in values]
        self._now = [columns.index[leaf.name] for leaf in now]
        self._later = [~columns.index[leaf.name] for leaf in later]
        self.reward_column = [columns.index[leaf.name] for leaf in wanted["reward"]]
        self.wide_rewards = columns.by_name["reward"].leaf.dtype == np.float64
        self.mutable = {place: leaf for place, leaf in enumerate(values) if leaf.mutable}

        # `read` lists the values, the fixed obs, the fixed next_obs, and both of each framed leaf.
        places = {leaf.name: i for i, leaf in enumerate(values + now)}
        next_places = {leaf.name: len(places) + i for i, leaf in enumerate(later)}
        self._framed: list[tuple[FrameColumn, bool, bool]] = []
        for column in columns.framed:
            leaf = column.leaf
            if leaf in wanted["obs"] or leaf in wanted["next_obs"]:
                places[leaf.name] = len(values + now + later) + 2 * len(self._framed)
                next_places[leaf.name] = places[leaf.name] + 1
                self._framed.append((column, leaf in wanted["obs"], leaf in wanted["next_obs"]))
        self._nesters = [
            _nester(trees[group], next_places if group == "next_obs" else places)
            for group in ("obs", "action", "next_obs", "extras")
        ]

    def read(
        self,
        pin: Pin,
        ids: Ids,
        last: Ids,
        histories: tuple[Ids, Ids] | None = None,
        *,
        encoded: bool = False,
    ) -> tuple[Any, ...]:
        """obs, action, next_obs and extras. next_obs is of `last`; `histories` overrides both."""
        log = pin.log
        if histories is None and last is ids:
            arrays = log.take(self._values + self._now + self._later, ids)
        elif histories is None:
            arrays = log.take(self._values + self._now, ids) + log.take(self._later, last)
        else:
            arrays = log.take(self._values, ids) + log.take(self._now, histories[0], refs=True)
            arrays += log.take(self._later, histories[1], refs=True)
        for place, leaf in self.mutable.items() if pin.write_backs else ():
            if leaf.name in pin.write_backs:
                pin.write_backs[leaf.name].apply(ids, arrays[place])
        if self._framed:
            refs, next_refs = histories or (log.refs(ids, after=False), log.refs(last, after=True))
            for column, has_obs, has_next_obs in self._framed:
                sides = refs if has_obs else None, next_refs if has_next_obs else None
                if encoded:
                    arrays += gather_encoded(log, column, pin.threads, *sides)
                else:
                    arrays += log.gather(column.number, *sides)
        obs, action, next_obs, extras = self._nesters
        return obs(arrays), action(arrays), next_obs(arrays), extras(arrays)


_recent_plan = lru_cache(maxsize=64)(ReadPlan)


def plan_of(store: Store | Pin, fields: tuple[str, ...]) -> ReadPlan:
    if store.columns.schema is None:
        raise EmptyError(f"{store.path} is empty: no transition has ever been added")
    return _recent_plan(store.columns, fields)
