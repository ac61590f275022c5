"""From ids to a Batch. It runs on a pin, with no lock, and every source's rows pass through it."""

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Flags, Ids
from mmreplay.batch import Batch
from mmreplay.sampling.frames import Frames, strips_of
from mmreplay.sampling.options import View
from mmreplay.sampling.plan import plan_of, recipe_of
from mmreplay.sampling.request import Request
from mmreplay.sampling.transforms import rewards
from mmreplay.sampling.transforms.hindsight import Relabelling
from mmreplay.storage.pin import Pin
from mmreplay.storage.store import Store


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
        is_plain = not (relabelling or encoded or pin.write_backs)
        if is_plain and (recipe := recipe_for(pin, request.view)):
            reading = recipe.read(pin.log, ids, request.pending is not None)
            if request.pending is None:
                return reading.result()
            request.pending.append(reading)
            return reading._unfinished_batch()
        return _transitions(pin, ids, request, relabelling, None, encoded=encoded)
    steps, _, _ = pin.log.windows(
        ids, sequences.length, sequence=True, cross_runs=sequences.cross_runs
    )
    batch = _transitions(pin, steps, request, relabelling, steps >= 0, encoded=encoded)
    batch.is_first, continues = pin.log.beginnings(steps)
    # No state may be carried into another run, even if that run began mid-episode.
    batch.is_first[..., 1:] |= (batch.mask & ~continues)[..., 1:]
    return batch


def recipe_for(store: Store | Pin, view: View) -> kernel.Recipe | None:
    """The short way for plain transitions. It gives what `_transitions` would, in one call."""
    if view.history is not None or view.reward_transform or store.columns.schema is None:
        return None
    return recipe_of(store.columns, view.fields, view.n_step, view.gamma, view.overlap)


def _transitions(
    pin: Pin,
    ids: Ids,
    request: Request,
    relabelling: Relabelling | None,
    mask: Flags | None,
    *,
    encoded: bool,
) -> Batch:
    """The n-step transitions of `ids`. Those where `mask` is false are -1, and read as zeros."""
    log = pin.log
    view = request.view
    plan = plan_of(pin, view.fields)
    n_step = view.n_step
    if n_step == 1:
        horizon = last = ids
        counts = None if mask is None else mask.astype(np.int64)
    else:
        length = n_step
        if length > kernel.SHORT_HORIZON:
            length = int(log.reach(ids, length, sequence=False)[0].max(initial=1))
        horizon, counts, last = log.windows(ids, length, sequence=False)

    histories = history_mask = None
    if view.history is not None:
        refs, real = log.histories(log.refs(ids, after=False), view.history, repeat=view.repeat)
        next_refs = log.histories(log.refs(last, after=True), view.history, repeat=view.repeat)[0]
        histories = refs, next_refs
        history_mask = np.arange(view.history, 0, -1) <= real[..., None]
    # Relabelling writes new goals into the observations, so it needs them decoded and apart.
    moves_goals = relabelling is not None and relabelling.has_framed_goals
    pending = None if moves_goals else request.pending
    frames = Frames(pin, ids, last, histories, [], pending is not None, encoded)
    if view.overlap and plan.has_frames and not (encoded or moves_goals):
        frames.strips = strips_of(log, ids, counts, n_step, ids.ndim - (mask is not None))
    obs, action, next_obs, extras = plan.read(frames)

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

    if pending is None:
        for decoding in frames.decodings:
            decoding.finish()
    else:
        pending += frames.decodings
    if not frames.decodings:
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
