"""Reading one column alone."""

from typing import Any

from mmreplay._util.values import Ids
from mmreplay.sampling.selection import full_name, select
from mmreplay.schema import Leaf
from mmreplay.storage.store import Store

_ENDINGS = ("terminated", "truncated", "has_next_obs", "streams")


def column(store: Store, name: str, ids: Ids) -> Any:
    """One field, one part of a field, or one of the flags."""
    log = store.log
    if name in _ENDINGS:
        return log.endings(ids)[_ENDINGS.index(name)]
    if name in ("is_first", "ids"):
        return ids if name == "ids" else log.beginnings(ids)[0]
    select(store, ())
    path = full_name(name, store.columns)
    selection, group = select(store, (path,)), path.partition(".")[0]
    if group == "reward":
        return log.take(selection.reward_column, ids)[0]
    parts = selection.read(store, ids, ids)
    assert store.columns.schema is not None
    value = parts[("obs", "action", "next_obs", "extras").index(group)]
    return _descend(store.columns.schema[group.removeprefix("next_")], value, group, path)


def _descend(tree: Any, value: Any, at: str, path: str) -> Any:
    """The part of `value` at `path`. Keys may contain dots, so the tree leads the way."""
    if at == path or isinstance(tree, Leaf):
        return value
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        if f"{path}.".startswith(f"{at}.{key}."):
            return _descend(tree[key], value[key], f"{at}.{key}", path)
    return value
