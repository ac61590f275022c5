"""Writing and removing the files of a store, in the order that survives a power cut."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from mmreplay import kernel
from mmreplay._util.lock import Lock
from mmreplay._util.system import explained, is_alarm, sync_file, sync_folder
from mmreplay.errors import Error, StorageError

MAX_OPEN_FILES = 64
WRITEBACK_BYTES = 8 << 10
EARLY_SYNC_BYTES = 8 << 20


class Folder:
    """Writes the files of one folder, and remembers which of them are not durable yet.

    A failed write can be repeated. A failed sync cannot, because the system may have dropped the
    pages and would report success next time: from then on, `check` raises and nothing is removed.
    """

    def __init__(self, lock: Lock, durable: bool = True, inherited: bool = False) -> None:
        self.lock = lock
        self.path = lock.folder
        self.created: set[str] = set()
        self.failure: OSError | None = None
        self.durable = durable
        self._unsynced: dict[str, int] = {}
        self._has_new_names = inherited  # a killed writer may not have synced its last rename
        self._has_chores, self._written = False, 0

    def check(self) -> None:
        if self.failure:
            raise StorageError(
                self.failure.errno,
                f"{self.path} could not be synced to disk ({self.failure.strerror}), so it takes "
                "no more writes. Close it and open it again to go on from the last commit.",
            ) from self.failure

    def write(self, name: str, at: int, data: bytes) -> None:
        path = os.path.join(self.path, name)
        self.lock.check()
        with explained(f"write {path}"):
            if name not in self._unsynced:
                if len(self._unsynced) >= MAX_OPEN_FILES:
                    self._sync_files(list(self._unsynced)[: MAX_OPEN_FILES // 4])
                self.created.add(name)
                self._has_new_names |= at == 0
                flags = os.O_WRONLY | (os.O_CREAT if at == 0 else 0)
                self._unsynced[name] = os.open(self.lock.prefix + name, flags, 0o666)
                self.lock.check()  # The path may have changed its meaning just before the open.
            view = memoryview(data)
            while view:
                written = os.pwrite(self._unsynced[name], view, at)
                view, at = view[written:], at + written
        if self.durable and len(data) >= WRITEBACK_BYTES:
            kernel.start_writeback(self._unsynced[name])
        self._written += len(data)
        if self.durable and self._written >= EARLY_SYNC_BYTES:
            self._has_chores, self._written = True, 0
            kernel.sync_later(path)

    def link(self, source: str, name: str, is_durable: bool) -> bool:
        """False where a hard link cannot be made, so that the caller copies instead."""
        self.lock.check()
        self.created.add(name)
        self._has_new_names = True
        try:
            os.link(source, self.lock.prefix + name)
        except OSError:
            return False
        if not is_durable:
            self.write(name, 0, b"")  # puts it among the files to sync
        return True

    def sync(self) -> None:
        """Makes every file written so far durable, under its name."""
        self._sync_files(list(self._unsynced))
        if self._has_new_names:
            self._sync_names()

    def _sync_files(self, names: list[str]) -> None:
        for name in names if self.durable else ():
            kernel.start_writeback(self._unsynced[name])  # the disk then takes them all at once
        for name in names:
            self._sync_file(name)

    def _sync_names(self) -> None:
        with self._syncing():
            if self.durable:
                sync_folder(self.path)
        self._has_new_names = False

    def replace(self, name: str, temporary: str, data: bytes) -> None:
        """Gives a file new contents, atomically and durably."""
        self.remove(temporary)
        self.write(temporary, 0, data)
        self._sync_file(temporary)
        target = os.path.join(self.path, name)
        self.lock.check()
        with explained(f"replace {target}"):
            os.rename(self.lock.prefix + temporary, target)
        self.created.discard(temporary)
        self._sync_names()

    def remove(self, name: str) -> None:
        """Removes a file that no durable header names. If that fails, it stays in `created`."""
        self.check()
        self.lock.check()
        if name in self._unsynced:
            os.close(self._unsynced.pop(name))
        with suppress(OSError):
            with suppress(FileNotFoundError):
                os.unlink(self.lock.prefix + name)
            self.created.discard(name)

    def remove_all(self, names: Collection[str]) -> None:
        """Likewise. The names go at once, and the space by the time of `close`."""

        def remove() -> None:
            for name in names:
                self.remove(name)

        self._has_chores |= bool(names)
        kernel.while_pinned((os.path.join(self.path, name) for name in names), remove)

    def close(self) -> None:
        while self._unsynced:
            with suppress(OSError):
                os.close(self._unsynced.popitem()[1])
        if self._has_chores:
            kernel.wait_for_chores()

    def _sync_file(self, name: str) -> None:
        with self._syncing():
            if self.durable:
                sync_file(self._unsynced[name])
            os.close(self._unsynced.pop(name))

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except OSError as error:
            if isinstance(error, Error) or is_alarm(error):
                raise
            self.failure = error
            self.check()
