"""From ids to a Batch. It runs on a pin, with no lock, and every source's rows pass through it."""

import numpy as np

from mmreplay._util.values import Flags, Ids
from mmreplay.batch import Batch
from mmreplay.sampling.options import View
from mmreplay.sampling.plan import plan_of
from mmreplay.sampling.request import Request
from mmreplay.sampling.transforms import rewards
from mmreplay.sampling.transforms.hindsight import Relabelling
from mmreplay.storage.pin import Pin

SHORT_HORIZON = 16  # Up to this, walking a horizon twice costs more than padding it.


def read(
    pin: Pin,
    ids: Ids,
    request: Request,
    relabelling: Relabelling | None = None,
    *,
    encoded: bool = False,
) -> Batch:
    """With `encoded`, frames may come as `EncodedArray`s, for another process to decode."""
    encoded = encoded and not relabelling
    sequences = request.sequences
    if sequences is None:
        return _transitions(pin, ids, request.view, relabelling, None, encoded=encoded)
    steps = pin.log.windows(ids, sequences.length, sequence=True, cross_runs=sequences.cross_runs)[
        0
    ]
    batch = _transitions(pin, steps, request.view, relabelling, steps >= 0, encoded=encoded)
    batch.is_first, continues = pin.log.beginnings(steps)
    # No state may be carried into another run, even if that run began mid-episode.
    batch.is_first[..., 1:] |= (batch.mask & ~continues)[..., 1:]
    return batch


def _transitions(
    pin: Pin,
    ids: Ids,
    view: View,
    relabelling: Relabelling | None,
    mask: Flags | None,
    *,
    encoded: bool,
) -> Batch:
    """The n-step transitions of `ids`. Those where `mask` is false are -1, and read as zeros."""
    log = pin.log
    plan = plan_of(pin, view.fields)
    n_step = view.n_step
    if n_step == 1:
        horizon = last = ids
        counts = None if mask is None else mask.astype(np.int64)
    else:
        length = n_step
        if length > SHORT_HORIZON:
            length = int(log.reach(ids, length, sequence=False)[0].max(initial=1))
        horizon, counts, last = log.windows(ids, length, sequence=False)
    terminated, truncated, has_next_obs, streams = log.endings(last)
    discount, steps = log.discounts(terminated, counts, view.gamma, wide=plan.wide_rewards)
    if relabelling:
        relabelling.spare_unknown(ids, has_next_obs)

    reward = None
    if plan.reward_column:
        reward = log.take(plan.reward_column, horizon)[0]
        if relabelling:
            reward = relabelling.rewards(horizon, reward)
        if view.reward_transform:
            reward = rewards.transformed(reward, horizon >= 0, view.reward_transform)
        if n_step > 1:
            reward = rewards.returns(reward, ids.ndim, view.gamma)

    histories = history_mask = None
    if view.history is not None:
        refs, real = log.histories(log.refs(ids, after=False), view.history, repeat=view.repeat)
        next_refs = log.histories(log.refs(last, after=True), view.history, repeat=view.repeat)[0]
        histories = refs, next_refs
        history_mask = np.arange(view.history, 0, -1) <= real[..., None]
    obs, action, next_obs, extras = plan.read(pin, ids, last, histories, encoded=encoded)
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
