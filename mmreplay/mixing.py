"""Drawing one batch from several stores, such as an offline dataset and the online replay."""

import copy
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from mmreplay import kernel, lifetime, pooling
from mmreplay._util import state
from mmreplay._util.system import explained
from mmreplay._util.tree import leaves
from mmreplay._util.values import Array, absolute_path, as_array, as_ids, real_number, whole_number
from mmreplay.batch import Batch, first_ids, joined
from mmreplay.errors import ArgumentError, CastError, EmptyError, NotFoundError
from mmreplay.replay import Replay, open_reader
from mmreplay.sampling import priorities as priority_values
from mmreplay.sampling import samplers
from mmreplay.sampling.requests import Request
from mmreplay.sampling.samplers import Prioritized, Sampler, Uniform
from mmreplay.storage.claim import has_store
from mmreplay.verbs import Sampling


def mix(
    replays: Iterable[Replay] | str | os.PathLike[str],
    shares: Any = None,
    *,
    sampler: Sampler | None = None,
    seed: Any = None,
    refresh_every: float | None = 0.1,
) -> "Mix":
    """Samples several stores together: in fixed `shares` of each batch, or by their sizes.

    Given a folder, it samples the stores in it exactly as one, with `sampler` and `seed`. A draw
    first looks for new stores and commits if `refresh_every` seconds have passed.
    """
    if isinstance(replays, str | os.PathLike):
        if shares is not None:
            raise ArgumentError("shares: the stores of a folder come and go; pass a list of them")
        return _FolderMix(absolute_path(replays), sampler or Uniform(), seed, refresh_every)
    if sampler is not None or seed is not None:
        raise ArgumentError("sampler and seed are for a folder; open stores have their own")
    return _ListMix(replays, shares)


class Mix(Sampling):
    """A batch's rows are grouped by store, and `Batch.source` is each one's index in `replays`."""

    replays: tuple[Replay, ...]

    def __init__(self, replays: tuple[Replay, ...]) -> None:
        self.replays = replays
        self._checked: list[object] = []
        self._shared_extras: list[str] = []
        self._check_schemas()

    def __len__(self) -> int:
        return sum(map(len, self.replays))

    def refresh(self) -> bool:
        """Moves each reader to its newest commit, and says whether any moved."""
        return any([replay.refresh() for replay in self.replays])

    def update_priorities(self, ids: Any, priorities: Any, *, source: Any = None) -> None:
        """Sends each priority to its row's store. Rows of uniform stores are skipped.

        `ids` is a batch of this mix (a window counts by its first id), or ids with their `source`.
        """
        if isinstance(ids, Batch):
            ids, source = first_ids(ids, is_for_mix=True), ids.source
        if source is None:
            raise ArgumentError("source: ids do not tell their store; pass a batch of the mix")
        ids, source = as_ids(ids), as_ids(source, "source")
        if source.shape != ids.shape or ((source < 0) | (source >= len(self.replays))).any():
            raise ArgumentError(f"source: expected an index below {len(self.replays)} for each id")
        values = priority_values.checked(priorities, ids.shape, "priorities").reshape(ids.shape)
        routes = [
            (replay, source == index)
            for index, replay in enumerate(self.replays)
            if isinstance(replay.sampler, Prioritized)
        ]
        if not routes:
            raise ArgumentError("update_priorities: no store of this mix is prioritized")
        for replay, rows in routes:
            replay._handle.store.log.require_known(ids[rows])
        for replay, rows in routes:
            replay.update_priorities(ids[rows], values[rows])

    def _drop_unshared(self, part: Batch) -> None:
        if part.extras is not None:
            part.extras = {k: part.extras[k] for k in self._shared_extras if k in part.extras}

    def _check_schemas(self) -> None:
        """Extras that some store lacks are left out; all else must agree."""
        columns = [replay._handle.store.columns for replay in self.replays]
        if columns == self._checked:
            return
        known = [(r.path, c.schema) for r, c in zip(self.replays, columns, strict=True) if c.schema]
        extras: list[Any] = [schema["extras"] for _, schema in known]
        shared = [key for key in extras[0] if all(key in e for e in extras)] if known else []
        outlines = [
            _outline(schema | {"extras": {key: own[key] for key in shared}})
            for (_, schema), own in zip(known, extras, strict=True)
        ]
        for (path, _), outline in zip(known, outlines, strict=True):
            for name in sorted(outline.keys() | outlines[0].keys()):
                if outline.get(name) != outlines[0].get(name):
                    raise ArgumentError(
                        f"cannot mix: {name} is {outlines[0].get(name, 'absent')} in "
                        f"{known[0][0]}, and {outline.get(name, 'absent')} in {path}"
                    )
        self._checked, self._shared_extras = list(columns), shared


