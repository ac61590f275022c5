"""Sampling across shards. Ray's calls cost more than the rows, so one draw can serve several."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mmreplay import pooling
from mmreplay.batch import Batch
from mmreplay.integrations._ray.client import Client
from mmreplay.integrations._ray.reading import to_global
from mmreplay.sampling.requests import Request

STALE_SECONDS = 10.0


class _ShardLost(Exception):
    pass


class _Stocked(NamedTuple):
    request: Request
    drawn: pooling.Drawn
    time: float
    era: tuple[int, ...]


class Stock:
    """The batches that one handle has drawn ahead, still coded."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._ready: deque[_Stocked] = deque()
        self._last: Request | None = None
        self._drops = 0

    def sample(self, request: Request, rng: "np.random.Generator", may_prefetch: bool) -> Batch:
        settings, count = self._client.settings, len(self._client.links)
        may_prefetch = may_prefetch and request.replace
        if (batch := self._take(request) if may_prefetch else None) is None:
            repeats = may_prefetch and self._last is not None and self._last.draws_like(request)
            drops, more = self._drops, settings.prefetch if repeats and not self._ready else 0
            first, *others = _draw(self._client, request, 1 + more, rng)
            batch, era = first.batch(request, settings.sampler), (drops, *self._lives())
            self._ready += [_Stocked(request, drawn, time.monotonic(), era) for drawn in others]
        self._last = request
        batch.ids, batch.source = to_global(batch.ids, batch.source, count), None
        return batch

    def drop(self) -> None:
        self._drops += 1

    def _lives(self) -> list[int]:
        """After a restart, an id may mean another transition."""
        return [link.life for link in self._client.links]

    def _take(self, request: Request) -> Batch | None:
        with self._lock:  # the batches of a draw share their excerpts
            ready, oldest = self._ready, time.monotonic() - STALE_SECONDS
            while ready and (
                ready[0].time < oldest or ready[0].era != (self._drops, *self._lives())
            ):
                ready.popleft()
            if not ready or not ready[0].request.draws_like(request):
                return None
            try:
                return ready.popleft().drawn.batch(request, self._client.settings.sampler)
            except BaseException:
                self.drop()  # an excerpt may be left half decoded
                raise


def _draw(
    client: Client, request: Request, most: int, rng: "np.random.Generator"
) -> list[pooling.Drawn]:
    """One batch, and up to `most` in all as far as the rate limit allows."""
    patience, limit, count = client.patience(), client.settings.limit, len(client.links)
    unpaid = charged = 0

    def ask(orders: list[pooling.Order]) -> list[pooling.Answer]:
        nonlocal unpaid
        calls = {}
        for order in orders:
            calls[order.store] = request, order, min(order.proposals, unpaid)
            unpaid -= calls[order.store][2]
        answers = client.answers("propose", calls)
        if len(answers) < len(calls):
            raise _ShardLost
        return list(answers.values())

    while True:
        statuses = client.statuses(patience, request)
        counts = limit and client.counts(limit, statuses)
        why = counts and counts.why_not_sample(request.count)
        gauges = [
            (k in statuses and statuses[k].gauge) or pooling.Gauge(0, 0) for k in range(count)
        ]
        if len(statuses) < count and not any(gauge.mass for gauge in gauges):
            why = "the shards that answer have nothing to draw"
        if not why:
            batches = counts.batches(request.count, most) if counts else most
            unpaid += max(batches - charged, 0) * request.count
            charged = max(batches, charged)
            with suppress(_ShardLost):
                drawn = pooling.draw(gauges, ask, batches * request.count, request.replace, rng)
                return drawn.dealt(batches, rng) if batches > 1 else [drawn]
        patience.wait(why or "shards keep failing during the draw")
