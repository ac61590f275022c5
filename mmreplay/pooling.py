"""Drawing from several stores exactly as if they were one, wherever they are.

Each store is asked for its mass, and then for a number of proposals in proportion to it. It returns
those that can be drawn, and the shortfall is drawn again over all stores: so a store with many rows
that cannot be drawn does not favour its others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmreplay import kernel
from mmreplay.batch import Batch, joined, mapped
from mmreplay.errors import ArgumentError, EmptyError
from mmreplay.replay import Replay
from mmreplay.sampling import draws
from mmreplay.sampling.hindsight import Relabelling
from mmreplay.sampling.requests import Request
from mmreplay.sampling.samplers import Prioritized, Sampler
from mmreplay.values import Array

MAX_PROPOSALS = 1 << 20  # in one round
_ANY = kernel.Rule(sequence=True)


class Gauge(NamedTuple):
    """The sum of one store's masses, and the least of them above zero."""

    mass: float
    least: float


@dataclass
class Order:
    store: int
    proposals: int
    most: int  # to decode
    seed: int


Answer = tuple[int, Batch | None]  # how many proposals can be drawn, and the first `most` of them


def require_poolable(sampler: Sampler) -> Sampler:
    if isinstance(sampler, Prioritized) and sampler.rank_based:
        raise ArgumentError("sampler: ranks are not kept across stores; leave out rank_based")
    return sampler


def gauge(replay: Replay, request: Request) -> Gauge:
    handle = replay._handle
    with handle.lock:
        if not isinstance(replay.sampler, Prioritized) or not len(replay):
            return Gauge(len(replay), 1.0)
        masses = handle.selector.masses(handle.store, rule=request.rule)
        return Gauge(masses.total(), masses.least() if masses.total() else 0.0)


def propose(replay: Replay, request: Request, order: Order) -> Answer:
    """The batch has the masses of its rows as `probabilities`."""
    handle, rng = replay._handle, np.random.default_rng(order.seed)
    with handle.lock:
        store, masses = handle.store, None
        if not gauge(replay, request).mass:
            return 0, None
        if isinstance(replay.sampler, Prioritized):
            masses = handle.selector.masses(store, rule=request.rule)
        ids = draws.draw(store.log, _ANY, order.proposals, rng, masses)
        ids = ids[store.log.drawable(ids, request.rule)]
        found, ids = len(ids), ids[: order.most]
        if not found:
            return 0, None
        relabelling = request.hindsight and Relabelling(store, request.hindsight, ids, rng)
        batch = request.read(store, ids, relabelling)
        batch.probabilities = np.ones(len(ids)) if masses is None else masses.masses(ids)
        batch.source = np.full(len(ids), order.store)
        return found, batch


def draw(
    gauges: Sequence[Gauge],
    ask: Callable[[list[Order]], list[Answer]],
    request: Request,
    sampler: Sampler,
    rng: "np.random.Generator",
) -> Batch:
    """`ask` has each order's store answer it. `Batch.source` is the store of each row."""
    masses = np.array([g.mass for g in gauges], float)
    if not masses.any():
        raise EmptyError("cannot sample: the stores are empty, or every priority is zero")
    if not request.count:
        raise ArgumentError("batch_size: expected at least 1, got 0")
    parts: list[Batch] = []
    seen: set[tuple[int, int]] = set()
    lacking, proposed, barren = request.count, 0, 0
    while lacking:
        if barren >= MAX_PROPOSALS:
            raise EmptyError(
                f"cannot draw {request.count}: {barren:,} tries found no further transition with "
                "a successor, the older frames of its history, and a window as long as asked for"
            )
        wanted = min(
            max(lacking, lacking * proposed // (request.count - lacking + 1)), MAX_PROPOSALS
        )
        counts = rng.multinomial(wanted, masses / masses.sum()).tolist()
        seeds = rng.integers(2**63, size=len(counts)).tolist()
        answers = ask([Order(k, n, lacking, seeds[k]) for k, n in enumerate(counts) if n])
        before, proposed = lacking, proposed + wanted
        for part in _first(answers, lacking, rng):
            parts.append(part if request.replace else _unseen(part, seen))
            lacking -= len(parts[-1])
        barren = 0 if lacking < before else barren + (wanted if request.replace else 2**12 + wanted)

    batch: Batch = joined(parts)
    own, batch.probabilities = batch.probabilities, None
    if isinstance(sampler, Prioritized):
        least = min(g.least for g in gauges if g.mass) if sampler.normalize == "buffer" else np.inf
        batch.probabilities, batch.weights = kernel.odds(own, masses.sum(), least, request.beta)
    return batch


def _first(answers: list[Answer], count: int, rng: "np.random.Generator") -> list[Batch]:
    """The first `count` of the proposals that can be drawn, were all in one random order."""
    found = [number for number, _ in answers]
    kept = found if sum(found) <= count else rng.multivariate_hypergeometric(found, count).tolist()
    return [_rows(b, slice(n)) for (_, b), n in zip(answers, kept, strict=True) if b and n]


def _rows(batch: Batch, which: Any) -> Batch:
    return mapped(batch, lambda array: array[which])


def _unseen(batch: Batch, seen: set[tuple[int, int]]) -> Batch:
    firsts: Array = batch.ids if batch.mask is None else batch.ids[:, 0]
    rows = {
        key: row for row, key in enumerate(zip(batch.source.tolist(), firsts.tolist(), strict=True))
    }
    fresh = [row for key, row in rows.items() if key not in seen]
    seen.update(rows)
    return _rows(batch, np.array(fresh, np.int64))
