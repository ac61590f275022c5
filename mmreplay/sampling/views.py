"""Views: the ways in which stored rows are put together into a Batch."""

from functools import lru_cache
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.batch import Batch
from mmreplay.errors import EmptyError
from mmreplay.sampling.selection import Selection, field_names, full_name
from mmreplay.schema import Leaf
from mmreplay.storage.columns import Columns
from mmreplay.storage.store import Store
from mmreplay.values import Array, Ids, one_of, real_number, whole_number

MAX_HISTORY = 4096
SHORT_WINDOW = 16  # up to this, walking a window twice costs more than padding it


@lru_cache(maxsize=64)
def _selection(columns: Columns, fields: tuple[str, ...]) -> Selection:
    return Selection(columns, fields)


def select(store: Store, fields: tuple[str, ...]) -> Selection:
    if store.columns.schema is None:
        raise EmptyError(f"{store.path} is empty: no transition has ever been added")
    return _selection(store.columns, fields)


class View:
    """The checked options of one reading call."""

    __slots__ = ("fields", "gamma", "history", "n_step", "repeat", "rule")

    def __init__(self, n_step: Any, gamma: Any, history: Any, padding: Any, fields: Any) -> None:
        self.n_step = whole_number(n_step, "n_step", 1)
        self.gamma = real_number(gamma, "gamma", 0.0, 1.0)
        self.history = None if history is None else whole_number(history, "history", 1, MAX_HISTORY)
        self.repeat = one_of(padding, "padding", ("zero", "repeat")) == "repeat"
        self.fields = field_names(fields)
        self.rule = kernel.Rule(self.history or 1)


PLAIN = View(1, 0.99, None, "zero", None)
_CONSTANT = frozenset({int, float, bool, str, tuple, type(None)})
_recent_view = lru_cache(maxsize=64, typed=True)(View)


def view_of(*options: Any) -> View:
    """A View; the same one as before if the options are values that cannot change."""
    try:
        if _CONSTANT.issuperset(map(type, options)):
            return _recent_view(*options)
    except TypeError:  # a tuple cannot be hashed, or View is about to say what is wrong
        pass
    return View(*options)


def transitions(store: Store, ids: Ids, view: View) -> Batch:
    log = store.log
    log.require(ids)
    selection = select(store, view.fields)
    if view.n_step == 1:
        window, counts, last = ids, None, ids
    else:
        length = view.n_step
        if length > SHORT_WINDOW:
            length = int(log.reach(ids, length, False)[0].max(initial=1))
        window, counts, last = log.windows(ids, length, False)
    terminated, truncated, has_next_obs, streams = log.endings(last)

    reward = None
    if selection.reward_column:
        reward = log.take(selection.reward_column, window, False)[0]
        if view.n_step > 1:
            reward = _returns(reward, ids.ndim, view.gamma)
    discount, steps = log.discounts(terminated, counts, view.gamma, selection.wide_rewards)

    refs, next_refs, mask = observation_refs(log, ids, last, view)
    obs, action, next_obs, extras = selection.read(store, ids, refs, next_refs)
    log.end_batch()
    return Batch(
        obs, action, reward, next_obs, terminated, truncated, has_next_obs,
        discount, steps, ids, streams, extras, mask,
    )  # fmt: skip


def observation_refs(
    log: kernel.Log, ids: Ids, last: Ids, view: View
) -> tuple[Ids, Ids, Array | None]:
    """The refs of obs and of next_obs, and the history mask."""
    refs, next_refs = log.refs(ids, False), log.refs(last, True)
    if view.history is None:
        return refs, next_refs, None
    refs, real = log.histories(refs, view.history, view.repeat)
    mask = np.arange(view.history, 0, -1) <= real[..., None]
    return refs, log.histories(next_refs, view.history, view.repeat)[0], mask


def _returns(rewards: Array, axis: int, gamma: float) -> Array:
    """The discounted sums along the window axis, worked out in double precision."""
    weights = gamma ** np.arange(rewards.shape[axis], dtype=np.float64)
    if axis < rewards.ndim - 1:
        rewards = np.moveaxis(rewards, axis, -1)
    return np.asarray(rewards @ weights, np.promote_types(rewards.dtype, np.float32), order="C")


_ENDINGS = ("terminated", "truncated", "has_next_obs", "streams")


def column(store: Store, name: str, ids: Ids) -> Any:
    """One field, one part of a field, or one of the flags."""
    log = store.log
    log.require(ids)
    if name in _ENDINGS:
        return log.endings(ids)[_ENDINGS.index(name)]
    if name in ("is_first", "ids"):
        return ids if name == "ids" else log.beginnings(ids)[0]
    select(store, ())
    path = full_name(name, store.columns)
    selection, group = select(store, (path,)), path.partition(".")[0]
    if group == "reward":
        return log.take(selection.reward_column, ids, False)[0]
    parts = selection.read(store, ids, log.refs(ids, False), log.refs(ids, True))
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
