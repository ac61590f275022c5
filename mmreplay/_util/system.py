"""Calls to the file system: making things durable, and explaining what fails."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mmreplay.errors import DeniedError, Error, StorageError, warn

# How a file system says that it does not have a call.
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}

_SPACE = "Nothing committed is lost. Free some space, then repeat the call."
_ADVICE = {
    errno.ENOSPC: _SPACE,
    errno.EDQUOT: _SPACE,
    errno.EFBIG: "Nothing committed is lost. Raise the limit on file sizes, then repeat the call.",
    errno.EIO: "Nothing committed has been changed. Check the disk, then run `mmreplay verify`.",
    errno.EMFILE: "The process has too many open files; raise `ulimit -n`.",
    errno.EROFS: 'The file system is read-only; open the store with mode="r".',
    errno.EACCES: 'Check the permissions. Reading with mode="r" needs no right to write.',
}


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turns an OSError into one of ours, which says what failed and what to do."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error) or is_alarm(error):
            raise
        raise system_error(doing, error) from error


def system_error(doing: str, error: OSError) -> StorageError:
    kind = DeniedError if isinstance(error, PermissionError) else StorageError
    message = f"cannot {doing}: {error.strerror or error}. {_ADVICE.get(error.errno or 0, '')}"
    return kind(error.errno, message.strip())


def is_alarm(error: OSError) -> bool:
    """Whether a signal handler raised this, and not the system. A TimeoutError is an OSError."""
    return isinstance(error, TimeoutError | InterruptedError) and error.errno is None


def sync_file(descriptor: int) -> None:
    if not _sync(descriptor):
        warn("this file system cannot sync files, so a power cut may lose what was just written")


def sync_folder(path: str) -> None:
    """A file system that cannot sync a folder, such as SMB, makes names durable by itself."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> bool:
    """Uses the strongest sync that the file system has. Returns False if it has none."""
    calls: list[Callable[[int], object]] = [os.fsync]
    if full_sync := getattr(fcntl, "F_FULLFSYNC", 0):  # On macOS, fsync stops at the drive's cache.
        calls.insert(0, lambda file: fcntl.fcntl(file, full_sync))
    for call in calls:
        try:
            call(descriptor)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
        else:
            return True
    return False


def make_folders(path: str) -> bool:
    """Creates a folder and its parents, durably. Returns whether it was new."""
    if os.path.isdir(path):
        return False
    parent = os.path.dirname(path)
    make_folders(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
        return False
    try:
        sync_folder(parent)
    except OSError:
        with suppress(OSError):
            os.rmdir(path)
        raise
    return True
