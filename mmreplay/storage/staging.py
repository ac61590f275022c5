"""Building a new store beside its destination, so that it appears whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mmreplay.errors import ExistsError
from mmreplay.storage.folder import explained, make_folders, sync_folder
from mmreplay.storage.lock import LOCK_NAME, Lock

STAGE_PREFIX = ".mmreplay-partial-"


def require_vacant(dest: str) -> None:
    with explained(f"create {dest}"):
        taken = os.path.lexists(dest) and not (os.path.isdir(dest) and not os.listdir(dest))
    if taken:
        raise ExistsError(
            errno.EEXIST, f"{dest} already exists and is never overwritten; choose a new path"
        )


def _remove(stage: str) -> None:
    with suppress(OSError):
        for name in sorted(os.listdir(stage), key=lambda name: name == LOCK_NAME):
            path = os.path.join(stage, name)
            if os.path.isdir(path):
                import shutil

                shutil.rmtree(path)
            else:
                os.unlink(path)
        os.rmdir(stage)


def _sweep(parent: str) -> None:
    """Removes the stages of killed processes, whose hard links would pin evicted files."""
    for name in os.listdir(parent):
        stage = os.path.join(parent, name)
        if name.startswith(STAGE_PREFIX) and not os.path.islink(stage):
            with suppress(OSError):
                # A live stage is locked before it gets its second file.
                if len(os.listdir(stage)) > 1:
                    lock = Lock(stage)
                    _remove(stage)
                    lock.release()


@contextmanager
def workspace(dest: str) -> Iterator[tuple[str, Lock]]:
    """Yields a locked, empty folder beside `dest`, and removes whatever is left of it."""
    parent = os.path.dirname(dest)
    stage = os.path.join(parent, STAGE_PREFIX + os.urandom(8).hex())
    lock = None
    try:
        with explained(f"create {dest}"):
            make_folders(parent)
            _sweep(parent)
            os.mkdir(stage)
        lock = Lock(stage)
        yield stage, lock
    finally:
        _remove(stage)
        if lock:
            lock.release()


@contextmanager
def staged(dest: str) -> Iterator[tuple[str, Lock]]:
    """Yields a locked, empty folder, which becomes `dest` once it is filled and synced."""
    require_vacant(dest)
    with workspace(dest) as (stage, lock):
        yield stage, lock
        with explained(f"create {dest}"):
            require_vacant(dest)
            os.rename(stage, dest)
            try:
                sync_folder(os.path.dirname(dest))
            except OSError:
                os.rename(dest, stage)
                raise