class _ListMix(Mix):
    """Each store draws with its own sampler and generator; the first one's deals out the rows."""

    def __init__(self, replays: Iterable[Replay], shares: Any) -> None:
        given = tuple(replays) if isinstance(replays, Iterable) else ()
        if not given or not all(isinstance(replay, Replay) for replay in given):
            raise CastError(f"replays: expected a list of open stores, got {replays!r}")
        self._shares = None if shares is None else _checked_shares(shares, len(given))
        super().__init__(given)

    def _draw(self, request: Request, rng: Any) -> Batch:
        whole_number(request.count, "batch_size", 1)
        rng = None if rng is None else state.as_generator(rng)
        sizes = np.array([len(replay) for replay in self.replays])
        self._check_schemas()
        if not sizes.any():
            raise EmptyError("cannot sample: every store of the mix is empty")
        shares = sizes / sizes.sum() if self._shares is None else self._shares
        for replay, share, size in zip(self.replays, shares, sizes, strict=True):
            if share and not size:
                raise EmptyError(f"cannot sample: {replay.path} is empty, and has a share")

        def draw(replay: Replay, rows: int) -> Batch:
            own = copy.copy(request)
            own.count = rows
            return replay._draw(own, rng)

        generators = [replay._handle.rng for replay in self.replays] if rng is None else [rng]
        before = [generator.bit_generator.state for generator in generators]
        try:
            parts, shares = self._parts(request, shares, generators[0], draw)
        except BaseException:
            for generator, saved in zip(generators, before, strict=True):
                generator.bit_generator.state = saved
            raise
        for part in parts:
            if part.probabilities is None:
                part.probabilities = 1 / sizes[part.source]
            self._drop_unshared(part)
            part.weights = None
        batch: Batch = joined(parts)
        self._weigh(batch, sizes, shares, request.beta)
        return batch

    def _parts(
        self,
        request: Request,
        shares: Array,
        rng: "np.random.Generator",
        draw: Callable[..., Batch],
    ) -> tuple[list[Batch], Array]:
        """By size, a store that cannot give its rows yet is left out, and the shares say so."""
        with self.replays[0]._handle.lock:
            counts, parts = self._counts(request, shares, rng), []
        for index in np.flatnonzero(counts).tolist():
            try:
                parts.append(draw(self.replays[index], int(counts[index])))
            except EmptyError as error:
                others = np.where(np.arange(len(shares)) == index, 0, shares)
                if self._shares is not None or not others.any():
                    raise EmptyError(f"{self.replays[index].path}: {error}") from None
                return self._parts(request, others / others.sum(), rng, draw)
            parts[-1].source = np.full(counts[index], index)
        return parts, shares

    def _counts(self, request: Request, shares: Array, rng: "np.random.Generator") -> Array:
        count = request.count
        if self._shares is None and not request.replace:
            sizes = np.where(shares > 0, [len(replay) for replay in self.replays], 0)
            if sizes.sum() < count:
                raise EmptyError(f"cannot draw {count} distinct transitions from {sizes.sum()}")
            return rng.multivariate_hypergeometric(sizes, count)
        if self._shares is None:
            return rng.multinomial(count, shares)
        # Each store gets its share rounded down or up, and exactly its share on average.
        ends = np.minimum(np.floor(np.round(np.cumsum(shares) * count, 9) + rng.random()), count)
        counts: Array = np.diff(ends.astype(np.int64), prepend=0)
        return counts

    def _weigh(self, batch: Batch, sizes: Array, shares: Array, beta: float) -> None:
        """Weights undo the priorities within each store, on one scale. They leave the shares be."""
        used = [replay for replay, share in zip(self.replays, shares, strict=True) if share]
        samplers = [r.sampler for r in used if isinstance(r.sampler, Prioritized)]
        if not samplers:
            batch.probabilities = None
            return
        relative = batch.probabilities * sizes[batch.source]
        least = relative.min()
        if any(sampler.normalize == "buffer" for sampler in samplers):
            for handle in (replay._handle for replay in used):
                with handle.lock:
                    least = min(least, handle.selector.least_relative_probability(handle.store))
        batch.weights = ((least / relative) ** beta).astype(np.float32)
        batch.probabilities *= shares[batch.source]


