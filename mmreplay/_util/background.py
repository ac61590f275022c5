"""Short-lived threads that wait for the disk, so that the caller need not."""

import _thread
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from mmreplay._util.interrupts import run_to_end

Item = TypeVar("Item")

_here = threading.local()


def is_here() -> bool:
    """Whether this is such a thread. No user sees what it raises."""
    return hasattr(_here, "is_background")


def _enter() -> None:
    _here.is_background = True


def start(work: Callable[[], object]) -> bool:
    """Returns False if no thread can be had. Unlike `Thread.start`, this waits for nothing."""

    def run() -> None:
        _enter()
        work()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        return False
    return True


def try_each(work: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    """Works on several items at once. The caller sees for itself which are done, or have failed."""
    pool = ThreadPoolExecutor(threads, "mmreplay-sync", _enter)
    try:
        with suppress(RuntimeError):  # No thread can be started while Python exits.
            for item in items:
                pool.submit(work, item)
    finally:
        run_to_end(pool.shutdown)
