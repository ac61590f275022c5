"""A replay in shards on a Ray cluster. Each shard is an ordinary store, owned by one actor."""

import atexit
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from operator import attrgetter
from typing import Any, Self, Unpack

import numpy as np

from mmreplay import pooling
from mmreplay._util import state
from mmreplay._util.staging import require_vacant
from mmreplay._util.tree import map_leaves
from mmreplay._util.values import (
    Array,
    Ids,
    absolute_path,
    as_array,
    as_ids,
    broadcast_ids,
    real_number,
    true_or_false,
    whole_number,
)
from mmreplay.batch import Batch, first_ids
from mmreplay.errors import ArgumentError, CastError, EmptyError, needs
from mmreplay.replay import Replay
from mmreplay.sampling import priorities as priority_values
from mmreplay.sampling import samplers
from mmreplay.sampling.episodes import Episode, episodes
from mmreplay.sampling.options import ViewOptions
from mmreplay.sampling.requests import Request
from mmreplay.sampling.runs import runs_of
from mmreplay.verbs import Adding, Sampling

with needs("mmreplay[ray]"):
    import ray

from mmreplay.integrations._ray import cluster, reading
from mmreplay.integrations._ray.client import Client, Settings
from mmreplay.integrations._ray.drawing import Stock
from mmreplay.integrations._ray.limiter import RateLimit
from mmreplay.integrations._ray.shard import Shard

__all__ = ["RateLimit", "ShardedReplay"]


