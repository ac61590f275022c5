"""The Replay that users hold."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self, Unpack

from mmreplay import kernel, updates
from mmreplay._util import state
from mmreplay._util.interrupts import run_to_end
from mmreplay._util.values import (
    MAX_ID,
    Array,
    Ids,
    absolute_path,
    as_ids,
    broadcast_ids,
    true_or_false,
    whole_number,
)
from mmreplay.batch import Batch, first_ids
from mmreplay.errors import ArgumentError, CastError, EmptyError
from mmreplay.handle import Handle
from mmreplay.sampling import columns, episodes, samplers, views
from mmreplay.sampling import priorities as priority_values
from mmreplay.sampling.episodes import Episode
from mmreplay.sampling.epochs import Pass, checked_share
from mmreplay.sampling.hindsight import Relabelling
from mmreplay.sampling.options import ViewOptions, view_of
from mmreplay.sampling.requests import Request, checked_window
from mmreplay.sampling.runs import ids_of, runs_of
from mmreplay.sampling.samplers import Sampler
from mmreplay.storage.read_ahead import read_ahead
from mmreplay.storage.store import Store
from mmreplay.verbs import Adding, Sampling


class Replay(Adding, Sampling):
    """A store of transitions. `mmreplay.open` makes one; any number of threads may use it."""

    _handle: Handle

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """The last duplicate wins; evicted ids and -1 are skipped. A reader's stay its own.

        A batch can stand for its ids, and one of windows for their first.
        """
        handle, ids = self._handle, as_ids(first_ids(ids))
        with handle.lock:
            is_reader = handle.writer is None  # Asked first, since closing also drops the writer.
            store, selector = handle.view()
            samplers.prioritized(selector.sampler, "update_priorities")
            values = priority_values.checked(priorities, ids.shape, "priorities")
            store.log.require_known(ids)
            if is_reader:
                selector.priorities.update(store, ids, values, own=True)
            else:
                handle.write(lambda _: selector.priorities.update(store, ids, values, own=False))

    def update_extras(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Writes back extras that were declared mutable. Ids are as in `update_priorities`."""
        self._handle.write(partial(updates.write_back, as_ids(ids), values))

    def commit(self) -> None:
        """Makes everything so far durable, and visible to readers."""
        self._handle.commit()

    def snapshot(self, dest: str | os.PathLike[str]) -> None:
        """Commits, and makes `dest` an independent store that equals this one.

        It appears whole or not at all, and nothing is overwritten. A reader copies the commit
        that it sees. `open(path, restore=dest)` goes back to it.
        """
        self._handle.snapshot(absolute_path(dest, "dest"))

    def clear(self) -> None:
        """Drops every transition. The schema and metadata stay, and ids go on counting."""
        self._handle.write(lambda writer: run_to_end(writer.clear), commit_if_due=False)

    def close(self) -> None:
        """Commits, and releases the store even if that fails. Closing twice does nothing."""
        self._handle.close()

    def refresh(self) -> bool:
        """Moves a reader to the newest commit, and says whether there was one."""
        return self._handle.refresh()

    def get(self, ids: Any, **view: Unpack[ViewOptions]) -> Batch:
        """These transitions. Raises KeyError if an id, or its history, is not held."""
        with self._handle.lock:
            store = self._handle.store
            return views.transitions(store, _held(store, ids), view_of(view))

    def get_sequences(
        self, ids: Any, length: int, *, cross_runs: bool = False, **view: Unpack[ViewOptions]
    ) -> Batch:
        """The windows of `length` steps that begin at these ids, padded where they end early."""
        length, cross_runs = checked_window(length, cross_runs)
        with self._handle.lock:
            store = self._handle.store
            return views.sequences(
                store, _held(store, ids), view_of(view), length=length, cross_runs=cross_runs
            )

    def _draw(self, request: Request, rng: Any) -> Batch:
        handle, hindsight = self._handle, request.hindsight
        with handle.lock:
            rng = handle.rng if rng is None else state.as_generator(rng)
            store, selector = handle.view()
            before = rng.bit_generator.state
            try:
                ids, odds = selector.draw(store, request, rng)
                relabelling = None if hindsight is None else Relabelling(store, hindsight, ids, rng)
                batch = request.read(store, ids, relabelling)
            except BaseException:
                rng.bit_generator.state = before  # a call that fails changes nothing
                raise
        if odds is not None:
            batch.probabilities, batch.weights = odds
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
        ids: range | None = None,
        part: tuple[int, int] = (0, 1),
        **view: Unpack[ViewOptions],
    ) -> Iterator[Batch]:
        """Batches that hold each transition that `sample` could draw, once in each pass.

        A pass covers the ids held when it begins, or those of `ids`. Priorities play no part.
        `part=(k, n)` is the k-th of n shares: processes with equal `ids` and `rng` split a pass.
        """
        handle, count = self._handle, whole_number(batch_size, "batch_size", 1, 2**31)
        passes, checked = whole_number(passes, "passes", 1), view_of(view)
        rule, rng = (
            checked.transition_rule(full_windows),
            None if rng is None else state.as_generator(rng),
        )
        shuffle = true_or_false(shuffle, "shuffle")
        least = count if true_or_false(drop_last, "drop_last") else 1
        ids, part = checked_share(ids, part, self.added)
        if part[1] > 1 and shuffle and rng is None:
            raise ArgumentError("rng: the parts of a shuffled pass need the same seed")
        if not len(self):
            raise EmptyError("cannot make a pass: the store is empty")

        def batches() -> Iterator[Batch]:
            with read_ahead(handle.store, len(self.ids if ids is None else ids)) as look:
                for _ in range(passes):
                    with handle.lock:
                        order = (rng or handle.rng) if shuffle else None
                        current = Pass(self.ids if ids is None else ids, order, count, part)
                    while True:
                        with handle.lock:
                            taken = current.take(handle.store.log, rule)
                            if len(taken) < least:
                                break
                            batch = views.transitions(handle.store, taken, checked)
                            look()
                        yield batch

        return batches()

    def episodes(self, *, complete: bool = False) -> list[Episode]:
        """The runs held, oldest first; with `complete`, only those with their start and end."""
        with self._handle.lock:
            found = episodes.episodes(runs_of(self._handle.store), self.get, self._run_ids)
        return [episode for episode in found if episode.complete or not complete]

    def _run_ids(self, first: int, length: int) -> Ids:
        with self._handle.lock:
            return ids_of(self._handle.store, first, length)

    def offset(self, ids: Any, k: Any) -> Ids:
        """The ids `k` steps along the same runs, or -1 outside what is held of them."""
        ids, steps = broadcast_ids(as_ids(ids), as_ids(k, "k"))
        with self._handle.lock:
            return self._handle.store.log.offsets(ids, steps)

    def remaining(self, ids: Any) -> Ids:
        """How many steps follow each id in its run, so far; -1 for the id -1."""
        with self._handle.lock:
            return self._handle.store.log.reach(as_ids(ids), MAX_ID, True)[0] - 1

    def column(self, name: str, ids: Any = None) -> Any:
        """One field, part of a field ("obs.camera"), extra or flag; of all ids unless given."""
        if not isinstance(name, str):
            raise CastError(f"name: expected the name of a field, got {name!r}")
        with self._handle.lock:
            store = self._handle.store
            return columns.column(store, name, _held(store, self.ids if ids is None else ids))

    def priorities(self, ids: Any = None) -> Array:
        """The priorities as they were given, in float32; of all ids unless given."""
        with self._handle.lock:
            store = self._handle.store
            ids = _held(store, self.ids if ids is None else ids)
            return self._handle.selector.priorities.tree(store).get(ids)

    @property
    def total_mass(self) -> float:
        """The sum of the masses of all transitions held."""
        with self._handle.lock:
            return self._handle.selector.masses(self._handle.store, "total_mass").total()

    @property
    def sampler(self) -> Sampler:
        """Assign another at any time, for instance to change alpha. Priorities are kept."""
        return self._handle.selector.sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        self._handle.set_sampler(samplers.checked(sampler))

    def stats(self) -> dict[str, Any]:
        """Counts, sizes, the schema and the stacking that was chosen, as JSON values."""
        handle = self._handle
        with handle.lock:
            sampler = samplers.to_json(self.sampler)
            return handle.store.stats() | {"sampler": sampler, "kernel": kernel.routines()}

    @property
    def ids(self) -> range:
        """The ids held: the newest `capacity` of all that were added."""
        with self._handle.lock:
            log = self._handle.store.log
            return range(log.start, log.stop)

    @property
    def added(self) -> int:
        return self.ids.stop

    @property
    def capacity(self) -> int | None:
        return self._handle.store.header.capacity

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def closed(self) -> bool:
        return self._handle.closed

    @property
    def metadata(self) -> dict[str, Any]:
        """A JSON dict, committed with the data. Change it in place, or assign another."""
        return self._handle.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        copy = state.copy_of_metadata(metadata)
        self._handle.write(lambda _: setattr(self._handle, "metadata", copy), commit_if_due=False)

    def __len__(self) -> int:
        return len(self.ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._handle.writer is not None:
            raise CastError(
                "a writer cannot be pickled or copied. Pass its path, or a reader of it: "
                'mmreplay.open(path, "r").'
            )
        sampler = None if self._handle.follows_sampler else self.sampler
        return open_reader, (self._handle.path, self._handle.store.threads, None, sampler)

    def __repr__(self) -> str:
        if self.closed:
            return f"<Replay {self._handle.path!r}, closed>"
        role = "reader" if self._handle.writer is None else "writer"
        bound = "" if self.capacity is None else f" of {self.capacity:,}"
        return f"<Replay {self._handle.path!r}, {role}, {len(self):,}{bound} transitions>"

    def _repr_html_(self) -> str | None:
        from mmreplay._util.notebook import store_html

        return None if self.closed else store_html(repr(self)[1:-1], self.stats(), self.metadata)


def open_reader(path: str, threads: int, seed: Any, sampler: Sampler | None) -> Replay:
    return Replay(Handle(Store.of(path, threads), None, state.new_generator(seed), sampler))


def _held(store: Store, ids: Any) -> Ids:
    if isinstance(ids, range) and ids:  # refuse an absurd range before it is spelled out
        store.log.require(as_ids([ids[0], ids[-1]]))
    array = as_ids(ids)
    store.log.require(array)
    return array
