"""The rate limit. It has no state: the shards count, and each handle reads their counts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mmreplay._util.values import real_number, whole_number
from mmreplay.errors import ArgumentError
from mmreplay.integrations.ray._shard import Status


@dataclass(frozen=True)
class RateLimit:
    """Sampling waits for `min_size` transitions. From then on, each one that is added earns
    `samples_per_insert` samples, and whichever side gets `tolerance` samples ahead waits."""

    min_size: int = 1
    samples_per_insert: float | None = None
    tolerance: float = 10_000.0

    def __post_init__(self) -> None:
        whole_number(self.min_size, "min_size", 0)
        real_number(self.tolerance, "tolerance", 1.0)
        if self.samples_per_insert is not None:
            real_number(self.samples_per_insert, "samples_per_insert", 1e-9)


RateLimit.__module__ = "mmreplay.integrations.ray"  # Saved pickles name no private module.


class Counts:
    """Over the shards that answered."""

    def __init__(self, limit: RateLimit, statuses: Iterable[Status], share: float) -> None:
        """`share` is the part of all shards that answered, and so of `min_size` that is theirs."""
        self._limit = limit
        self._least = limit.min_size * share
        found = list(statuses)
        self._size = sum(len(status.held) for status in found)
        self._added = sum(status.held.stop for status in found)
        self._sampled = sum(status.sampled for status in found)
        self._credit = (self._added - self._least) * (limit.samples_per_insert or 0) - self._sampled

    def _state(self) -> str:
        limit = self._limit
        return (
            f"{self._added:,} transitions were added and {self._sampled:,} sampled, with "
            f"min_size={limit.min_size}, samples_per_insert={limit.samples_per_insert} and "
            f"tolerance={limit.tolerance:g}"
        )

    def why_not_sample(self, count: int) -> str | None:
        limit = self._limit
        if limit.samples_per_insert and count > 2 * limit.tolerance:
            raise ArgumentError(
                f"batch_size: {count} is over twice the rate limit's tolerance of "
                f"{limit.tolerance:g}, so it could wait for ever"
            )
        if self._size < self._least:
            why = f"the shards hold {self._size:,} transitions, and min_size is {limit.min_size:,}"
            uneven = "; some shards are full while others get too few streams"
            return why + uneven * (self._added > self._size)
        if limit.samples_per_insert and self._credit - count < -limit.tolerance:
            return f"sampling waits for more inserts: {self._state()}"
        return None

    def batches(self, count: int, most: int) -> int:
        """How many batches of `count` may be drawn now, given that one may."""
        if not self._limit.samples_per_insert or not count:
            return most
        return max(1, min(most, int((self._credit + self._limit.tolerance) // count)))

    def inserts(self) -> int:
        """How many transitions may be added now."""
        assert self._limit.samples_per_insert
        earned = (self._limit.tolerance - self._credit) / self._limit.samples_per_insert
        return max(math.ceil(earned), math.ceil(self._least) - self._size, 0)

    def why_not_insert(self) -> str:
        return f"adding waits for more samples: {self._state()}"