class ShardedReplay(Adding, Sampling):
    """Creates or resumes `shards` stores under `path`, each on the disk of one node.

    Stream s goes to shard `s % shards`, and each holds an equal part of `capacity`. New shards go
    to `nodes` in turn. A call that has waited `timeout` seconds raises a TimeoutError that says
    why. With `prefetch`, each draw brings so many more batches for the calls that follow. The other
    arguments are those of `mmreplay.open`.

    Pass the object to tasks and actors; each copy is a handle of its own. The shards stop when the
    original is closed.
    """

    _handle: Client

    def __init__(
        self,
        path: str | os.PathLike[str],
        shards: int | None = None,
        *,
        capacity: int | None = None,
        nodes: Sequence[str] | None = None,
        rate_limit: RateLimit | None = None,
        timeout: float | None = 60.0,
        prefetch: int = 0,
        seed: Any = None,
        schema: Mapping[str, Any] | None = None,
        stack: Any = "auto",
        codec: str = "auto",
        sampler: samplers.Sampler | None = None,
        commit_every: float | None = 5.0,
        restore: str | os.PathLike[str] | None = None,
        threads: int = 4,
    ) -> None:
        path, rng = absolute_path(path), state.new_generator(seed)
        source = None if restore is None else absolute_path(restore, "restore")
        shards = None if shards is None else whole_number(shards, "shards", 1, 999)
        capacity = None if capacity is None else whole_number(capacity, "capacity", shards or 1)
        timeout = None if timeout is None else real_number(timeout, "timeout", 0.0)
        interval = None if commit_every is None else real_number(commit_every, "commit_every", 0.0)
        prefetch = whole_number(prefetch, "prefetch", 0, 64)
        sampler = sampler and pooling.require_poolable(samplers.checked(sampler))
        if not isinstance(rate_limit, RateLimit | None):
            raise CastError(f"rate_limit: expected a RateLimit, got {rate_limit!r}")
        if rate_limit and capacity and rate_limit.min_size > capacity:
            raise ArgumentError(f"min_size: {rate_limit.min_size} is over the capacity, {capacity}")

        cluster.connect()
        homes = cluster.place(path, shards, nodes, source)
        names = [cluster.shard_name(k, len(homes)) for k in range(len(homes))]
        options = {"schema": schema, "stack": stack, "codec": codec, "sampler": sampler}
        actors, kind = [], ray.remote(max_restarts=-1)(Shard)
        for k, (home, name) in enumerate(zip(homes, names, strict=True)):
            share = capacity and len(range(k, capacity, len(homes)))
            own = options | {"capacity": share, "threads": threads}
            actors.append(
                kind.options(**cluster.on_node(home)).remote(f"{path}/{name}", interval, own)
            )
        try:
            pairs = zip(actors, names, strict=True)
            cluster.result([a.open.remote(source and f"{source}/{name}") for a, name in pairs])
            sampler = cluster.result(actors[0].call.remote(attrgetter("sampler")))
        except BaseException:
            for actor in actors:
                ray.kill(actor)
            raise
        self._attach(Settings(path, actors, names, sampler, rate_limit, timeout, prefetch), rng)
        self._is_original = True
        atexit.register(self._close_at_exit)

    def _attach(self, settings: Settings, rng: "np.random.Generator") -> None:
        self._handle, self._rng, self._is_original = Client(settings), rng, False
        self._stock = Stock(self._handle)
        self._metadata: tuple[dict[str, Any], dict[str, Any]] | None = None  # and as fetched

    def __getstate__(self) -> Settings:
        return self._handle.settings

    def __setstate__(self, settings: Settings) -> None:
        self._attach(settings, state.new_generator(None))

    def _draw(self, request: Request, rng: Any) -> Batch:
        generator = self._rng if rng is None else state.as_generator(rng)
        return self._stock.sample(request, generator, may_prefetch=rng is None)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """As `Replay`'s, but it does not wait for the shards; one that is down misses its part."""
        samplers.prioritized(self.sampler, "update_priorities")
        ids = as_ids(first_ids(ids))
        values = priority_values.checked(priorities, ids.shape, "priorities")
        self._handle.update(ids, values.reshape(ids.shape))

    def update_extras(self, ids: Any, values: Mapping[str, Any]) -> None:
        """As `Replay`'s. A value that does not fit its extra is reported by a later call."""
        self._handle.update(
            as_ids(ids), map_leaves(dict(values), lambda value: as_array(value, "values"))
        )

    def commit(self) -> None:
        """Returns when all that this handle has written is durable, and all that shards have."""
        try:
            if self._metadata and state.copy_of_metadata(self._metadata[0]) != self._metadata[1]:
                self.metadata = self._metadata[0]
        finally:  # unusable metadata must not cost the rows
            self._handle.commit(self._handle.patience())

    def snapshot(self, dest: str | os.PathLike[str]) -> None:
        """Commits, and has each shard make a snapshot under `dest` on its own node."""
        dest, client = absolute_path(dest, "dest"), self._handle

        def calls(step: Callable[[Replay, str], None]) -> dict[int, tuple[Any, ...]]:
            return {k: (step, f"{dest}/{name}") for k, name in enumerate(client.settings.names)}

        self.commit()
        client.each("call", calls(lambda _, path: require_vacant(path)))
        try:
            client.each("call", calls(Replay.snapshot))
        except BaseException:
            client.answers("call", calls(lambda _, path: shutil.rmtree(path, ignore_errors=True)))
            raise

    def clear(self) -> None:
        """Drops every transition, and commits."""
        self._on_all(Replay.clear)
        self._stock.drop()
        self.commit()

    def close(self) -> None:
        """Commits. Closing the original also stops the shards."""
        client = self._handle
        if client.closed:
            return
        with ExitStack() as stack:
            if self._is_original:
                atexit.unregister(self._close_at_exit)
                for actor in client.settings.actors:
                    stack.callback(ray.kill, actor)
            stack.callback(client.close)
            if self._is_original:
                stack.callback(client.answers, "close", dict.fromkeys(range(self.shards), ()))
            self.commit()

    def _close_at_exit(self) -> None:
        if ray.is_initialized():
            self.close()

    def get(self, ids: Any, **view: Unpack[ViewOptions]) -> Batch:
        """As `Replay`'s, like the methods below."""
        batch: Batch = reading.routed_ids(self._handle, as_ids(ids), partial(Replay.get, **view))
        return batch

    def get_sequences(
        self, ids: Any, length: int, *, cross_runs: bool = False, **view: Unpack[ViewOptions]
    ) -> Batch:
        read = partial(Replay.get_sequences, length=length, cross_runs=cross_runs, **view)
        batch: Batch = reading.routed_ids(self._handle, as_ids(ids), read)
        return batch

    def epochs(
        self,
        batch_size: int,
        *,
        passes: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        rng: Any = None,
        full_windows: bool = False,
        **view: Unpack[ViewOptions],
    ) -> Iterator[Batch]:
        count, passes = whole_number(batch_size, "batch_size", 1), whole_number(passes, "passes", 1)
        request = Request(count, True, 0, None, view, full_windows, None)
        generator = self._rng if rng is None else state.as_generator(rng)
        order = generator if true_or_false(shuffle, "shuffle") else None
        least = count if true_or_false(drop_last, "drop_last") else 1
        if not len(self):
            raise EmptyError("cannot make a pass: the shards are empty")

        def batches() -> Iterator[Batch]:
            for _ in range(passes):
                held = self._on_all(attrgetter("ids"))
                yield from reading.one_pass(self._handle, held, request, order, least)

        return batches()

    def episodes(self, *, complete: bool = False) -> list[Episode]:
        def walk(first: int, length: int) -> Ids:
            return self.get_sequences(first, length, fields=()).ids.ravel()

        found = []
        for k, runs in enumerate(self._on_all(lambda replay: runs_of(replay._handle.store))):
            ends = (
                {end: reading.to_global(runs[end], k, self.shards) for end in ("first", "last")}
                if runs
                else {}
            )
            found += episodes(runs and runs | ends, self.get, walk)
        return sorted((e for e in found if e.complete or not complete), key=attrgetter("first_id"))

    def offset(self, ids: Any, k: Any) -> Ids:
        ids, steps = broadcast_ids(as_ids(ids), as_ids(k, "k"))
        found: Ids = reading.routed_ids(self._handle, ids, Replay.offset, steps)
        return found

    def remaining(self, ids: Any) -> Ids:
        counts: Ids = reading.routed(self._handle, as_ids(ids), Replay.remaining)
        return counts

    def column(self, name: str, ids: Any = None) -> Any:
        ids = self.ids if ids is None else as_ids(ids)
        found = reading.routed(self._handle, ids, lambda replay, own: replay.column(name, own))
        return ids if name == "ids" else found

    def priorities(self, ids: Any = None) -> Array:
        ids = self.ids if ids is None else as_ids(ids)
        values: Array = reading.routed(self._handle, ids, Replay.priorities)
        return values

    def stats(self) -> dict[str, Any]:
        """The totals, and under "shards" each shard's own stats, path, node and process."""
        shards = self._on_all(_stats)
        keys = "transitions", "added", "disk_bytes", "uncompressed_bytes"
        totals = {key: sum(shard[key] for shard in shards) for key in keys}
        return totals | {"capacity": self.capacity, "shards": shards}

    def _on_all(self, function: Callable[[Replay], Any]) -> list[Any]:
        return list(
            self._handle.each("call", dict.fromkeys(range(self.shards), (function,))).values()
        )

    def _as_one_store(self, beside: str) -> AbstractContextManager[Replay]:
        """What `export_dataset` reads."""
        return reading.gathered(self._handle, self.metadata, beside)

    @property
    def ids(self) -> Ids:
        """The ids held, in order. Row i of shard k has the id ``i * shards + k``."""
        held = enumerate(self._on_all(attrgetter("ids")))
        return np.sort(
            np.concatenate([reading.to_global(as_ids(own), k, self.shards) for k, own in held])
        )

    @property
    def added(self) -> int:
        return int(sum(self._on_all(attrgetter("added"))))

    @property
    def capacity(self) -> int | None:
        shares = self._on_all(attrgetter("capacity"))
        return None if None in shares else sum(shares)

    @property
    def total_mass(self) -> float:
        return float(sum(self._on_all(attrgetter("total_mass"))))

    @property
    def closed(self) -> bool:
        return self._handle.closed

    @property
    def shards(self) -> int:
        return len(self._handle.settings.actors)

    @property
    def path(self) -> str:
        return self._handle.settings.path

    @property
    def sampler(self) -> samplers.Sampler:
        return self._handle.settings.sampler

    @property
    def metadata(self) -> dict[str, Any]:
        """Kept by the first shard. A handle fetches it once, and commits its own changes."""
        if self._metadata is None:
            found = self._handle.each("call", {0: (attrgetter("metadata"),)})[0]
            self._metadata = found, state.copy_of_metadata(found)
        return self._metadata[0]

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        copy = state.copy_of_metadata(metadata)
        self._handle.each("call", {0: (_set_metadata, copy)})
        self._metadata = metadata, copy

    def __len__(self) -> int:
        return sum(self._on_all(len))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        with suppress(Exception):  # Ray may be gone, and a destructor must not wait for it
            if ray.is_initialized():
                self._handle.send(None)

    def __repr__(self) -> str:
        return f"<ShardedReplay {self.path!r}, {self.shards} shards>"


def _stats(replay: Replay) -> dict[str, Any]:
    node = ray.get_runtime_context().get_node_id()
    return replay.stats() | {"path": replay.path, "node": node, "pid": os.getpid()}


def _set_metadata(replay: Replay, metadata: dict[str, Any]) -> None:
    replay.metadata = metadata
    replay.commit()
