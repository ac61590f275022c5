"""Transitions on their way into a store. Every kind of write hands over this one type."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from mmreplay._util.tree import map_leaves
from mmreplay._util.values import Array, Flags, Ids, Nested
from mmreplay.batch import Batch
from mmreplay.schema import FIELDS, Schema, Tree, match


class Boundary(IntEnum):
    """What is known of how a row relates to the one before it in its stream.

    A row can continue a run only if that run is open and its last next_obs is this row's obs.
    """

    UNKNOWN = -1  # The row continues the run if it can. Otherwise it starts an episode.
    NO_START = 0  # The row continues the run if it can. Otherwise it begins one mid-episode.
    EPISODE_START = 1
    MID_EPISODE_START = 2


@dataclass
class Transitions:
    """Every array has one entry for each row, and rows of one stream are in order.

    Until `converted` has been called, obs, action, reward, next_obs and extras may be in any form
    that a user can pass.
    """

    obs: Nested
    action: Nested
    reward: Array
    next_obs: "Nested | None"
    terminated: Flags
    truncated: Flags
    has_next_obs: Flags
    boundaries: Array  # Each is a Boundary.
    extras: dict[str, Nested] | None
    streams: Ids | int = 0
    priorities: Array | None = None  # These are float32, with NaN where a row has none.
    mask: Flags | None = None  # The rows where this is false are skipped, whatever they hold.
    is_single: bool = False  # There is one row, and the five values above lack the rows' axis.

    @classmethod
    def of(cls, batch: Batch, boundaries: Array, priorities: Array | None = None) -> "Transitions":
        return cls(
            batch.obs,
            batch.action,
            batch.reward,
            batch.next_obs,
            batch.terminated,
            batch.truncated,
            batch.has_next_obs,
            boundaries,
            batch.extras,
            batch.streams,
            priorities,
        )

    def __len__(self) -> int:
        return len(self.boundaries)

    def rows(self, which: slice | Array) -> "Transitions":
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray | dict | tuple)}
        return replace(self, **map_leaves(arrays, lambda array: array[which]))

    def kept_rows(self) -> Ids:
        return np.arange(len(self)) if self.mask is None else np.flatnonzero(self.mask)

    def fields(self) -> dict[str, Nested]:
        extras = {} if self.extras is None else self.extras
        return dict(zip(FIELDS, (self.obs, self.action, self.reward, extras), strict=True))

    def converted(self, schema: Schema) -> "Transitions":
        """The same rows, as arrays that are nested, shaped and typed as the schema says."""
        leading = () if self.is_single else (len(self),)

        def convert(tree: Tree, value: object, name: str, needed: Flags | None) -> Nested:
            prefix = "next_" if name == "next_obs" else ""
            arrays = {
                leaf.name: leaf.convert(part, leading, needed, prefix)
                for leaf, part in match(tree, value, name)
            }
            axis = None if self.is_single else ...
            nested: Nested = map_leaves(tree, lambda leaf: arrays[leaf.name][axis])
            return nested

        fields = {k: convert(schema[k], value, k, self.mask) for k, value in self.fields().items()}
        if self.next_obs is not None:
            needed = self.has_next_obs if self.mask is None else self.has_next_obs & self.mask
            unless_all = None if needed.all() else needed
            fields["next_obs"] = convert(schema["obs"], self.next_obs, "next_obs", unless_all)
        return replace(self, is_single=False, **fields)  # type: ignore[arg-type]
