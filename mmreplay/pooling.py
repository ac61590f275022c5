"""Drawing from several stores exactly as if they were one, wherever they are.

Each store is asked for its mass, and then for a number of proposals in proportion to it. It returns
those that can be drawn, and the shortfall is drawn again over all stores: so a store with many rows
that cannot be drawn does not favour its others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Array
from mmreplay.batch import Batch, joined, mapped
from mmreplay.errors import ArgumentError, EmptyError
from mmreplay.replay import Replay
from mmreplay.sampling import draws
from mmreplay.sampling.hindsight import Relabelling
from mmreplay.sampling.masses import Masses
from mmreplay.sampling.requests import Request
from mmreplay.sampling.samplers import Prioritized, Sampler
from mmreplay.storage.excerpts import Coded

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
    drawn: list[int]  # without replacement, the ids not to give again


Answer = tuple[Array, Batch | None]  # the first rows that can be drawn, and when each was proposed


def require_poolable(sampler: Sampler) -> Sampler:
    if isinstance(sampler, Prioritized) and sampler.rank_based:
        raise ArgumentError("sampler: ranks are not kept across stores; leave out rank_based")
    return sampler


def _masses(replay: Replay, request: Request) -> Masses | None:
    """None where every row has a mass of 1."""
    if not isinstance(replay.sampler, Prioritized) or not len(replay):
        return None
    return replay._handle.selector.masses(replay._handle.store, rule=request.rule)


def gauge(replay: Replay, request: Request) -> Gauge:
    with replay._handle.lock:
        if (masses := _masses(replay, request)) is None:
            return Gauge(len(replay), 1.0)
        return Gauge(masses.total(), masses.least() if masses.total() else 0.0)


def propose(replay: Replay, request: Request, order: Order, coded: bool = False) -> Answer:
    """The batch has the masses of its rows as `probabilities`. With `coded`, `Drawn` decodes it."""
    handle, rng = replay._handle, np.random.default_rng(order.seed)
    with handle.lock:
        store, masses = handle.store, _masses(replay, request)
        if not (masses.total() if masses else len(replay)):
            return np.empty(0), None
        ids = draws.draw(store.log, _ANY, order.proposals, rng, masses)
        times = np.sort(rng.random(len(ids)))
        kept = np.flatnonzero(store.log.drawable(ids, request.rule) & ~np.isin(ids, order.drawn))
        if not request.replace:
            kept = kept[np.sort(np.unique(ids[kept], return_index=True)[1])]
        ids, times = ids[kept[: order.most]], times[kept[: order.most]]
        if not len(ids):
            return times, None
        relabelling = request.hindsight and Relabelling(store, request.hindsight, ids, rng)
        batch = request.read(store, ids, relabelling, coded)
        batch.probabilities = np.ones(len(ids)) if masses is None else masses.masses(ids)
        batch.source = np.full(len(ids), order.store)
        return times, batch


@dataclass
class Drawn:
    """Answers that make up a draw, with the total and the least mass of all stores."""

    parts: list[Batch]
    total: float
    least: float

    def batch(self, request: Request, sampler: Sampler) -> Batch:
        """`Batch.source` is the store of each row."""
        batch: Batch = joined(self.parts, _concatenated)
        own, batch.probabilities = batch.probabilities, None
        if isinstance(sampler, Prioritized):
            least = self.least if sampler.normalize == "buffer" else np.inf
            batch.probabilities, batch.weights = kernel.odds(own, self.total, least, request.beta)
        return batch

    def dealt(self, hands: int, rng: "np.random.Generator") -> list["Drawn"]:
        """Equal shares of a draw with replacement, each of them a draw in its own right."""
        sizes = np.array([len(part) for part in self.parts])
        size, used, shares = int(sizes.sum()) // hands, np.zeros_like(sizes), []
        for _ in range(hands):
            ends = used + rng.multivariate_hypergeometric(sizes - used, size)
            cuts = zip(self.parts, used.tolist(), ends.tolist(), strict=True)
            parts = [mapped(part, itemgetter(slice(a, b))) for part, a, b in cuts if a < b]
            shares.append(Drawn(parts, self.total, self.least))
            used = ends
        return shares


def draw(
    gauges: Sequence[Gauge],
    ask: Callable[[list[Order]], list[Answer]],
    count: int,
    replace: bool,
    rng: "np.random.Generator",
) -> Drawn:
    """`ask` has each order's store answer it."""
    masses = np.array([g.mass for g in gauges], float)
    if not masses.any():
        raise EmptyError("cannot sample: the stores are empty, or every priority is zero")
    if not count:
        raise ArgumentError("batch_size: expected at least 1, got 0")
    parts: list[Batch] = []
    drawn: list[list[int]] = [[] for _ in gauges]
    lacking, proposed, barren = count, 0, 0
    while lacking:
        if barren >= MAX_PROPOSALS:
            raise EmptyError(
                f"cannot draw {count}: {barren:,} tries found no other transition with "
                "a successor, the older frames of its history, and a window as long as asked for"
            )
        wanted = min(
            max(lacking, lacking * proposed // (count - lacking + 1), barren), MAX_PROPOSALS
        )
        counts = rng.multinomial(wanted, masses / masses.sum()).tolist()
        seeds = rng.integers(2**63, size=len(counts)).tolist()
        answers = ask([Order(k, n, lacking, seeds[k], drawn[k]) for k, n in enumerate(counts) if n])
        before, proposed = lacking, proposed + wanted
        for part in _first(answers, lacking):
            parts.append(part)
            lacking -= len(part)
            if not replace:
                drawn[part.source[0]] += part.ids.reshape(len(part), -1)[:, 0].tolist()
        barren = 0 if lacking < before else barren + wanted
    return Drawn(parts, masses.sum(), min(g.least for g in gauges if g.mass))


def _first(answers: list[Answer], count: int) -> list[Batch]:
    """The `count` rows that were proposed first, over all stores."""
    owners = np.repeat(np.arange(len(answers)), [len(times) for times, _ in answers])
    order = np.argsort(np.concatenate([times for times, _ in answers]), kind="stable")
    kept = np.bincount(owners[order[:count]], minlength=len(answers)).tolist()
    return [
        mapped(b, itemgetter(slice(n))) for (_, b), n in zip(answers, kept, strict=True) if b and n
    ]


def _concatenated(parts: list[Array | Coded]) -> Array:
    """Fresh pages would cost several times the copy."""
    shape, at = (sum(map(len, parts)), *parts[0].shape[1:]), 0
    whole = kernel.recycled(shape, np.result_type(*(part.dtype for part in parts)))
    for part in parts:
        place, at = whole[at : at + len(part)], at + len(part)
        if isinstance(part, Coded):
            part.write_to(place)
        else:
            place[...] = part
    return whole
