"""Summaries of the runs that a store holds, made from its flags and rewards alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

import numpy as np

from mmreplay.batch import Batch
from mmreplay.sampling.options import ViewOptions
from mmreplay.storage.store import Store
from mmreplay.values import Ids

CHUNK_ROWS = 1 << 17


@dataclass(slots=True, eq=False)
class Episode:
    """The held part of one run. Its transitions are read only when asked for.

    `ending` is None if no end flag closes it, and `has_start` is false if its first steps were
    evicted or never stored.
    """

    stream: int
    first_id: int
    last_id: int
    length: int
    total_reward: Any
    ending: Literal["terminated", "truncated"] | None
    has_start: bool
    _get: Callable[..., Batch] = field(repr=False)
    _walk: Callable[[int, int], Ids] = field(repr=False)

    @property
    def complete(self) -> bool:
        return self.has_start and self.ending is not None

    @property
    def ids(self) -> Ids:
        """Raises KeyError if the first of them has been evicted since."""
        return self._walk(self.first_id, self.length)

    def get(self, **view: Unpack[ViewOptions]) -> Batch:
        return self._get(self.ids, **view)

    def __len__(self) -> int:
        return self.length


def episodes(
    store: Store, get: Callable[..., Batch], walk: Callable[[int, int], Ids]
) -> list[Episode]:
    log, found, latest = store.log, list[Episode](), dict[int, Episode]()
    for start in range(log.start, log.stop, CHUNK_ROWS):
        ids = np.arange(start, min(start + CHUNK_ROWS, log.stop))
        terminated, truncated, _, streams = log.endings(ids)
        is_first, steps = log.beginnings(ids)
        rewards = log.take([store.columns.index["reward"]], ids)[0]

        order = np.argsort(streams, kind="stable")
        cuts = np.flatnonzero((steps[order] == 0) | (np.diff(streams[order], prepend=-1) != 0))
        wide = np.promote_types(rewards.dtype, np.float64)
        totals = np.add.reduceat(rewards[order].astype(wide), cuts, axis=0)
        stops = np.append(cuts[1:], len(ids))
        for first, last, length, total in zip(
            order[cuts].tolist(),
            order[stops - 1].tolist(),
            (stops - cuts).tolist(),
            totals,
            strict=True,
        ):
            stream = int(streams[first])
            if steps[first] == 0 or stream not in latest:
                latest[stream] = Episode(
                    stream, start + first, 0, 0, 0.0, None, bool(is_first[first]), get, walk
                )
                found.append(latest[stream])
            episode = latest[stream]
            episode.last_id, episode.length = start + last, episode.length + length
            episode.total_reward = episode.total_reward + (total if total.ndim else total.item())
            episode.ending = (
                "terminated" if terminated[last] else "truncated" if truncated[last] else None
            )
    return sorted(found, key=lambda episode: episode.first_id)
