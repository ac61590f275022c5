"""Sampling across shards. Ray's calls cost more than the rows, so one draw can serve several."""

import threading
from collections import deque
from contextlib import suppress

import numpy as np

from mmreplay import pooling
from mmreplay.batch import Batch
from mmreplay.integrations._ray.client import Client
from mmreplay.integrations._ray.reading import to_global
from mmreplay.sampling.requests import Request


class _ShardLost(Exception):
    pass


class Stock:
    """The batches that one handle has drawn ahead, still coded."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._ready: deque[tuple[Request, pooling.Drawn]] = deque()
        self._last: Request | None = None

    def sample(self, request: Request, rng: "np.random.Generator", may_prefetch: bool) -> Batch:
        settings, count = self._client.settings, len(self._client.links)
        batches = 1 + settings.prefetch * (may_prefetch and request.replace)
        if settings.limit:
            batches = min(batches, settings.limit._batches_at_once(request.count))
        last, self._last = self._last, request
        if batches > 1 and last and last.draws_like(request):  # so none is drawn in vain
            with self._lock:  # the batches of a draw share their excerpts
                if not self._ready or not self._ready[0][0].draws_like(request):
                    shares = _draw(self._client, request, batches, rng).dealt(batches, rng)
                    self._ready = deque((request, drawn) for drawn in shares)
                batch = self._ready.popleft()[1].batch(request, settings.sampler)
        else:
            batch = _draw(self._client, request, 1, rng).batch(request, settings.sampler)
        batch.ids = to_global(batch.ids, batch.source, count)
        return batch

    def drop(self) -> None:
        with self._lock:
            self._ready.clear()


def _draw(
    client: Client, request: Request, batches: int, rng: "np.random.Generator"
) -> pooling.Drawn:
    patience, limit, count = client.patience(), client.settings.limit, len(client.links)
    rows = unpaid = batches * request.count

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
        why = limit and client.counts(limit, statuses).why_not_sample(rows)
        gauges = [
            (k in statuses and statuses[k].gauge) or pooling.Gauge(0, 0) for k in range(count)
        ]
        if len(statuses) < count and not any(gauge.mass for gauge in gauges):
            why = "the shards that answer have nothing to draw"
        if not why:
            with suppress(_ShardLost):
                return pooling.draw(gauges, ask, rows, request.replace, rng)
        patience.wait(why or "shards keep failing during the draw")
