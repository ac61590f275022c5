"""The Ray actor that owns one store, and applies each writer's messages exactly once."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmreplay import opening, pooling, updates
from mmreplay._util.tree import leaves
from mmreplay._util.values import Array, Ids
from mmreplay.errors import ArgumentError, LockedError, StorageError
from mmreplay.integrations._ray.parcels import Parcel
from mmreplay.replay import Replay
from mmreplay.sampling.requests import Request
from mmreplay.storage.columns import Columns
from mmreplay.storage.header import Header
from mmreplay.storage.writer import Writer

MAX_WRITERS = 16_384  # that are remembered


class Update(NamedTuple):
    """New priorities, or a dict of extras. `life` is that of the shard when the ids were drawn."""

    ids: Ids
    values: Array | dict[str, Any]
    life: int

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in leaves((self.ids, self.values)))


@dataclass
class Message:
    writer: str
    number: int  # a writer's messages count from 1
    body: Parcel | Update


@dataclass
class Receipt:
    """The numbers of a writer's last messages that are in the store, and that are committed."""

    applied: int
    durable: int
    refusal: Exception | None = None
    shared_stream: int | None = None


class Status(NamedTuple):
    held: range
    sampled: int
    life: int
    highest: float
    gauge: pooling.Gauge | None


class Shard:
    def __init__(self, path: str, commit_every: float | None, options: dict[str, Any]) -> None:
        self._open = partial(opening.open, path, commit_every=None, **options)
        self._opened: Replay | None = None
        self._users: dict[int, tuple[str, str]] = {}  # by stream, its last two writers
        self.pinned: Replay | None = None
        if commit_every is not None:
            threading.Thread(target=self._keep_committing, args=[commit_every], daemon=True).start()

    def open(self, restore: str | None = None) -> Status:
        self._opened = replay = self._open(restore=restore)
        self._life, self._resumed_at = time.time_ns(), replay.added
        self._notes = replay._handle.notes
        self._applied = OrderedDict[str, int](self._notes.get("writers", ()))
        self._notes["writers"] = self._applied.items()  # committed with the rows
        self._durable = dict(self._applied)
        return self.status()

    @property
    def replay(self) -> Replay:
        """Ray restarts an actor with its first arguments, so a restore is not among those."""
        for last_try in [False] * 50 + [True] if self._opened is None else ():
            with suppress(*(() if last_try else (LockedError,))):
                self.open()
                break
            time.sleep(0.1)  # the process before may still be dying
        assert self._opened is not None
        return self._opened

    def _keep_committing(self, interval: float) -> None:
        while True:
            time.sleep(max(interval, 0.01))
            with suppress(OSError, ValueError):  # a writer's own commit reports it
                if self._opened is not None:
                    self.commit("")

    def commit(self, writer: str) -> Receipt:
        with self.replay._handle.lock:
            self.replay.commit()
            self._durable = dict(self._applied)
            if writer in self._applied:  # it has nothing to send again, so it is forgotten first
                self._applied.move_to_end(writer, last=False)
            return self._receipt(writer)

    def _receipt(self, writer: str) -> Receipt:
        return Receipt(self._applied.get(writer, 0), self._durable.get(writer, 0))

    def deliver(self, message: Message, forgotten: int) -> Receipt:
        """Ignores a message that is not its writer's next. It cannot resend up to `forgotten`."""
        handle, writer = self.replay._handle, message.writer
        with handle.lock:
            self._applied[writer] = max(self._applied.pop(writer, 0), forgotten)
            if len(self._applied) > MAX_WRITERS:
                del self._applied[next(iter(self._applied))]
            refusal = shared = None
            if message.number == self._applied[writer] + 1:
                try:
                    if isinstance(message.body, Parcel):
                        shared = self._store(message.body, writer)
                    else:
                        self._update(message.body)
                except ArgumentError as error:  # sending it again would not help
                    refusal = error
                self._applied[writer] = message.number
            return replace(self._receipt(writer), refusal=refusal, shared_stream=shared)

    def _store(self, parcel: Parcel, sender: str) -> int | None:
        handle, streams = self.replay._handle, set[int]()

        def append(writer: Writer) -> None:
            writer.flush_if_due()  # a full disk is reported here, before any row is stored
            for steps, first, priorities in parcel.unpack():
                streams.update(steps.streams.tolist())
                updates.append_marked(
                    handle.selector, steps, first, priorities, parcel.columns, writer
                )

        if not len(self.replay):
            self._users.clear()
        before = handle.store.log.stop
        try:
            handle.write(append)
        except (StorageError, MemoryError):
            if handle.store.log.stop > before:  # go back to the last commit, as after a kill
                self._opened = None
                handle.close(commit=False)
            raise
        shared = None
        for stream in streams:
            earlier, last = self._users.get(stream, ("", ""))
            if last != sender:
                self._users[stream], shared = (
                    (last, sender),
                    stream if earlier == sender else shared,
                )
        return shared

    def _update(self, update: Update) -> None:
        # Ids that a kill took back have gone to other transitions since.
        known = self.replay.added if update.life in (0, self._life) else self._resumed_at
        ids = np.where(update.ids < known, update.ids, -1)
        if isinstance(update.values, dict):
            self.replay.update_extras(ids, update.values)
        else:
            self.replay.update_priorities(ids, update.values)

    def status(self, request: Request | None = None, highest: float = 0.0) -> Status:
        """`highest` is a priority that another shard has seen, and that new rows here get too."""
        handle = self.replay._handle
        with handle.lock:
            gauge = pooling.gauge(self.replay, request) if request else None
            priorities, sampled = handle.selector.priorities, self._notes.get("sampled", 0)
            if gauge and gauge.mass and highest > priorities.highest:
                priorities.raise_highest(handle.store, highest)
            return Status(self.replay.ids, sampled, self._life, priorities.highest, gauge)

    def propose(self, request: Request, order: pooling.Order, charge: int) -> pooling.Answer:
        """`charge` is what the rate limit counts for this."""
        answer = pooling.propose(self.replay, request, order, coded=True)
        with self.replay._handle.lock:
            self._notes["sampled"] = self._notes.get("sampled", 0) + charge
        return answer

    def agree(self, columns: Columns | None) -> Header:
        """The settings for a writer's packers. The first columns that are offered hold for all."""
        handle = self.replay._handle
        with handle.lock:
            if columns is not None and handle.store.columns.schema is None:
                handle.write(lambda writer: writer.adopt(columns))
                self.commit("")
            header = handle.store.header
            return Header(stack=header.stack, declared=header.declared, columns=header.columns)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.replay, *arguments)

    def pin(self) -> range:
        """Commits, and keeps that commit readable whatever is evicted."""
        with self.replay._handle.lock:
            self.commit("")
            self.pinned = opening.open(self.replay.path, "r")
        return self.pinned.ids

    def call_pinned(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.pinned is None:
            raise StorageError(f"{self.replay.path} restarted during an export; export again")
        return function(self.pinned, *arguments)

    def unpin(self) -> None:
        self.pinned = None

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
