"""One handle's side of the shards: steps that wait to be sent, and who answers."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray

from mmreplay import kernel, updates
from mmreplay._util.tree import map_leaves
from mmreplay._util.values import Array, Ids
from mmreplay.errors import ArgumentError, ClosedError, WaitError, warn
from mmreplay.integrations._ray.cluster import result
from mmreplay.integrations._ray.limiter import Counts, RateLimit
from mmreplay.integrations._ray.link import DOWN, Link, Patience
from mmreplay.integrations._ray.parcels import Packer
from mmreplay.integrations._ray.shard import Status
from mmreplay.sampling import samplers
from mmreplay.sampling.requests import Request
from mmreplay.schema import warn_of_reward_axis
from mmreplay.storage.rows import Steps

PARCEL_ROWS = 256
PARCEL_BYTES = 4 << 20
PARCEL_SECONDS = 0.25
ANSWER_SECONDS = 3.0  # a shard that takes longer is left out of a draw


@dataclass(frozen=True)
class Settings:
    """All that a copy of a handle needs."""

    path: str
    actors: list[Any]
    names: list[str]
    sampler: samplers.Sampler
    limit: RateLimit | None
    timeout: float | None
    prefetch: int


class Client:
    """Callers hold `lock` around whatever writes. It has the members that `Adding` needs."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.lock = settings, kernel.Mutex()
        self.quick: Any = self
        self.closed = False
        self._links = [Link(*pair) for pair in zip(settings.actors, settings.names, strict=True)]
        self._packers: list[Packer] = []
        self._allowed, self._highest = 0, 0.0  # rows until the next parcel; priority of any shard
        self._timer: threading.Timer | None = None
        self._silent: dict[int, Any] = {}  # the shards left out, each with a call not yet answered

    @property
    def links(self) -> list[Link]:
        if self.closed:
            raise ClosedError(f"this handle of {self.settings.path} has been closed")
        return self._links

    def patience(self) -> Patience:
        return Patience(self.settings.timeout)

    def add(self, *step: Any) -> bool:
        """As the kernel's."""
        stream, first = step[6], step[8]
        if self._allowed <= 0 or type(stream) is not int or not self._timer:
            return False
        packer = self._packers[stream % len(self._packers)]
        if first is not None or not packer.appender.add(*step):
            return False
        packer.first.append(-1)
        packer.priorities.append(math.nan)
        self._allowed -= 1
        return True

    def add_batch(self, *_: Any) -> bool:
        return False

    def append(self, steps: Steps, priority: Any) -> None:
        patience, count = self.patience(), len(self.links)
        with self.lock:
            if not self._packers:
                header = self.links[0].call(patience, "agree", None)
                rows, columns = Packer(header).lay_out(steps)
                if not len(rows.chosen):
                    return
                if header.columns.schema is None:
                    warn_of_reward_axis(header.declared, columns.schema)
                header = self.links[0].call(patience, "agree", columns)
                self._packers = [Packer(replace(header)) for _ in range(count)]
        rows, _ = self._packers[0].lay_out(steps)
        priorities = np.full(len(rows.flags), np.nan, np.float32)
        if priority is not None:
            samplers.prioritized(self.settings.sampler, "priority")
            priorities[rows.chosen] = updates.priorities_of(priority, steps, rows)
        if self._allowed <= 0 or any(p.appender.pending_size > PARCEL_BYTES for p in self._packers):
            self._allowed = 0
            self.send(patience)
            self._allowed = self._credit(patience)
        homes = rows.streams[rows.chosen] % count
        with self.lock:
            for home in set(homes.tolist()):
                own = replace(rows, chosen=rows.chosen[homes == home])
                self._packers[home].put(own, priorities)
                self._packers[home].hint_at_streams()
            self._allowed -= len(homes)
            self._set_timer()

    def update(self, ids: Ids, values: Any) -> None:
        """Priorities, which a shard that is down misses; or a dict of extras."""
        patience, count = self.patience(), len(self.links)
        with self.lock:
            for k, link in enumerate(self.links):
                own = (ids >= 0) & (ids % count == k)
                if own.any() and (isinstance(values, dict) or self.has_room(k)):
                    link.make_room(patience)
                    link.update(ids[own] // count, _rows(values, own), self.settings.prefetch)
            if self.settings.prefetch:
                self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(PARCEL_SECONDS, self._send_leftovers)
            self._timer.daemon = True
            self._timer.start()

    def _credit(self, patience: Patience) -> int:
        """Waits for the rate limit, without the lock: a sampling thread needs that."""
        limit = self.settings.limit
        while limit and limit.samples_per_insert:
            counts = self.counts(limit, self.statuses(patience))
            if counts.inserts():
                return min(counts.inserts(), PARCEL_ROWS)
            patience.wait(counts.why_not_insert())
        return PARCEL_ROWS * len(self.links)

    def _send_leftovers(self) -> None:
        with self.lock:
            self._timer, self._allowed = None, 0  # so the next write sets another timer
            if not self.closed and ray.is_initialized():
                self.send(None)

    def send(self, patience: Patience | None, skipped: Iterable[int] = ()) -> None:
        """Sends what waits. Without `patience`, it does not wait for room."""
        with self.lock:
            for link in self.links:
                link.post_priorities()
            for home, (packer, link) in enumerate(zip(self._packers, self.links, strict=False)):
                if packer.first and home not in skipped:
                    if patience:
                        link.make_room(patience)
                    link.post(packer.take())

    def settle(self, patience: Patience) -> None:
        """Returns when all that this handle has written is in the stores."""
        with self.lock:
            self.send(patience)
            for link in self.links:
                link.drain(patience)

    def commit(self, patience: Patience) -> None:
        """A shard that fails does not keep the others from committing."""
        errors: list[Exception] = []
        with self.lock:
            self.send(None)
            for link, begun in [(link, link.begin_commit()) for link in self.links]:
                for _ in range(2):  # a refusal of one message is raised once, and the rest go on
                    try:
                        link.commit(patience, begun)
                        break
                    except Exception as error:
                        errors.append(error)
        if errors:
            raise errors[0]

    def each(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Calls these shards at once, after this handle's writes, and waits out any restart."""
        patience, links = self.patience(), self.links
        self.settle(patience)
        begun = {
            k: getattr(links[k].actor, method).remote(*given) for k, given in arguments.items()
        }
        return {k: links[k].call(patience, method, *arguments[k], begun=begun[k]) for k in begun}

    def answers(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Likewise, but leaves out the shards that are down."""
        links, found = self.links, {}
        begun = {
            k: getattr(links[k].actor, method).remote(*given) for k, given in arguments.items()
        }
        wait = ANSWER_SECONDS if method == "status" and len(begun) > 1 else self.patience().left
        for k, reference in begun.items():
            try:
                found[k] = result(reference, None if wait is None else max(wait, ANSWER_SECONDS))
            except DOWN:
                self._leave_out(k)
        return found

    def statuses(self, patience: Patience, request: Request | None = None) -> dict[int, Status]:
        """Of the shards that answer, and of one at least. They count this handle's own writes."""
        while True:
            for k in list(self._silent):
                self._listen_for(k)
            # Ray keeps one caller's calls in order. A thread that has the lock may wait for this.
            if self.lock.enter_if_free():
                try:
                    self.send(None, [k for k in range(len(self.links)) if not self.has_room(k)])
                finally:
                    self.lock.__exit__()
            asked = {
                k: (request, self._highest) for k in range(len(self.links)) if k not in self._silent
            }
            found: dict[int, Status] = self.answers("status", asked)
            for k, status in found.items():
                self.links[k].heard(status.life)
                self._highest = max(self._highest, status.highest)
            if found:
                return found
            patience.wait(f"no shard of {self.settings.path} answers")

    def has_room(self, shard: int) -> bool:
        """Makes room for one more message, or leaves the shard out."""
        self._listen_for(shard)
        if shard not in self._silent:
            try:
                self.links[shard].make_room(Patience(0))
            except WaitError:
                self._leave_out(shard)
        return shard not in self._silent

    def _listen_for(self, shard: int) -> None:
        try:
            if probe := self._silent.get(shard):
                result(probe, 0)
                self._silent.pop(shard, None)
        except DOWN as error:
            if not isinstance(error, TimeoutError):
                self._silent[shard] = self.links[shard].actor.status.remote()

    def _leave_out(self, shard: int) -> None:
        self._silent[shard] = self.links[shard].actor.status.remote()
        if len(self.links) > 1:
            warn(f"{self.links[shard].name} does not answer; going on with the other shards")

    def close(self) -> None:
        self.closed, self._allowed = True, 0

    def counts(self, limit: RateLimit, statuses: dict[int, Status]) -> Counts:
        return Counts(limit, statuses.values(), len(statuses) / len(self.links))


def _rows(values: Any, own: Array) -> Any:
    def select(array: Array) -> Array:
        if array.shape[: own.ndim] != own.shape:
            raise ArgumentError(f"values: expected {own.shape} of them, got shape {array.shape}")
        chosen: Array = array[own]
        return chosen

    return map_leaves(values, select)