class _FolderMix(Mix):
    """Holds a reader of each store. A store keeps its place in `replays`, and so its `source`."""

    def __init__(self, path: str, sampler: Sampler, seed: Any, interval: float | None) -> None:
        super().__init__(())
        self.lock = kernel.Mutex()
        self.forks = 0
        self._path = path
        self._rng = state.new_generator(seed)
        self._sampler = pooling.require_poolable(samplers.checked(sampler))
        self._interval = np.inf if interval is None else real_number(interval, "refresh_every", 0)
        self._names: set[str] = set()
        if has_store(path) or os.path.isfile(path):
            raise ArgumentError(f"replays: expected a folder of stores, and {path} is not one")
        self.refresh()
        lifetime.register(self)

    def enter_child(self) -> None:
        self._rng = state.child_generator(self._rng, self.forks)

    def exit_process(self) -> None:
        """Readers have nothing to commit."""

    def __len__(self) -> int:
        self._refresh_if_due()
        return super().__len__()

    def refresh(self) -> bool:
        """Finds new stores and commits, and says whether there were any."""
        with self.lock, explained(f"list {self._path}"):
            self._share_highest()
            self._due, moved = time.monotonic() + self._interval, False
            for replay in self.replays:
                with suppress(NotFoundError):  # a store that was removed stays as it was last seen
                    moved |= replay.refresh()
            names = set(os.listdir(self._path)) if os.path.exists(self._path) else set()
            for name in sorted(names - self._names):
                if not name.startswith(".") and has_store(path := os.path.join(self._path, name)):
                    replays = (*self.replays, open_reader(path, 4, None, self._sampler))
                    # One statement, or an interrupt could let a store be added twice.
                    self.replays, self._names = replays, self._names | {name}
                    moved = True
            self._share_highest()
            return moved

    def _refresh_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.refresh()

    def _share_highest(self) -> None:
        """New rows of any store get the highest priority that any has seen."""
        if isinstance(self._sampler, Prioritized) and self.replays:
            handles = [replay._handle for replay in self.replays]
            highest = max(handle.selector.priorities.highest for handle in handles)
            for handle in handles:
                with handle.lock:
                    handle.selector.priorities.raise_highest(handle.store, highest)

    def _draw(self, request: Request, rng: Any) -> Batch:
        def ask(orders: list[pooling.Order]) -> list[pooling.Answer]:
            answers = [pooling.propose(self.replays[o.store], request, o) for o in orders]
            for batch in filter(None, (batch for _, batch in answers)):
                self._drop_unshared(batch)
            return answers

        with self.lock:
            self._refresh_if_due()
            self._check_schemas()
            gauges = [pooling.gauge(replay, request) for replay in self.replays]
            rng = self._rng if rng is None else state.as_generator(rng)
            drawn = pooling.draw(gauges, ask, request.count, request.replace, rng)
            return drawn.batch(request, self._sampler)


def _outline(schema: Any) -> dict[str, str]:
    return {leaf.name: f"{leaf.dtype} {leaf.shape}" for leaf in leaves(schema)}


def _checked_shares(shares: Any, count: int) -> Array:
    array = as_array(shares, "shares")
    if array.shape != (count,):
        raise ArgumentError(f"shares: expected one for each of {count} stores, got {shares!r}")
    array = np.array([real_number(share, "shares", 0) for share in array])
    if not array.any():
        raise ArgumentError("shares: expected one above zero")
    normalized: Array = array / array.sum()
    return normalized
