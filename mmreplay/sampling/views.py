"""Views: the ways in which stored rows are put together into a Batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Array, Ids, as_array
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.sampling.hindsight import Relabelling
from mmreplay.sampling.options import View
from mmreplay.sampling.selection import select
from mmreplay.storage.store import Store

SHORT_WINDOW = 16  # up to this, walking a window twice costs more than padding it


def transitions(
    store: Store, ids: Ids, view: View, relabelling: Relabelling | None = None, mask: Any = None
) -> Batch:
    """The n-step transitions of `ids`. Those where `mask` is false are -1, and read as zeros."""
    log, selection = store.log, select(store, view.fields)
    if view.n_step == 1:
        window, counts, last = ids, None if mask is None else mask.astype(np.int64), ids
    else:
        length = view.n_step
        if length > SHORT_WINDOW:
            length = int(log.reach(ids, length, False)[0].max(initial=1))
        window, counts, last = log.windows(ids, length, False)
    terminated, truncated, has_next_obs, streams = log.endings(last)
    discount, steps = log.discounts(terminated, counts, view.gamma, selection.wide_rewards)
    if relabelling:
        relabelling.spare_unknown(ids, has_next_obs)

    reward = None
    if selection.reward_column:
        reward = log.take(selection.reward_column, window)[0]
        if relabelling:
            reward = relabelling.rewards(window, reward)
        if view.reward_transform:
            reward = _transformed(reward, window >= 0, view.reward_transform)
        if view.n_step > 1:
            reward = _returns(reward, ids.ndim, view.gamma)

    histories, history_mask = None, None
    if view.history is not None:
        refs, real = log.histories(log.refs(ids, False), view.history, view.repeat)
        histories = refs, log.histories(log.refs(last, True), view.history, view.repeat)[0]
        history_mask = np.arange(view.history, 0, -1) <= real[..., None]
    obs, action, next_obs, extras = selection.read(store, ids, last, histories, view.coded)
    log.end_batch()
    batch = Batch(
        obs, action, reward, next_obs, terminated, truncated, has_next_obs,
        discount, steps, ids, streams, extras, history_mask, mask,
    )  # fmt: skip
    if relabelling:
        for observed, places in zip((obs, next_obs), histories or (ids, last), strict=True):
            relabelling.set_goals(observed, places >= 0)
        batch.relabelled = relabelling.chosen
    return batch


def sequences(
    store: Store,
    firsts: Ids,
    view: View,
    relabelling: Relabelling | None = None,
    *,
    length: int,
    cross_runs: bool,
) -> Batch:
    """Windows of `length` steps along their streams, padded at the end."""
    ids = store.log.windows(firsts, length, True, cross_runs)[0]
    batch = transitions(store, ids, view, relabelling, ids >= 0)
    batch.is_first, continues = store.log.beginnings(ids)
    # No state may be carried into another run, even if that run began mid-episode.
    batch.is_first[..., 1:] |= (batch.mask & ~continues)[..., 1:]
    return batch


def _transformed(rewards: Array, real: Array, transform: Callable[[Array], Any]) -> Array:
    """The function sees the rewards of real steps only, so padding stays zero."""
    given = rewards[real]
    changed = as_array(transform(given), "reward_transform")
    if changed.shape != given.shape:
        raise ArgumentError(f"reward_transform: expected shape {given.shape}, got {changed.shape}")
    result = np.zeros(rewards.shape, np.promote_types(rewards.dtype, np.float32))
    result[real] = changed
    return result


def _returns(rewards: Array, axis: int, gamma: float) -> Array:
    """The discounted sums along the window axis, worked out in double precision."""
    if rewards.dtype == np.float32 and axis == rewards.ndim - 1:
        return kernel.discounted_sums(rewards, gamma)
    powers = gamma ** np.arange(rewards.shape[axis], dtype=np.float64)
    sums = np.einsum("...k,k", np.moveaxis(rewards, axis, -1), powers)
    return np.asarray(sums, np.promote_types(rewards.dtype, np.float32), order="C")
