"""The source protocol, and the reading verbs, which are written once on top of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NoReturn, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._util.state import Seed, as_generator
from mmreplay._util.values import (
    Array,
    Ids,
    as_ids,
    broadcast_ids,
    real_number,
    true_or_false,
    whole_number,
)
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError, CastError, EmptyError
from mmreplay.sampling import epochs, queries, runs
from mmreplay.sampling.episodes import Episode, episodes_of
from mmreplay.sampling.options import Sequences, ViewOptions, sequences_of, view_of
from mmreplay.sampling.pending import Job, PendingBatch, PendingJobs
from mmreplay.sampling.request import Request
from mmreplay.sampling.transforms.hindsight import Hindsight
from mmreplay.sources import routing
from mmreplay.sources.gathering import OneTable
from mmreplay.sources.passes import PassOptions, batches_of_passes
from mmreplay.table import Table
from mmreplay.table.fast_draw import FastDraw

Result = TypeVar("Result")
Calls = Mapping[int, Callable[[Table], Result]]  # by the number of the store


class Source(ABC):
    """Some numbered stores, here or elsewhere, that are read as one.

    A source says how to reach its tables, how to draw from them, and how users name their rows.
    In a mix, a row's name is its id and its `source`.
    """

    _fast_draw = FastDraw(None)

    @abstractmethod
    def _store_count(self) -> int: ...

    @abstractmethod
    def _ask(self, calls: Calls[Result]) -> dict[int, Result]:
        """Runs each call on its store's table. The calls can be pickled."""

    @abstractmethod
    def _draw(self, request: Request, rng: "np.random.Generator | None") -> Batch: ...

    @abstractmethod
    def _own_generator(self) -> tuple["np.random.Generator", AbstractContextManager[object]]:
        """The generator, and the lock to hold while using it."""

    @abstractmethod
    def _ranges_of(self, ids: object) -> list[range]:
        """For `epochs(ids=...)`, each store's own ids."""

    @abstractmethod
    def close(self) -> None: ...

    def _begin_draw(
        self, request: Request, rng: "np.random.Generator | None"
    ) -> Batch | Callable[[], Batch]:
        """As `_draw`, but may leave jobs in `request.pending`.

        A source that must copy frames from its stores' batches returns a function that does so.
        """
        request.pending = None
        return self._draw(request, rng)

    def _locate(self, ids: object, source: object) -> tuple[Ids, Ids]:
        """Each row's id in its own store, and that store's number."""
        rows = as_ids(ids)
        return rows, np.zeros(rows.shape, np.int64)

    def _name(self, ids: Ids, stores: Ids) -> tuple[Ids, Ids | None]:
        """The reverse. `ids` may have more axes than `stores`."""
        return ids, None

    def _as_one_table(self, beside: str) -> AbstractContextManager[OneTable]:
        """One commit of all the rows, for an export. It may be a copy, next to `beside`."""
        return nullcontext(OneTable(self._ask_all(Table.frozen)[0], lambda ids: ids))

    def _read_ahead(self, rows: int) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def _route(
        self, call: Callable[..., Result], ids: object, source: object, *columns: Any
    ) -> Result:
        """`call(table, ids, *columns)` on each id's store, with the results in the ids' order."""
        if ids is None:
            if source is not None:
                raise ArgumentError("source: it tells the store of each id, so pass `ids` too")
            ids, source = self._all_rows()
        own, stores = self._locate(ids, source)
        found: Any = routing.routed(self._ask, call, own, stores, *columns)
        if isinstance(found, Batch):
            found.ids, found.source = self._name(found.ids, stores)
        return found  # type: ignore[no-any-return]

    def _ask_all(self, call: Callable[[Table], Result]) -> list[Result]:
        return list(self._ask(dict.fromkeys(range(self._store_count()), call)).values())

    def _held(self) -> list[range]:
        return self._ask_all(attrgetter("ids"))

    def _all_rows(self) -> tuple[Ids, Ids | None]:
        held = self._held()
        return self._name(*routing.rows_at(held, np.arange(sum(map(len, held)))))

    def _refuse_source(self) -> NoReturn:
        raise ArgumentError("source: only a mix takes this; here an id alone names its row")

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        beta: float = 0.4,
        rng: Seed = None,
        full_windows: bool = False,
        hindsight: Hindsight | None = None,
        **view: Unpack[ViewOptions],
    ) -> Batch:
        """Random transitions, from the source's own generator or from `rng`.

        With `full_windows`, only those that have all `n_step` steps, or terminate.
        """
        is_ordinary = hindsight is None and replace is True and full_windows is False
        if (
            is_ordinary
            and (batch := self._fast_draw.sample(batch_size, beta, rng, view)) is not None
        ):
            return batch
        request = _request(view, None, full_windows, batch_size, replace, beta, hindsight)
        return self._draw(request, None if rng is None else as_generator(rng))

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        pad: bool = False,
        cross_runs: bool = False,
        stride: int = 1,
        episode_starts: bool = False,
        replace: bool = True,
        beta: float = 0.4,
        rng: Seed = None,
        full_windows: bool = False,
        hindsight: Hindsight | None = None,
        **view: Unpack[ViewOptions],
    ) -> Batch:
        """Random sequences of consecutive steps, shaped (batch_size, length, ...).

        They begin at every `stride`-th step of a run, or with `episode_starts` only where an
        episode does. Without `pad`, only whole ones are drawn. With `full_windows`, each step has
        all `n_step` steps, or terminates. A sequence has its first id's priority.
        """
        sequences = sequences_of(
            length, pad=pad, cross_runs=cross_runs, stride=stride, episode_starts=episode_starts
        )
        request = _request(view, sequences, full_windows, batch_size, replace, beta, hindsight)
        return self._draw(request, None if rng is None else as_generator(rng))

    def sample_async(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        beta: float = 0.4,
        rng: Seed = None,
        full_windows: bool = False,
        hindsight: Hindsight | None = None,
        **view: Unpack[ViewOptions],
    ) -> PendingBatch:
        """Draws as `sample` does, and leaves the frames to be decoded on other threads.

        `result()` is the batch that `sample` would have returned now, whatever happens meanwhile.
        """
        is_ordinary = hindsight is None and replace is True and full_windows is False
        if is_ordinary and (begun := self._fast_draw.begin(batch_size, beta, rng, view, True)):
            return begun
        request = _request(view, None, full_windows, batch_size, replace, beta, hindsight)
        return self._draw_async(request, rng)

    def sample_sequences_async(
        self,
        batch_size: int,
        length: int,
        *,
        pad: bool = False,
        cross_runs: bool = False,
        stride: int = 1,
        episode_starts: bool = False,
        replace: bool = True,
        beta: float = 0.4,
        rng: Seed = None,
        full_windows: bool = False,
        hindsight: Hindsight | None = None,
        **view: Unpack[ViewOptions],
    ) -> PendingBatch:
        """As `sample_async`, for `sample_sequences`."""
        sequences = sequences_of(
            length, pad=pad, cross_runs=cross_runs, stride=stride, episode_starts=episode_starts
        )
        request = _request(view, sequences, full_windows, batch_size, replace, beta, hindsight)
        return self._draw_async(request, rng)

    def _draw_async(self, request: Request, rng: Seed) -> PendingBatch:
        jobs = request.pending = list[Job]()
        whole = self._begin_draw(request, None if rng is None else as_generator(rng))
        return PendingJobs(jobs, whole)

    def get(self, ids: ArrayLike, *, source: object = None, **view: Unpack[ViewOptions]) -> Batch:
        """These transitions. Raises KeyError if an id, or its history, is not held."""
        return self._get(Request(view_of(view)), ids, source)

    def get_sequences(
        self,
        ids: ArrayLike,
        length: int,
        *,
        cross_runs: bool = False,
        source: object = None,
        **view: Unpack[ViewOptions],
    ) -> Batch:
        """The sequences of `length` steps that begin at these ids, padded where they end early."""
        sequences = sequences_of(length, cross_runs=cross_runs)
        return self._get(Request(view_of(view), sequences), ids, source)

    def _get(self, request: Request, ids: object, source: object) -> Batch:
        if ids is None:
            raise CastError("ids: expected integers, got None")
        return self._route(partial(Table.get, request=request), ids, source)

    def epochs(
        self,
        batch_size: int,
        *,
        passes: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        rng: Seed = None,
        full_windows: bool = False,
        ids: range | None = None,
        part: tuple[int, int] = (0, 1),
        length: int | None = None,
        pad: bool = False,
        cross_runs: bool = False,
        stride: int = 1,
        episode_starts: bool = False,
        **view: Unpack[ViewOptions],
    ) -> Iterator[Batch]:
        """Batches that hold each transition that `sample` could draw, once in each pass.

        With a `length`, they hold each sequence that `sample_sequences` could draw.
        A pass covers the ids held when it begins, or those of `ids`. Priorities play no part.
        `part=(k, n)` is the k-th of n shares: processes with equal `ids` and `rng` split a pass.
        """
        sequences = None
        if length is not None:
            sequences = sequences_of(
                length, pad=pad, cross_runs=cross_runs, stride=stride, episode_starts=episode_starts
            )
        elif pad or cross_runs or stride != 1 or episode_starts:
            raise ArgumentError("length: pad, cross_runs, stride and episode_starts need one")
        count = whole_number(batch_size, "batch_size", 1, 2**31)
        options = PassOptions(
            Request(view_of(view), sequences, true_or_false(full_windows, "full_windows"), count),
            count=whole_number(passes, "passes", 1),
            shuffle=true_or_false(shuffle, "shuffle"),
            least=count if true_or_false(drop_last, "drop_last") else 1,
            rng=None if rng is None else as_generator(rng),
            ranges=None if ids is None else self._ranges_of(ids),
            part=epochs.checked_part(part),
        )
        if options.part[1] > 1 and shuffle and rng is None:
            raise ArgumentError("rng: the parts of a shuffled pass need the same seed")
        if not len(self):
            raise EmptyError("cannot make a pass: the store is empty")
        return batches_of_passes(self, options)

    def episodes(self, *, complete: bool = False) -> list[Episode]:
        """The runs held, oldest first; with `complete`, only those with their start and end."""
        found = []
        for number, own in enumerate(self._ask_all(methodcaller("read", runs.runs_of))):
            if own is None:
                continue
            if complete:
                kept = own["has_start"] & (own["ending"] > 0)
                own = {name: column[kept] for name, column in own.items()}
            stores = np.full(len(own["first"]), number)
            firsts, sources = self._name(own["first"], stores)
            named = own | {"first": firsts, "last": self._name(own["last"], stores)[0]}
            found += episodes_of(
                named, None if sources is None else number, self.get, self._run_ids
            )
        if self._store_count() > 1:
            found.sort(key=lambda episode: (episode.source, episode.first_id))
        return found

    def _run_ids(self, first: int, length: int, source: int | None = None) -> Ids:
        found = self._route(partial(_run_ids, length=length), [first], source)
        ids: Ids = self._named_like(found, [first], source)[0]
        return ids

    def _named_like(self, own: Ids, ids: object, source: object) -> Ids:
        """Names ids that lie in the same stores as `ids`."""
        return self._name(own, self._locate(ids, source)[1])[0]

    def offset(self, ids: ArrayLike, k: ArrayLike, *, source: object = None) -> Ids:
        """The ids `k` steps along the same runs, or -1 outside what is held of them."""
        rows, steps = broadcast_ids(as_ids(ids), as_ids(k, "k"))
        found = self._route(partial(_read, queries.offsets), rows, source, steps)
        return self._named_like(found, rows, source)

    def remaining(self, ids: ArrayLike, *, source: object = None) -> Ids:
        """How many steps follow each id in its run, so far; -1 for the id -1."""
        return self._route(partial(_read, queries.remaining), as_ids(ids), source)

    def column(self, name: str, ids: ArrayLike | None = None, *, source: object = None) -> Any:
        """One field, part of a field ("obs.camera"), extra or flag; of all ids unless given."""
        if not isinstance(name, str):
            raise CastError(f"name: expected the name of a field, got {name!r}")
        if name == "ids" and ids is None and source is None:
            return self._all_rows()[0]
        found = self._route(partial(_column, name=name), ids, source)
        return self._name(*self._locate(ids, source))[0] if name == "ids" else found

    def priorities(self, ids: ArrayLike | None = None, *, source: object = None) -> Array:
        """The priorities as they were given, in float32; of all ids unless given."""
        return self._route(Table.priorities, ids, source)

    def __len__(self) -> int:
        return sum(map(len, self._held()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _request(
    view: ViewOptions,
    sequences: Sequences | None,
    full_windows: object,
    batch_size: object,
    replace: object,
    beta: object,
    hindsight: object,
) -> Request:
    if hindsight is not None and not isinstance(hindsight, Hindsight):
        raise CastError(f"hindsight: expected a mmreplay.Hindsight, got {hindsight!r}")
    return Request(
        view_of(view),
        sequences,
        full_windows is not False and true_or_false(full_windows, "full_windows"),
        whole_number(batch_size, "batch_size", 0, 2**31),
        replace is True or true_or_false(replace, "replace"),
        real_number(beta, "beta", 0.0),
        hindsight,
    )


def _read(question: Callable[..., Ids], table: Table, *arguments: Ids) -> Ids:
    return table.read(question, *arguments)


def _column(table: Table, ids: object, name: str) -> object:
    return table.read(queries.column, ids, name, fields=(name,))


def _run_ids(table: Table, firsts: object, length: int) -> Ids:
    return table.read(runs.ids_of, int(as_ids(firsts)[0]), length)[None]
