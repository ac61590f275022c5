"""One open store: its lock among threads, its commits, and its life across forks and exit."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmreplay import kernel, state
from mmreplay.errors import ArgumentError, CastError, ClosedError, DamageError, ReadOnlyError
from mmreplay.storage.snapshot import snapshot
from mmreplay.storage.staging import require_vacant
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer


def _decline(*_: Any) -> bool:
    return False


class Handle:
    """Callers hold `lock` around every use. `try_add` is the kernel's quick way to add a row."""

    def __init__(
        self,
        store: Store,
        writer: Writer | None,
        rng: "np.random.Generator",
        cleanup: Callable[[], None] | None = None,
    ) -> None:
        self.path = store.path
        self.lock = kernel.Mutex()
        self.rng = rng
        self.metadata = _stored_metadata(store)
        self.writer = writer
        self.try_add: Callable[..., bool] = _decline
        self._store: Store | None = store
        self._cleanup = cleanup
        self._is_writing = False
        self._inherited = False  # the store shows a parent's uncommitted rows
        self._forks = 0
        with _forking:
            _handles.add(self)

    @property
    def closed(self) -> bool:
        return self._store is None

    @property
    def store(self) -> Store:
        if self._store is None:
            raise ClosedError(f"{self.path} has been closed")
        return self._store

    @contextmanager
    def exclusive(self) -> Iterator[Writer]:
        """The writer, unless this thread is already in the middle of a writing call."""
        with self.lock:
            store, writer = self.store, self.writer
            if writer is None:
                why = "a forked child only reads" if self._inherited else 'its mode is "r"'
                raise ReadOnlyError(f"{store.path} is read-only here: {why}")
            if self._is_writing:
                raise ArgumentError(
                    f"{store.path} was written to from a signal handler, in the middle of another "
                    "write. Set a flag in the handler, or raise SystemExit: closing commits."
                )
            writer.folder.check()
            try:
                self._is_writing, self.try_add = True, _decline
                yield writer
            finally:
                self._is_writing = False
                if not writer.folder.failure:
                    self.try_add = writer.appender.add

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """For a call that changes the store: it commits first, if a commit is due."""
        with self.exclusive() as writer:
            if writer.commit_is_due:
                self.commit(writer)
            yield writer

    def commit(self, writer: Writer) -> None:
        self._commit(writer, state.copy_of_metadata(self.metadata))

    def _commit(self, writer: Writer, metadata: dict[str, Any]) -> None:
        writer.commit({"generator": state.generator_to_json(self.rng), "metadata": metadata})

    def snapshot(self, dest: str) -> None:
        with self.lock:
            if self.writer is None:
                snapshot(Store.of(self.path) if self._inherited else self.store, dest)
                return
            with self.exclusive() as writer:
                require_vacant(dest)
                writer.seal_for_sharing()
                self.commit(writer)
                snapshot(writer.store, dest, writer.folder.durable)

    def refresh(self) -> bool:
        with self.lock:
            store = self.store
            if self.writer is not None:
                return False
            if self._inherited:
                store = Store(store.path, store.threads)
            if not store.refresh():
                return False
            self._store, self._inherited = store, False
            self.metadata = _stored_metadata(store)
            return True

    def close(self) -> None:
        with self.lock:
            store, writer = self._store, self.writer
            if store is None:
                return
            if self._is_writing:
                with self.exclusive():  # raises, and leaves the interrupted call to unwind
                    pass
            try:
                if writer is not None and self._cleanup is None and not writer.folder.failure:
                    self._commit_last()
            finally:
                self._store, self.writer, self.try_add = None, None, _decline
                store.close()
                if writer is not None:
                    writer.close()
                if self._cleanup is not None:
                    self._cleanup()

    def _commit_last(self) -> None:
        with self.exclusive() as writer:
            try:
                self.commit(writer)
            except ArgumentError as error:  # unusable metadata must not cost the rows
                self._commit(writer, _stored_metadata(writer.store))
                raise CastError(f"{error}. All else was committed.") from None

    def before_fork(self) -> None:
        self.lock.__enter__()
        self._forks += 1

    def enter_child(self) -> None:
        self.lock.forget_waiters()
        self.lock.__exit__()
        self.rng = state.child_generator(self.rng, self._forks)
        self._cleanup = None
        if self.writer is not None:
            self.writer.folder.close()
            self.writer, self.try_add, self._inherited = None, _decline, True

    def __del__(self) -> None:
        if getattr(self, "writer", None) is not None:
            self.close()


def _stored_metadata(store: Store) -> dict[str, Any]:
    try:
        return state.copy_of_metadata(store.header.state.get("metadata", {}))
    except CastError as error:
        raise DamageError(f"the header of {store.path} is damaged: {error}") from None


_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_paused: list[Handle] = []
_forking = threading.RLock()


def _before_fork() -> None:
    """Waits for every call to finish, so that the child starts from a whole state."""
    _forking.acquire()
    for handle in list(_handles):
        handle.before_fork()
        _paused.append(handle)


def _after_fork(in_child: bool) -> None:
    while _paused:
        handle = _paused.pop()
        if in_child:
            handle.enter_child()
        else:
            handle.lock.__exit__()
    _forking.release()


def _close_all() -> None:
    errors = []
    for handle in list(_handles):
        try:
            if handle.writer is not None:
                handle.close()
        except (OSError, ValueError) as error:
            errors.append(error)
    if errors:
        raise ExceptionGroup("stores that were still open could not be committed", errors)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(False),
    after_in_child=lambda: _after_fork(True),
)
atexit.register(_close_all)
