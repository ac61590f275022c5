"""Making batches on a background thread, while the caller computes."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Self, TypeVar

from mmreplay._util.values import whole_number
from mmreplay.errors import ArgumentError, CastError

Item = TypeVar("Item")


class Prefetch(Generic[Item]):
    """An iterator over the results of calling `source` again and again, or over its items.

    Each is begun when the one `depth` before it is handed out, and no earlier: so it can miss what
    was added or updated during the caller's last `depth` steps. An error is raised in its turn.
    """

    def __init__(self, source: Callable[[], Item] | Iterable[Item], depth: int = 2) -> None:
        depth = whole_number(depth, "depth", 1, 1024)
        if isinstance(source, Iterable):
            source = iter(source).__next__
        if not callable(source):
            raise CastError(
                "source: expected an iterable, or a function such as "
                f"lambda: replay.sample(32), got {source!r}"
            )
        self._make = source
        self._process = os.getpid()
        self._thread = ThreadPoolExecutor(1, "mmreplay-prefetch")
        self._coming = deque(self._thread.submit(source) for _ in range(depth))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if os.getpid() != self._process:
            raise ArgumentError("a Prefetch does not survive a fork; make one in the child")
        if not self._coming:
            raise StopIteration
        if isinstance(self._coming[0].exception(), StopIteration):
            self.close()
            raise StopIteration
        self._coming.append(self._thread.submit(self._make))
        return self._coming.popleft().result()

    def close(self) -> None:
        """Waits for the batch being made, drops the rest and ends the thread."""
        self._coming.clear()
        if os.getpid() == self._process:
            self._thread.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
