"""Drawing one batch from several stores, such as an offline dataset and the online replay."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from mmreplay import state
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError, CastError, EmptyError
from mmreplay.replay import Replay
from mmreplay.sampling import priorities as priority_values
from mmreplay.sampling.samplers import Prioritized
from mmreplay.schema import leaves
from mmreplay.values import Array, as_array, as_ids, real_number, whole_number


def mix(replays: Iterable[Replay], shares: Any = None) -> "Mix":
    """Samples several stores as one: in fixed `shares` of each batch, or by their sizes."""
    return Mix(replays, shares)


class Mix:
    """A batch's rows are grouped by store, and `Batch.source` is each one's index in `replays`.

    It has no state of its own: each store draws with its own sampler and generator, and the first
    store's generator settles how many rows each gives.
    """

    def __init__(self, replays: Iterable[Replay], shares: Any = None) -> None:
        self.replays = tuple(replays) if isinstance(replays, Iterable) else ()
        if not self.replays or not all(isinstance(replay, Replay) for replay in self.replays):
            raise CastError(f"replays: expected a list of open stores, got {replays!r}")
        self._shares = None if shares is None else _checked_shares(shares, len(self.replays))
        self._checked: list[object] = []
        self._shared_extras: list[str] = []
        self._check_schemas()

    def __len__(self) -> int:
        return sum(map(len, self.replays))

    def refresh(self) -> bool:
        """Moves each reader to its newest commit, and says whether any moved."""
        return any([replay.refresh() for replay in self.replays])

    def sample(
        self, batch_size: int, *, beta: float = 0.4, rng: Any = None, **options: Any
    ) -> Batch:
        """As `Replay.sample`."""
        return self._draw(batch_size, beta, rng, lambda r, n, **own: r.sample(n, **own, **options))

    def sample_sequences(
        self, batch_size: int, length: int, *, beta: float = 0.4, rng: Any = None, **options: Any
    ) -> Batch:
        """As `Replay.sample_sequences`."""
        return self._draw(
            batch_size,
            beta,
            rng,
            lambda r, n, **own: r.sample_sequences(n, length, **own, **options),
        )

    def update_priorities(self, ids: Any, priorities: Any, source: Any = None) -> None:
        """Sends each priority to its row's store. Rows of uniform stores are skipped.

        `ids` is a batch of this mix (a window counts by its first id), or ids with their `source`.
        """
        if isinstance(ids, Batch):
            ids, source = ids.ids if ids.mask is None else ids.ids[:, 0], ids.source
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

    def _draw(self, batch_size: Any, beta: Any, rng: Any, draw: Callable[..., Batch]) -> Batch:
        count, beta = whole_number(batch_size, "batch_size", 1, 2**31), real_number(beta, "beta", 0)
        rng = None if rng is None else state.as_generator(rng)
        sizes = np.array([len(replay) for replay in self.replays])
        self._check_schemas()
        if not sizes.any():
            raise EmptyError("cannot sample: every store of the mix is empty")
        shares = sizes / sizes.sum() if self._shares is None else self._shares
        for replay, share, size in zip(self.replays, shares, sizes, strict=True):
            if share and not size:
                raise EmptyError(f"cannot sample: {replay.path} is empty, and has a share")
        generators = [replay._handle.rng for replay in self.replays] if rng is None else [rng]
        before = [generator.bit_generator.state for generator in generators]
        try:
            parts, shares = self._parts(
                count, shares, generators[0], partial(draw, beta=beta, rng=rng)
            )
        except Exception:
            for generator, saved in zip(generators, before, strict=True):
                generator.bit_generator.state = saved
            raise
        for part in parts:
            if part.probabilities is None:
                part.probabilities = 1 / sizes[part.source]
            if part.extras is not None:
                part.extras = {k: part.extras[k] for k in self._shared_extras if k in part.extras}
            part.weights = None
        batch = Batch(
            *(_join([getattr(p, f.name) for p in parts]) for f in dataclasses.fields(Batch))
        )
        self._weigh(batch, sizes, shares, beta)
        return batch

    def _parts(
        self, count: int, shares: Array, rng: "np.random.Generator", draw: Callable[..., Batch]
    ) -> tuple[list[Batch], Array]:
        """By size, a store that cannot give its rows yet is left out, and the shares say so."""
        with self.replays[0]._handle.lock:
            counts, parts = self._counts(count, shares, rng), []
        for index in np.flatnonzero(counts).tolist():
            try:
                parts.append(draw(self.replays[index], int(counts[index])))
            except EmptyError as error:
                others = np.where(np.arange(len(shares)) == index, 0, shares)
                if self._shares is not None or not others.any():
                    raise EmptyError(f"{self.replays[index].path}: {error}") from None
                return self._parts(count, others / others.sum(), rng, draw)
            parts[-1].source = np.full(counts[index], index)
        return parts, shares

    def _counts(self, count: int, shares: Array, rng: "np.random.Generator") -> Array:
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


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _join([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_join(list(group)) for group in zip(*parts, strict=True))
    return parts[0] if parts[0] is None or len(parts) == 1 else np.concatenate(parts)
