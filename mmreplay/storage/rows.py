"""The arguments of a writing call, checked and laid out before anything is stored."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmreplay import kernel
from mmreplay._util.values import Array, Ids, as_array, as_flags, as_ids
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.schema import FIELDS, match
from mmreplay.storage.columns import Columns

TERMINATED, TRUNCATED, HAS_NEXT = 1, 2, 4
CUT = 2  # in Rows.first: a new run begins mid-episode, even if it could continue


@dataclass
class Steps:
    """Transitions as the caller gave them: `count` of each, or a single one if that is None."""

    count: int | None
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Any
    streams: Ids
    first: Any = None
    mask: Any = None
    has_next_obs: Any = None

    @classmethod
    def of(cls, batch: Batch) -> "Steps":
        fields = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated
        rest = batch.truncated, batch.extras, batch.streams
        return cls(len(batch), *fields, *rest, has_next_obs=batch.has_next_obs)

    def fields(self) -> dict[str, Any]:
        extras = {} if self.extras is None else self.extras
        return dict(zip(FIELDS, (self.obs, self.action, self.reward, extras), strict=True))


@dataclass
class Rows:
    """Arrays with one row per transition, in kernel order. Only the rows in `chosen` are stored."""

    values: list[Array]
    nexts: list[Array | None]
    chosen: Ids
    streams: Ids
    flags: NDArray[np.uint8]
    first: NDArray[np.int8]


def count_steps(reward: Any) -> int:
    shape = as_array(reward, "reward", keep=False).shape
    if not shape:
        raise ArgumentError("reward: expected one for each transition, got a single number")
    return int(shape[0])


def distinct_streams(streams: Any, count: int) -> Ids:
    if streams is None:
        if count > kernel.MAX_STREAMS:
            raise ArgumentError(
                f"a store has at most {kernel.MAX_STREAMS} streams, got {count} rows"
            )
        return np.arange(count, dtype=np.int64)
    chosen = as_ids(streams, "streams")
    if chosen.shape != (count,):
        raise ArgumentError(f"streams: expected shape {(count,)}, got {chosen.shape}")
    listed = chosen.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < kernel.MAX_STREAMS:
        raise ArgumentError(
            f"streams: expected 0 to {kernel.MAX_STREAMS - 1}, got {min(listed)} to {max(listed)}"
        )
    if len(set(listed)) < count:
        raise ArgumentError("streams: a stream appears twice; `extend` adds several steps of one")
    return chosen


def lay_out(steps: Steps, columns: Columns) -> Rows:
    assert columns.schema is not None
    count, n = steps.count, len(steps.streams)
    leading = () if count is None else (count,)
    keep = None if steps.mask is None else as_flags(steps.mask, count, "mask")
    known = (
        None if steps.has_next_obs is None else as_flags(steps.has_next_obs, count, "has_next_obs")
    )
    if steps.next_obs is None and known is not None and known.any():
        raise ArgumentError("has_next_obs is true for some rows, but next_obs is None")

    values: list[Any] = [None] * len(columns.index)
    nexts = values.copy()
    for field, value in steps.fields().items():
        for leaf, part in match(columns.schema[field], value, field):
            values[columns.index[leaf.name]] = leaf.convert(part, leading, keep)
    if steps.next_obs is not None:
        needed = keep if known is None else known if keep is None else known & keep
        for leaf, part in match(columns.schema["obs"], steps.next_obs, "next_obs"):
            nexts[columns.index[leaf.name]] = leaf.convert(part, leading, needed, "next_")
    if count is None:
        values, nexts = ([a if a is None else a[None] for a in side] for side in (values, nexts))

    flags = as_flags(steps.truncated, count, "truncated") * np.uint8(TRUNCATED)
    flags |= as_flags(steps.terminated, count, "terminated")
    if steps.next_obs is not None:
        flags |= HAS_NEXT if known is None else known * np.uint8(HAS_NEXT)
    return Rows(
        values,
        nexts,
        np.arange(n, dtype=np.int64) if keep is None else np.flatnonzero(keep),
        steps.streams,
        flags,
        _first(steps.first, count, n),
    )


def _first(first: Any, count: int | None, n: int) -> NDArray[np.int8]:
    """1 or 0 where the caller said whether an episode starts, and -1 elsewhere."""
    if first is None:
        return np.full(n, -1, np.int8)
    if count is not None and isinstance(first, list | tuple) and any(f is None for f in first):
        stated = as_flags([False if f is None else f for f in first], count, "first")
        return np.where([f is None for f in first], -1, stated).astype(np.int8)
    if count is not None and as_array(first, "first").ndim == 0:
        return np.full(n, as_flags(first, None, "first")[0], np.int8)
    return as_flags(first, count, "first").astype(np.int8)
