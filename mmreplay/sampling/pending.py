"""A batch that has been drawn, and is still being read."""

from collections.abc import Callable
from typing import NoReturn, Protocol

from mmreplay import kernel
from mmreplay.batch import Batch
from mmreplay.errors import CastError

Job = kernel.Job


class PendingBatch(Protocol):
    """What `sample_async` returns. It keeps what it reads, so the store may change or close."""

    def result(self) -> Batch:
        """Waits for the batch, and helps to read what is left. Each call gives the same one."""


class PendingJobs:
    def __init__(self, jobs: list[Job], whole: Batch | Callable[[], Batch]) -> None:
        """`whole` is the batch, or puts it together once the jobs have finished."""
        self._state = jobs, whole

    def result(self) -> Batch:
        jobs, whole = self._state
        for job in jobs:
            job.finish()
        batch = whole if isinstance(whole, Batch) else whole()
        self._state = [], batch
        return batch

    def __reduce__(self) -> NoReturn:
        raise CastError("a pending batch cannot be pickled or copied; use its result()")
