"""The open stores of this process: paused around a fork, and committed at exit."""

import atexit
import os
import threading
import weakref
from typing import Protocol

from mmreplay import kernel
from mmreplay.storage.writer import Writer


class Handle(Protocol):
    lock: kernel.Mutex
    writer: Writer | None
    forks: int

    def enter_child(self) -> None: ...
    def close(self) -> None: ...


_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_paused: list[Handle] = []
_forking = threading.RLock()


def register(handle: Handle) -> None:
    with _forking:
        _handles.add(handle)


def _before_fork() -> None:
    """Waits for every call to finish, so that the child starts from a whole state."""
    _forking.acquire()
    handles = list(_handles)
    while len(_paused) < len(handles):
        # Waiting for one lock while holding another could deadlock with a user's callback.
        handle = handles[len(_paused)]
        if not _paused:
            handle.lock.__enter__()
        elif not handle.lock.enter_if_free():
            handles.insert(0, handles.pop(len(_paused)))
            while _paused:
                _paused.pop().lock.__exit__()
            continue
        _paused.append(handle)
    for handle in handles:
        handle.forks += 1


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
