"""The screens of a batch as the records that make them, to be decoded by another process."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Array, Ids
from mmreplay.storage.columns import LINK_FILE, WINDOW_BYTES
from mmreplay.storage.store import Store


@dataclass
class Excerpt:
    """One screen of a segment of its own, whose rows are obs and next_obs in turn."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    threads: int
    sides: int  # of obs and next_obs, how many were asked for
    layout: tuple[int, int, int, int, int, str]
    files: list[Array]
    places: dict[int, Array] = field(default_factory=dict)  # by side, where to decode it

    @cached_property
    def log(self) -> kernel.Log:
        nothing, rows = [0] * (LINK_FILE + 1 + len(self.files)), len(self.files[0]) // WINDOW_BYTES
        segment = kernel.Files(["a shard's answer"] * len(nothing), 0, 0, [self.layout])
        for index in range(len(nothing)):
            segment.map(index, 0, "", False)
        segment.settle(rows, nothing, nothing)
        for index, data in enumerate(self.files, LINK_FILE + 1):
            segment.put(index, data.tobytes())
        log = kernel.Log([], [(self.shape, self.dtype)], self.threads)
        log.set_segments((segment,), 0, rows)
        return log


@dataclass
class Coded:
    """Stands in for some rows of an excerpt's obs or next_obs."""

    excerpt: Excerpt
    side: int
    rows: range
    inner: tuple[int, ...]  # the axes between the rows and an observation's own

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.inner, *self.excerpt.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.excerpt.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: slice) -> "Coded":
        return Coded(self.excerpt, self.side, self.rows[kept], self.inner)

    def write_to(self, place: Array) -> None:
        """The two sides share frames, so neither is written until both have a place."""
        excerpt, width = self.excerpt, math.prod(self.inner)
        excerpt.places[self.side] = place
        if len(excerpt.places) < excerpt.sides:
            return
        places, excerpt.places = excerpt.places, {}
        pairs = np.arange(self.rows.start * width, self.rows.stop * width).reshape(len(self), width)
        obs, next_obs = (
            excerpt.log.refs(2 * pairs + side, True) if side in places else None for side in (0, 1)
        )
        excerpt.log.gather(0, obs, next_obs, (places.get(0), places.get(1)))


def gather(store: Store, screen: int, obs: Ids | None, next_obs: Ids | None) -> list[Any]:
    """As `Log.gather`, but with `Coded` for arrays, if one framing serves and that is smaller."""
    if not (found := store.log.excerpt(screen, obs, next_obs)):
        return store.log.gather(screen, obs, next_obs)
    leaf, sides = store.columns.screens[screen], (obs is not None) + (next_obs is not None)
    excerpt = Excerpt(leaf.shape, leaf.dtype, store.threads, sides, *found)
    return [
        None if refs is None else Coded(excerpt, side, range(len(refs)), refs.shape[1:])
        for side, refs in enumerate((obs, next_obs))
    ]
