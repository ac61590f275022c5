"""Reading across shards. Row i of shard k of n has the global id i * n + k."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from mmreplay import opening, updates
from mmreplay._util.progress import progress
from mmreplay._util.staging import workspace
from mmreplay._util.tree import map_leaves
from mmreplay._util.values import Array, Ids
from mmreplay.batch import Batch, joined, mapped
from mmreplay.errors import NotHeldError
from mmreplay.integrations._ray.client import Client
from mmreplay.integrations._ray.link import DOWN
from mmreplay.replay import Replay
from mmreplay.sampling.epochs import blocks
from mmreplay.sampling.requests import Request
from mmreplay.sampling.samplers import Prioritized
from mmreplay.schema import transition_bytes
from mmreplay.storage.rows import CUT, Steps

COPY_BYTES = 16 << 20


def to_global(ids: Ids, shards: Any, count: int) -> Ids:
    """`shards` is one number, or one for each row of `ids`."""
    return np.where(ids < 0, -1, (ids.T * count + shards).T)


def routed(client: Client, ids: Ids, function: Callable[..., Any], *columns: Array) -> Any:
    """`function(replay, ids, *columns)` on each id's shard, with the results in the ids' order."""
    count, flat = len(client.links), ids.ravel()
    homes = np.maximum(flat, 0) % count
    rows = {k: np.flatnonzero(homes == k) for k in np.unique(homes).tolist() or [0]}
    calls = {
        k: (function, flat[own] // count, *(column.ravel()[own] for column in columns))
        for k, own in rows.items()
    }
    try:
        parts = list(client.each("call", calls).values())
    except NotHeldError as error:
        raise NotHeldError(f"in a shard, where ids are divided by {count}: {error}") from None
    order = np.argsort(np.concatenate(list(rows.values())))

    def arranged(array: Array) -> Array:
        return array[order].reshape(ids.shape + array.shape[1:])

    whole = joined(parts)
    return mapped(whole, arranged) if isinstance(whole, Batch) else map_leaves(whole, arranged)


def routed_ids(client: Client, ids: Ids, function: Callable[..., Any], *columns: Array) -> Any:
    """Likewise, for a function that returns ids or a batch."""
    found, count = routed(client, ids, function, *columns), len(client.links)
    if not isinstance(found, Batch):
        return to_global(found, (ids % count).T, count)
    return dataclasses.replace(found, ids=to_global(found.ids, (ids % count).T, count))


def one_pass(
    client: Client,
    held: list[range],
    request: Request,
    rng: "np.random.Generator | None",
    least: int,
) -> Iterator[Batch]:
    """The rows of `held` that can be drawn when their turn comes, in batches of `least` or more."""

    def drawable(ids: Ids) -> Ids:
        kept: Ids = ids[routed(client, ids, partial(_drawable, request))]
        return kept

    ends = np.cumsum([len(ids) for ids in held])
    shifts, waiting = np.array([ids.stop for ids in held]) - ends, np.empty(0, np.int64)
    for places in itertools.chain(blocks(int(ends[-1]), rng), [None]):
        if places is not None:
            shards = np.searchsorted(ends, places, "right")
            ids = to_global(places + shifts[shards], shards, len(held))
            waiting = np.append(waiting, drawable(ids))
        while len(waiting) >= (least if places is None else request.count):
            try:
                batch = routed_ids(client, waiting[: request.count], partial(_read, request))
            except NotHeldError:
                before, waiting = len(waiting), drawable(waiting)  # some were evicted meanwhile
                if len(waiting) == before:
                    raise
            else:
                waiting = waiting[request.count :]
                yield batch


def _read(request: Request, replay: Replay, ids: Ids) -> Batch:
    with replay._handle.lock:
        return request.read(replay._handle.store, ids, None)


def _drawable(request: Request, replay: Replay, ids: Ids) -> Array:
    log = replay._handle.store.log
    verdicts: Array = ids >= log.start
    verdicts[verdicts] = log.drawable(ids[verdicts], request.rule)
    return verdicts


def _rows_to_copy(replay: Replay, ids: range) -> tuple[Batch, Array, Array]:
    log, array = replay._handle.store.log, np.array(ids)
    is_first, continues = log.beginnings(array)
    first = np.where(is_first, 1, np.where(continues, 0, CUT))
    is_prioritized = isinstance(replay.sampler, Prioritized)
    return replay.get(array), first, replay.priorities(array) if is_prioritized else array * np.nan


@contextmanager
def gathered(client: Client, metadata: dict[str, Any], beside: str) -> Iterator[Replay]:
    """One commit of every shard, copied into a temporary store on this machine."""
    everyone = dict.fromkeys(range(len(client.links)), ())
    header = client.each("agree", {0: (None,)})[0]
    size = 1 + COPY_BYTES // transition_bytes(header.columns.schema)
    held = client.each("pin", everyone)
    try:
        with (
            workspace(beside) as stage,
            opening.open_staged(stage, {}, sampler=client.settings.sampler) as whole,
            progress(sum(map(len, held.values())), "gathering", " transitions") as advance,
        ):
            whole.metadata, handle = metadata, whole._handle
            for k, ids in held.items():
                for part in (ids[at : at + size] for at in range(0, len(ids), size)):
                    batch, first, given = client.each("call_pinned", {k: (_rows_to_copy, part)})[k]
                    steps = Steps.of(batch), first, given, header.columns
                    handle.write(partial(updates.append_marked, handle.selector, *steps))
                    advance(len(part))
            yield whole
    finally:
        with suppress(*DOWN):
            client.answers("unpin", everyone)
