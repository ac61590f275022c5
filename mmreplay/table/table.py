"""The table: the one door to an open store.

Every read has the same three steps. Under the lock, it chooses ids and pins the store. Without
the lock, it reads the pin, and then it transforms the batch. So decoding and users' functions
never hold up a writer.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from mmreplay import kernel
from mmreplay._util.interrupts import run_to_end
from mmreplay._util.staging import require_vacant
from mmreplay._util.state import new_generator
from mmreplay._util.values import Array, Flags, Floats, Ids, Json
from mmreplay.batch import Batch
from mmreplay.errors import EvictedError
from mmreplay.sampling import draws, queries, samplers
from mmreplay.sampling.draws import DrawRequest
from mmreplay.sampling.masses import Masses, MassSummary
from mmreplay.sampling.plan import plan_of
from mmreplay.sampling.read import read
from mmreplay.sampling.request import Request
from mmreplay.sampling.samplers import Odds, Sampler
from mmreplay.sampling.transforms.hindsight import Relabelling
from mmreplay.schema import Declared, Stack, warn_of_reward_axis
from mmreplay.storage.columns import Columns
from mmreplay.storage.format.header import Settings
from mmreplay.storage.io.folder import Folder
from mmreplay.storage.io.read_ahead import read_ahead
from mmreplay.storage.pin import Pin
from mmreplay.storage.snapshot import snapshot
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer
from mmreplay.table import changes
from mmreplay.table.access import Access, folder_of
from mmreplay.table.priorities import JOURNAL
from mmreplay.table.state import State
from mmreplay.transitions import Transitions

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Proposal(NamedTuple):
    """The first eligible rows of those proposed, with their masses as `probabilities`."""

    times: Floats  # When each was proposed, on a clock that all stores share.
    batch: Batch | None


class _Turn(NamedTuple):
    """The draws that one thread makes with no other's in between."""

    thread: int


NOBODY = _Turn(0)
GeneratorMark = tuple[_Turn, "np.random.Generator", Any]


