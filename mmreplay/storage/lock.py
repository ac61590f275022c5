"""The writer's lock. The system drops it when its process ends, however that happens."""

import errno
import fcntl
import os
import threading
import weakref

from mmreplay.errors import LockedError
from mmreplay.storage.folder import explained

LOCK_NAME = "lock"

_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_forking = threading.RLock()


class Lock:
    def __init__(self, folder: str) -> None:
        self._descriptor: int | None = None
        path = os.path.join(folder, LOCK_NAME)
        with explained(f"lock {folder} for writing"), _forking:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            _held.add(self)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(self._descriptor), os.stat(path)):
                    raise BlockingIOError  # a creator that failed has removed the file
            except BlockingIOError:
                self.forget()
                raise LockedError(
                    errno.EWOULDBLOCK,
                    f"{folder} is locked: another writer has it open. Close that one, or open "
                    'this one with mode="r".',
                ) from None
            except BaseException:
                self.forget()
                raise

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave it locked while a child that is just starting has a copy.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.forget()

    def forget(self) -> None:
        """Closes this process's copy. In a forked child, unlocking would free the parent's lock."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self) -> None:
        self.forget()


def _forget_all() -> None:
    for lock in list(_held):
        lock.forget()
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_forget_all
)
