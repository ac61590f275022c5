"""One open store: its lock among threads, its commits and its closing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay import kernel, lifetime, updates
from mmreplay._util import state
from mmreplay._util.staging import require_vacant
from mmreplay.errors import (
    ArgumentError,
    CastError,
    ClosedError,
    DamageError,
    Error,
    ReadOnlyError,
    StorageError,
)
from mmreplay.sampling.samplers import Sampler
from mmreplay.sampling.selector import Selector
from mmreplay.storage.rows import Steps
from mmreplay.storage.snapshot import snapshot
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
        release: Callable[[], None] | None = None,
    ) -> None:
        """`release` gives up the writer's folder, and can be repeated."""
        self.path = store.path
        self.lock = kernel.Mutex()
        self.rng = rng
        self.metadata = _stored_metadata(store)
        self.notes = state.notes_from_json(store.header.state.get("notes", {}), store.path)
        self.selector = Selector(store, sampler)
        self.follows_sampler = sampler is None
        self.quick: Any = _DECLINING
        self._store: Store | None = store
        self._release = release
        self._changing = kernel.Mutex()  # Held during a write or a refresh.
        self.closed = False
        self._inherited = False  # the store shows a parent's uncommitted rows
        self.forks = 0
        self.writer = writer  # Last, since from here on a handle that is collected commits.
        lifetime.register(self)

    @property
    def store(self) -> Store:
        store = self._store
        if store is None or self.closed:
            raise ClosedError(f"{self.path} has been closed")
        return store

    def view(self) -> tuple[Store, Selector]:
        """The two of one commit, even if a signal handler refreshes in between."""
        while True:
            store = self.store
            selector = self.selector
            if store is self._store:
                return store, selector

    def write(self, work: Callable[[Writer], object], commit_if_due: bool = True) -> None:
        """Runs a call that changes the store, unless this thread is in the middle of another."""
        with self.lock:
            self._require_idle()
            self._changing.run(self._write, work, commit_if_due)

    def _write(self, work: Callable[[Writer], object], commit_if_due: bool) -> None:
        store = self.store
        writer = self.writer
        if writer is None:
            raise self._read_only(store)
        writer.folder.check()
        self.quick = _DECLINING
        writer.appender.interrupt()
        try:
            if commit_if_due and writer.commit_is_due:
                self._commit(writer)
            work(writer)
        finally:
            if not writer.folder.failure:
                self.quick = writer.appender

    def _read_only(self, store: Store) -> ReadOnlyError:
        why = "a forked child only reads" if self._inherited else 'its mode is "r"'
        return ReadOnlyError(f"{store.path} is read-only here: {why}")

    def append(self, steps: Steps, priority: Any) -> None:
        def append(writer: Writer) -> None:
            updates.append(self.selector, steps, priority, writer)
            if "classic" not in self.notes:  # Those classes have no streams.
                writer.hint_at_streams()

        self.write(append)

    def _require_idle(self) -> None:
        if self._changing.entries:
            raise ArgumentError(
                f"{self.path} was changed from a signal handler, in the middle of another change. "
                "Set a flag in the handler, or raise SystemExit: closing commits."
            )

    def commit(self) -> None:
        def commit(writer: Writer) -> None:
            writer.folder.lock.check()  # Even with nothing to write, the path must hold the store.
            self._commit(writer)

        self.write(commit, commit_if_due=False)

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
            if self.writer is not None and not self.closed:
                return False
            self._require_idle()
            return self._changing.run(self._refresh)

    def _refresh(self) -> bool:
        old = self.store
        new = (Store(old.path, old.threads) if self._inherited else old).newer()
        if new is None:
            return False
        selector = self.selector.following(old, new, with_sampler=self.follows_sampler)
        metadata = _stored_metadata(new)
        # One statement, so that an interrupt leaves the old commit whole, or the new.
        self._store, self.selector, self.metadata, self._inherited = new, selector, metadata, False
        return True

    def close(self, commit: bool = True) -> None:
        """If Ctrl-C interrupts this, it starts again. After a second, so does the next call."""
        with self.lock:
            if self.writer is not None:
                self._require_idle()
            is_in_use = self.lock.entries > 1
            try:
                self._close(commit, is_in_use)
            except BaseException:
                self._close(commit, is_in_use)
                raise

    def _close(self, commit: bool, is_in_use: bool) -> None:
        writer = self.writer
        if commit and writer and not self.closed:
            try:
                self._changing.run(self._commit_and_shut, writer)
            except Error:
                self._let_go(is_in_use)
                raise
        self._let_go(is_in_use)

    def _commit_and_shut(self, writer: Writer) -> None:
        try:
            if writer.folder.durable and not writer.folder.failure:
                self._write(self._commit_last, commit_if_due=False)
        except StorageError as error:
            lost = writer.store.log.stop - writer.store.header.added
            raise StorageError(
                error.errno,
                f"{self.path} was closed without its last commit, which costs {lost} transitions "
                f"and any other changes since the one before: {error.__cause__ or error.strerror}"
                "\nTo be able to retry, call commit() first.",
            ) from error
        self.closed, self.quick = True, _DECLINING

    def _let_go(self, is_in_use: bool) -> None:
        """A read that a signal handler has interrupted keeps the maps until it returns."""
        self.closed, self.quick = True, _DECLINING
        store = self._store
        writer = self.writer
        if writer is not None:
            writer.appender.retire()
            writer.folder.close()
        if store is not None and not is_in_use:
            self.selector.priorities.unload()
            store.close()
        release = self._release  # A signal handler's `close` may clear it at any line.
        if release is not None:
            release()
        self._store = self.writer = self._release = None

    def _commit_last(self, writer: Writer) -> None:
        try:
            self._commit(writer)
        except ArgumentError as error:  # unusable metadata must not cost the rows
            self._commit(writer, _stored_metadata(writer.store))
            raise CastError(f"{error}. All else was committed.") from None

    def enter_child(self) -> None:
        self.rng = state.child_generator(self.rng, self.forks)
        self._release = None
        if self.writer is not None:
            self.writer.appender.retire()
            self.writer.folder.close()
            self.selector.priorities.distrust()
            self.writer, self.quick, self._inherited = None, _DECLINING, True

    def exit_process(self) -> None:
        writer = getattr(self, "writer", None)
        if writer is not None:
            self.close(commit=writer.folder.lock.is_held)  # An `open` that failed has let it go.

    __del__ = exit_process


def _stored_metadata(store: Store) -> dict[str, Any]:
    try:
        return state.copy_of_metadata(store.header.state.get("metadata", {}))
    except CastError as error:
        raise DamageError(f"the header of {store.path} is damaged: {error}") from None