class Table(Access):
    _turn = NOBODY

    # Reading

    def read(
        self,
        question: Callable[[Pin, *Arguments], Result],
        *arguments: *Arguments,
        fields: tuple[str, ...] = (),
    ) -> Result:
        """Calls `question` on a pin, without the lock. It may read the extras in `fields`."""
        return self._despite_eviction(lambda: question(self.pin(fields), *arguments))

    def pin(self, fields: tuple[str, ...] = ()) -> Pin:
        with self.lock:
            return _pin(self._current()[0], fields)

    def _despite_eviction(self, work: Callable[..., Result], *arguments: object) -> Result:
        """A pin cannot keep a file that it has no map of. But nothing is evicted under the lock."""
        try:
            return work(*arguments)
        except EvictedError:
            if not (self.is_writer or self.closed):
                raise
        with self.lock:
            return work(*arguments)

    def get(self, ids: object, request: Request) -> Batch:
        return self._despite_eviction(self._get, ids, request)

    def _get(self, ids: object, request: Request) -> Batch:
        pin = self.pin(request.view.fields)
        return read(pin, queries.held(pin, ids), request)

    def sample(self, request: Request, rng: "np.random.Generator | None") -> Batch:
        return self._despite_eviction(self._sample, request, rng)

    def _sample(self, request: Request, given: "np.random.Generator | None") -> Batch:
        rule = request.eligibility()
        before = None
        try:
            with self.lock:
                store, state = self._current()
                rng = given or self.rng
                before = self.mark_generator(rng)
                pin = _pin(store, request.view.fields)
                masses = _masses(store, state, rule)
                choose = draws.draw if request.replace else draws.draw_distinct
                ids = choose(pin.log, rule, request.count, rng, masses)
                relabelling = _relabelling(pin, request, ids, rng)
                sampler = state.sampler
                odds: Odds = None, None
                if sampler._uses_priorities:
                    odds = sampler._odds(masses.masses(ids), *masses.summary(), request.beta)
            batch = read(pin, ids, request, relabelling)
        except BaseException:
            if before is not None:
                self.rewind_generator(before)
            raise
        batch.probabilities, batch.weights = odds
        return batch

    def mark_generator(self, rng: "np.random.Generator") -> GeneratorMark:
        """Call this in a transaction, before drawing."""
        if self._turn.thread != get_ident():
            self._turn = _Turn(get_ident())
        return self._turn, rng, rng.bit_generator.state

    def rewind_generator(self, mark: GeneratorMark) -> None:
        """A call that fails changes nothing, unless another thread has drawn since the mark."""
        turn, rng, state = mark
        with self.lock:
            if self._turn is turn:
                rng.bit_generator.state = state

    def mass(self, request: Request | None = None) -> MassSummary:
        with self.lock:
            rule = request.eligibility() if request else None
            return _masses(*self._current(), rule).summary()

    def propose(self, request: Request, asked: DrawRequest, *, encoded: bool = False) -> Proposal:
        """This store's part of a draw over several."""
        return self._despite_eviction(self._propose, request, asked, encoded)

    def _propose(self, request: Request, asked: DrawRequest, encoded: bool) -> Proposal:
        rule = request.eligibility()
        rng = np.random.default_rng(asked.seed)
        with self.lock:
            store, state = self._current()
            pin = _pin(store, request.view.fields)
            masses = _masses(store, state, rule)
            ids, times = draws.propose(pin.log, rule, asked, rng, masses, replace=request.replace)
            own_masses = masses.masses(ids)
        if not len(ids):
            return Proposal(times, None)
        relabelling = _relabelling(pin, request, ids, rng)
        batch = read(pin, ids, request, relabelling, encoded=encoded)
        batch.probabilities = own_masses
        return Proposal(times, batch)

    def eligible(self, ids: Ids, request: Request) -> Flags:
        """Whether each id is held, and could be drawn if it had a mass."""
        return self.read(lambda pin: draws.eligible(pin.log, ids, request.eligibility()))

    def read_ahead(self, rows: int) -> AbstractContextManager[Callable[[], None]]:
        """For a pass over so many rows. Call what it yields after each batch."""
        return read_ahead(self._current()[0], rows)

    def frozen(self) -> "Table":
        """A reader of what this table shows now, and of nothing later. A writer commits first."""
        if self.is_writer:
            store = self._commit(self._begin_shared_commit)
            return Table(store, State.of(store, None), new_generator(None))
        with self.lock:
            store, state = self._current()
            twin = store.twin()
            priorities = state.priorities.twin(store, is_inherited=self._is_inherited)
        return Table(twin, replace(state, priorities=priorities), new_generator(None))

    # Priorities

    def priorities(self, ids: object = None) -> Array:
        with self.lock:
            store, state = self._current()
            rows = queries.held(store.pin(), ids)
            return state.priorities.tree(store).get(rows)

    def masses(self, ids: Ids) -> Floats:
        with self.lock:
            return _masses(*self._current(), None).masses(ids)

    def update_priorities(self, ids: Ids, priorities: Array) -> None:
        """A reader's stay its own."""

        def update(writer: Writer | None) -> None:
            store, state = self._current()
            store.log.require_known(ids)
            state.priorities.update(store, ids, priorities, own=writer is None)

        if self.is_writer:
            self._write(update)
        else:
            self.lock.run(update, None)

    def require_known(self, ids: Ids) -> None:
        """Raises for an id that was never added. Evicted ones and -1 pass."""
        with self.lock:
            self._current()[0].log.require_known(ids)

    @property
    def highest_priority(self) -> float:
        return self._state.priorities.highest

    def raise_highest_priority(self, highest: float) -> None:
        """New rows get this from now on, as they do in the other stores of a pool."""
        with self.lock:
            store, state = self._current()
            state.priorities.raise_highest(store, highest)

    @property
    def has_priorities(self) -> bool:
        return bool(self._current()[0].journals.get(JOURNAL)) or self.sampler._uses_priorities

    @property
    def has_own_priorities(self) -> bool:
        return self._state.priorities.is_own

    # Writing

    def append(
        self, transitions: Transitions, *, advise: bool = False, may_commit: bool = True
    ) -> None:
        """Stores all the rows, or raises before it has stored any.

        With `advise`, it warns of two common mistakes. Within a transaction that no commit may
        split, pass `may_commit=False`.
        """

        def append(writer: Writer) -> None:
            rows, columns = writer.convert(transitions)
            if advise and columns is not writer.store.columns and len(rows.kept_rows()):
                warn_of_reward_axis(writer.store.settings.declared, columns.schema)
            changes.append(writer, self._state.priorities, rows, columns)
            if advise and "classic" not in self.adapter_state:  # Those classes have no streams.
                writer.hint_at_streams()

        self._write(append, may_commit=may_commit)

    def check(self, transitions: Transitions) -> None:
        """Raises what `append` would raise for these values."""
        self._write(lambda writer: writer.convert(transitions))

    def make_room(self) -> None:
        """Writes out what is due. So it raises for a reader, and on a full disk."""
        self._write(Writer.flush_if_due)

    def adopt(self, columns: Columns) -> None:
        """Gives a store without a schema that of another."""
        self._write(lambda writer: writer.adopt(columns))

    def declare(self, declared: Declared) -> None:
        """Fills the gaps in the declaration of a store that has no schema yet."""
        with self.lock:
            store = self._current()[0]
            if store.columns.schema is None:
                declared = declared | store.settings.declared
                store.settings = replace(store.settings, declared=declared)

    def update_extras(self, ids: Ids, values: object) -> None:
        self._write(lambda writer: changes.write_back(writer, ids, values))

    def clear(self) -> None:
        self._write(lambda writer: run_to_end(writer.clear), may_commit=False)

    def snapshot(self, dest: str) -> None:
        self._despite_eviction(self._snapshot, dest)

    def _snapshot(self, dest: str) -> None:
        def begin(writer: Writer) -> tuple[Store, bool]:
            require_vacant(dest)
            self._state.priorities.save(writer.store, writer.backend)
            writer.seal_for_sharing()
            return self._begin_shared_commit(writer), folder_of(writer).durable

        if self.is_writer:
            store, is_durable = self._commit(begin)
            snapshot(store, dest, is_durable=is_durable)
        else:
            store = self._current()[0]
            snapshot(Store.open(Folder(store.path)) if self._is_inherited else store, dest)

    def _begin_shared_commit(self, writer: Writer) -> Store:
        return writer.store.at(self._begin_commit(writer))

    # Settings and counts

    @property
    def sampler(self) -> Sampler:
        return self._state.sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        with self.lock:
            state = self._state
            if (writer := self._writer) is not None:
                writer.appender.prioritize(None)
            state.sampler, state.follows_sampler = sampler, False

    @property
    def version(self) -> object:
        """While this stays equal, so does a seeded draw. It is None where that cannot be told."""
        with self.lock:
            store, state = self._current()
            can_change = self.is_writer or self._is_inherited or state.priorities.is_own
            return None if can_change else (store.encoded, state.sampler)

    @property
    def follows_sampler(self) -> bool:
        return self._state.follows_sampler

    @property
    def metadata(self) -> dict[str, Any]:
        return self._state.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._write(lambda _: setattr(self._state, "metadata", metadata), may_commit=False)

    @property
    def adapter_state(self) -> dict[str, Any]:
        """JSON values and arrays that are committed with the rows, apart from `metadata`."""
        return self._state.adapter_state

    @property
    def settings(self) -> Settings:
        return self._current()[0].settings

    @property
    def columns(self) -> Columns:
        return self._current()[0].settings.columns

    @property
    def threads(self) -> int:
        return self._current()[0].threads

    @property
    def ids(self) -> range:
        with self.lock:
            log = self._current()[0].log
            return range(log.start, log.stop)

    def stacks(self) -> dict[str, Stack]:
        """How the newest rows divide each frame column into frames."""
        with self.lock:
            store = self._current()[0]
            pairs = zip(store.columns.frame_names, store.newest_layouts, strict=False)
            return {name: layout.stack for name, layout in pairs}

    def stats(self) -> dict[str, Json]:
        with self.lock:
            sampler = samplers.to_json(self.sampler)
            return self._current()[0].stats() | {"sampler": sampler, "kernel": kernel.routines()}


def _pin(store: Store, fields: tuple[str, ...]) -> Pin:
    has_mutable = fields and store.settings.columns.mutable
    return store.pin(plan_of(store, fields).mutable.values() if has_mutable else ())


def _relabelling(
    pin: Pin, request: Request, ids: Ids, rng: "np.random.Generator"
) -> Relabelling | None:
    return Relabelling(pin, request.hindsight, ids, rng) if request.hindsight else None


def _masses(store: Store, state: State, rule: kernel.Eligibility | None) -> Masses:
    return state.sampler._masses(store.log, rule, partial(state.priorities.tree_for, store))
