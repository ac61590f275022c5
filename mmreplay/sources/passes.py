"""Epochs: passes over the rows of any source."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from mmreplay._util.values import Ids
from mmreplay.batch import Batch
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

    def named(places: Ids) -> tuple[Ids, Ids | None]:
        return source._name(*rows_at(ranges, places))

    def eligible(places: Ids) -> Ids:
        kept: Ids = places[source._route(partial(Table.eligible, request=request), *named(places))]
        return kept

    waiting = np.empty(0, np.int64)
    for places in chain(epochs.shares(order, request.count, options.part), [None]):
        if places is not None:
            waiting = np.append(waiting, eligible(places))
        while len(waiting) >= (options.least if places is None else request.count):
            try:
                batch = source._get(request, *named(waiting[: request.count]))
            except NotHeldError:
                before = len(waiting)
                waiting = eligible(waiting)
                if len(waiting) == before:
                    raise
            else:
                waiting = waiting[request.count :]
                yield batch
