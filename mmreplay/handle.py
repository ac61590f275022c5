"""One open store: its lock among threads, its commits and its closing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mmreplay import kernel, lifetime, state, updates
from mmreplay.errors import (
    ArgumentError,
    CastError,
    ClosedError,
    DamageError,
    ReadOnlyError,
    StorageError,
)
from mmreplay.sampling.samplers import Sampler
from mmreplay.sampling.selector import Selector
from mmreplay.storage.rows import Steps
from mmreplay.storage.snapshot import snapshot
from mmreplay.storage.staging import require_vacant
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer


class _Declining:
    """Stands in for the kernel's appender whenever a write must take the long way."""

    def add(self, *_: Any) -> bool:
        return False

    add_batch = add


_DECLINING = _Declining()


class Handle:
    """Callers hold `lock` around every use. `quick` adds ordinary rows in the kernel alone."""

    def __init__(
        self,
        store: Store,
        writer: Writer | None,
        rng: "np.random.Generator",
        sampler: Sampler | None,
        cleanup: Callable[[], None] | None = None,
    ) -> None:
        self.path = store.path
        self.lock = kernel.Mutex()
        self.rng = rng
        self.metadata = _stored_metadata(store)
        self.notes = state.notes_from_json(store.header.state.get("notes", {}), store.path)
        self.selector = Selector(store, sampler)
        self.follows_sampler = sampler is None
        self.writer = writer
        self.quick: Any = _DECLINING
        self._store: Store | None = store
        self._cleanup = cleanup
        self._is_writing = False
        self._inherited = False  # the store shows a parent's uncommitted rows
        self.forks = 0
        lifetime.register(self)

    @property
    def closed(self) -> bool:
        return self._store is None

    @property
    def store(self) -> Store:
        if self._store is None:
            raise ClosedError(f"{self.path} has been closed")
        return self._store

    def write(self, work: Callable[[Writer], object], commit_if_due: bool = True) -> None:
        """Runs a call that changes the store, unless this thread is in the middle of another."""
        with self.lock:
            store, writer = self.store, self.writer
            if writer is None:
                why = "a forked child only reads" if self._inherited else 'its mode is "r"'
                raise ReadOnlyError(f"{store.path} is read-only here: {why}")
            self._require_idle()
            writer.folder.check()
            try:
                self._is_writing, self.quick = True, _DECLINING
                if commit_if_due and writer.commit_is_due:
                    self._commit(writer)
                work(writer)
            finally:
                self._is_writing = False
                if not writer.folder.failure:
                    self.quick = writer.appender

    def append(self, steps: Steps, priority: Any) -> None:
        self.write(partial(updates.append, self.selector, steps, priority))

    def _require_idle(self) -> None:
        if self._is_writing:
            raise ArgumentError(
                f"{self.path} was written to from a signal handler, in the middle of another "
                "write. Set a flag in the handler, or raise SystemExit: closing commits."
            )

    def commit(self) -> None:
        self.write(self._commit, commit_if_due=False)

    def _commit(self, writer: Writer, metadata: dict[str, Any] | None = None) -> None:
        metadata = state.copy_of_metadata(self.metadata if metadata is None else metadata)
        self.selector.priorities.save(writer.store, writer.folder)
        own = {
            "generator": state.generator_to_json(self.rng),
            "notes": state.notes_to_json(self.notes),
        }
        writer.commit(own | self.selector.state() | {"metadata": metadata})

    def set_sampler(self, sampler: Sampler) -> None:
        with self.lock:
            self.selector.sampler, self.follows_sampler = sampler, False

    def snapshot(self, dest: str) -> None:
        def commit_and_copy(writer: Writer) -> None:
            require_vacant(dest)
            self.selector.priorities.save(writer.store, writer.folder)
            writer.seal_for_sharing()
            self._commit(writer)
            snapshot(writer.store, dest, writer.folder.durable)

        with self.lock:
            store = self.store
            if self.writer is None:
                snapshot(Store.of(store.path) if self._inherited else store, dest)
            else:
                self.write(commit_and_copy, commit_if_due=False)

    def refresh(self) -> bool:
        with self.lock:
            store = self.store
            if self.writer is not None:
                return False
            lineage, start, stop = store.header.lineage, store.log.start, store.log.stop
            if self._inherited:
                store = Store(store.path, store.threads)
            if not store.refresh():
                return False
            self._store, self._inherited = store, False
            went_back = store.log.start < start or store.log.stop < stop
            self.selector.priorities.follow(store, went_back or store.header.lineage != lineage)
            if self.follows_sampler:
                self.selector.sampler = Selector(store, None).sampler
            self.metadata = _stored_metadata(store)
            return True

    def close(self, commit: bool = True) -> None:
        with self.lock:
            store, writer = self._store, self.writer
            if store is None:
                return
            self._require_idle()
            try:
                if (
                    commit
                    and writer is not None
                    and self._cleanup is None
                    and not writer.folder.failure
                ):
                    self.write(self._commit_last, commit_if_due=False)
            except StorageError as error:
                lost = store.log.stop - store.header.added
                raise StorageError(
                    error.errno,
                    f"{self.path} was closed without its last commit, which costs {lost} "
                    f"transitions and any other changes since the one before: "
                    f"{error.__cause__ or error}. To be able to retry, call commit() first.",
                ) from error
            finally:
                self._store, self.writer, self.quick = None, None, _DECLINING
                self.selector.priorities.unload()
                store.close()
                if writer is not None:
                    writer.close()
                if self._cleanup is not None:
                    self._cleanup()

    def _commit_last(self, writer: Writer) -> None:
        try:
            self._commit(writer)
        except ArgumentError as error:  # unusable metadata must not cost the rows
            self._commit(writer, _stored_metadata(writer.store))
            raise CastError(f"{error}. All else was committed.") from None

    def enter_child(self) -> None:
        self.lock.forget_waiters()
        self.lock.__exit__()
        self.rng = state.child_generator(self.rng, self.forks)
        self._cleanup = None
        if self.writer is not None:
            self.writer.folder.close()
            self.selector.priorities.distrust()
            self.writer, self.quick, self._inherited = None, _DECLINING, True

    def __del__(self) -> None:
        if getattr(self, "writer", None) is not None:
            self.close()


def _stored_metadata(store: Store) -> dict[str, Any]:
    try:
        return state.copy_of_metadata(store.header.state.get("metadata", {}))
    except CastError as error:
        raise DamageError(f"the header of {store.path} is damaged: {error}") from None
