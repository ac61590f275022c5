"""Taking a folder for writing, without harming one that holds something else."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mmreplay.errors import ExistsError, FormatError
from mmreplay.storage import header as headers
from mmreplay.storage.filesets import is_data_file
from mmreplay.storage.folder import Folder, explained, make_folders
from mmreplay.storage.header import DRAFT_NAME, HEADER_NAME
from mmreplay.storage.lock import LOCK_NAME, Lock

_IGNORED = {LOCK_NAME, DRAFT_NAME, "lost+found", ".DS_Store", ".gitkeep", ".gitignore"}


def has_store(path: str) -> bool:
    return os.path.exists(os.path.join(path, HEADER_NAME))


def _inspect(path: str, must_create: bool, replacing: bool) -> None:
    if not os.path.lexists(path):
        return
    if not os.path.isdir(path):
        raise ExistsError(errno.EEXIST, f"{path} is not a folder, and a store is one")
    names = sorted(set(os.listdir(path)) - _IGNORED)
    if HEADER_NAME in names and must_create:
        raise ExistsError(errno.EEXIST, f'{path} already holds a store, and mode="x" only creates')
    others = [name for name in names if name != HEADER_NAME]
    if replacing and others and all(map(is_data_file, others)):
        return  # a store, however damaged, or what a restore that was cut short left
    if HEADER_NAME in names:
        headers.decode(headers.read_bytes(path), path)
    elif any(map(is_data_file, names)):
        raise FormatError(f"{path} holds the data files of a store, but no {HEADER_NAME}")
    elif names:
        raise FormatError(
            f"{path} is not a store and is not empty (it holds {names[0]!r}); choose another folder"
        )


@contextmanager
def claim(
    path: str, must_create: bool, replacing: bool = False, durable: bool = True
) -> Iterator[tuple[Folder, Lock]]:
    """Locks a store or an empty folder. On an error it unlocks, and leaves no half-built store."""
    with explained(f"open {path}"):
        _inspect(path, must_create, replacing)
        made = make_folders(path)
    folder, lock, creating = Folder(path, durable, has_store(path)), None, False
    try:
        lock = Lock(path)
        creating = not has_store(path)
        if must_create and not creating:
            _inspect(path, must_create, replacing)
        yield folder, lock
    except BaseException:
        folder.close()
        for name in [HEADER_NAME, *folder.created, LOCK_NAME] if creating else []:
            with suppress(OSError):
                os.unlink(os.path.join(path, name))
        if made:
            with suppress(OSError):
                os.rmdir(path)
        if lock:
            lock.release()
        raise
