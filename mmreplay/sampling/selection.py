"""Reading the leaves that `fields` names, and nesting them as they were added."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from mmreplay._util.tree import leaves
from mmreplay._util.values import Ids
from mmreplay.errors import ArgumentError, EmptyError, NotHeldError
from mmreplay.schema import Leaf
from mmreplay.storage import excerpts
from mmreplay.storage.columns import Columns
from mmreplay.storage.overlay import overlay_of
from mmreplay.storage.store import Store

GROUPS = ("obs", "action", "reward", "next_obs", "extras")
FLAGS = ("terminated", "truncated", "has_next_obs", "streams", "is_first", "ids")
ALWAYS_READ = (*FLAGS, "discount", "steps")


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


def _nester(tree: Any, places: dict[str, int]) -> Callable[[list[Any]], Any]:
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


class Selection:
    """A plan for reading some fields, made once and used for many batches."""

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
        now, later = ([x for x in wanted[g] if x in columns.plain] for g in ("obs", "next_obs"))
        self._values, self._now, self._later, self.reward_column = (
            [columns.index[leaf.name] for leaf in group]
            for group in (values, now, later, wanted["reward"])
        )
        self._later = [~column for column in self._later]
        self._mutable = [(place, leaf) for place, leaf in enumerate(values) if leaf.mutable]
        self.wide_rewards = columns.plain[columns.index["reward"]].dtype == np.float64

        # `read` lists the values, the plain obs, the plain next_obs, then both of each screen.
        places = {leaf.name: i for i, leaf in enumerate(values + now)}
        next_places = {leaf.name: len(places) + i for i, leaf in enumerate(later)}
        self._screens: list[tuple[int, bool, bool]] = []
        for screen, leaf in enumerate(columns.screens):
            if leaf in wanted["obs"] or leaf in wanted["next_obs"]:
                places[leaf.name] = len(values + now + later) + 2 * len(self._screens)
                next_places[leaf.name] = places[leaf.name] + 1
                self._screens.append((screen, leaf in wanted["obs"], leaf in wanted["next_obs"]))
        self._nesters = [
            _nester(trees[group], next_places if group == "next_obs" else places)
            for group in ("obs", "action", "next_obs", "extras")
        ]

    def read(
        self,
        store: Store,
        ids: Ids,
        last: Ids,
        histories: tuple[Ids, Ids] | None = None,
        coded: bool = False,
    ) -> tuple[Any, Any, Any, Any]:
        """obs, action, next_obs and extras. next_obs is of `last`; `histories` overrides both."""
        log = store.log
        if histories is None and last is ids:
            arrays = log.take(self._values + self._now + self._later, ids)
        elif histories is None:
            arrays = log.take(self._values + self._now, ids) + log.take(self._later, last)
        else:
            arrays = log.take(self._values, ids) + log.take(self._now, histories[0], True)
            arrays += log.take(self._later, histories[1], True)
        for place, leaf in self._mutable:
            overlay_of(store, leaf).apply(store, ids, arrays[place])
        if self._screens:
            refs, next_refs = histories or (log.refs(ids, False), log.refs(last, True))
            gather = partial(excerpts.gather, store) if coded else log.gather
            for screen, now, later in self._screens:
                arrays += gather(screen, refs if now else None, next_refs if later else None)
        obs, action, next_obs, extras = self._nesters
        return obs(arrays), action(arrays), next_obs(arrays), extras(arrays)


@lru_cache(maxsize=64)
def _selection(columns: Columns, fields: tuple[str, ...]) -> Selection:
    return Selection(columns, fields)


def select(store: Store, fields: tuple[str, ...]) -> Selection:
    if store.columns.schema is None:
        raise EmptyError(f"{store.path} is empty: no transition has ever been added")
    return _selection(store.columns, fields)
