"""Epochs: passes over the rows of any source."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from mmreplay._util.values import Flags, Ids
from mmreplay.batch import Batch, joined
from mmreplay.errors import NotHeldError
from mmreplay.sampling import epochs
from mmreplay.sampling.request import Request
from mmreplay.sources.routing import rows_at
from mmreplay.table import Table

if TYPE_CHECKING:
    from mmreplay.sources.source import Source


@dataclass(frozen=True)
class PassOptions:
    request: Request
    count: int
    shuffle: bool
    least: int  # A last batch with fewer rows is dropped.
    rng: "np.random.Generator | None"
    ranges: list[range] | None  # Each store's ids. None stands for those held when a pass begins.
    part: tuple[int, int]


@dataclass(slots=True)
class _Rows:
    """Rows as the source names them."""

    ids: Ids
    stores: Ids | None

    def part(self, which: slice | Flags) -> "_Rows":
        return _Rows(self.ids[which], None if self.stores is None else self.stores[which])


def batches_of_passes(source: "Source", options: PassOptions) -> Iterator[Batch]:
    with source._read_ahead(sum(map(len, _ranges(source, options)))) as look:
        for _ in range(options.count):
            for batch in _one_pass(source, options):
                look()
                yield batch


def _ranges(source: "Source", options: PassOptions) -> list[range]:
    return source._held() if options.ranges is None else options.ranges


def _one_pass(source: "Source", options: PassOptions) -> Iterator[Batch]:
    """Rows that are evicted before their turn are skipped."""
    request = options.request
    ranges = _ranges(source, options)
    rng, lock = (options.rng, nullcontext()) if options.rng else source._own_generator()
    with lock:
        order = epochs.blocks(sum(map(len, ranges)), rng if options.shuffle else None)

    def eligible(ids: Ids, stores: Ids | None) -> _Rows:
        kept = source._route(partial(Table.eligible, request=request), ids, stores)
        return _Rows(ids, stores).part(kept)

    get = partial(Table.get, request=request)
    waiting = _Rows(*source._name(*rows_at(ranges, np.empty(0, np.int64))))
    for places in chain(epochs.shares(order, request.count, options.part), [None]):
        if places is not None:
            more = eligible(*source._name(*rows_at(ranges, places)))
            waiting = _Rows(*joined([(rows.ids, rows.stores) for rows in (waiting, more)]))
        while len(waiting.ids) >= (options.least if places is None else request.count):
            first = waiting.part(slice(request.count))
            try:
                batch = source._route(get, first.ids, first.stores)
            except NotHeldError:
                before = len(waiting.ids)
                waiting = eligible(waiting.ids, waiting.stores)
                if len(waiting.ids) == before:
                    raise
            else:
                waiting = waiting.part(slice(request.count, None))
                yield batch
