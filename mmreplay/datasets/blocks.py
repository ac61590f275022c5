"""What passes between a store and another format."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from mmreplay._util.prefetching import Prefetch
from mmreplay._util.tree import leaves, map_leaves
from mmreplay._util.values import Array
from mmreplay.datasets import placeholders
from mmreplay.datasets.inventory import Inventory
from mmreplay.errors import FormatError
from mmreplay.storage import rows

Item = TypeVar("Item")

BLOCK_BYTES = 8 << 20
MAX_BLOCK_ROWS = 1 << 15
START, CUT, FOLLOWS = 1, rows.CUT, -1  # the values of Block.first


@dataclass
class Summary:
    """What an import or export did. `notes` has what the format could not tell or hold."""

    format: str
    transitions: int = 0
    episodes: int = 0
    notes: list[str] = field(default_factory=list)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        counts = (self.transitions, "transition"), (self.episodes, "episode")
        head = " in ".join(f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in counts)
        head += f", as {self.format}"
        return "\n".join([head, *(f"- {note}" for note in self.notes)])


@dataclass
class Block:
    """Consecutive transitions of one stream."""

    obs: Any
    action: Any
    reward: Array
    next_obs: Any
    terminated: Array
    truncated: Array
    has_next_obs: Array
    first: Array  # START, CUT, or FOLLOWS to leave it to the comparison of observations
    extras: Any
    stream: int = 0
    priority: Array | None = None

    def __len__(self) -> int:
        return len(self.first)

    def rows(self, which: Any) -> "Block":
        parts = {k: v for k, v in vars(self).items() if k != "stream" and v is not None}
        return replace(self, **map_leaves(parts, lambda array: array[which]))


@dataclass
class Job:
    """One import: what was asked for, and what the reader finds out before its first block."""

    path: str
    summary: Summary
    fields: Mapping[str, Any]
    max_episode_steps: int | None
    source_bytes: int
    total: int | None = None  # transitions, where that is known in advance
    metadata: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # for opening a new store
    inventory: Inventory = field(default_factory=Inventory)

    def note(self, text: str) -> None:
        self.summary._note(text)

    def use_file(self, path: str) -> str:
        """Returns `path`, and counts it as used. Refuses a pointer in place of the file."""
        placeholders.require_content(path)
        self.inventory.use("files", [os.path.relpath(path, self.path)])
        return path

    def fail(self, problem: str) -> FormatError:
        return FormatError(f"{self.path}: {problem}")

    def require_plausible(self, tree: Any) -> None:
        """Refuses shapes that no compression could fit into the source."""
        for array in leaves(tree):
            count = array.shape[0] if array.shape else 1
            too_large = count * row_bytes(array) > (1 << 30) + 20_000 * self.source_bytes
            if too_large or count > 1_000_000 + 100 * self.source_bytes:
                raise self.fail(
                    f"an array of shape {array.shape} cannot fit in {self.source_bytes} B"
                )


Reader = Callable[[Job], Iterator[Block]]


def row_bytes(tree: Any) -> int:
    return sum(int(np.prod(a.shape[1:], dtype=object)) * a.dtype.itemsize for a in leaves(tree))


def block_rows(bytes_per_row: int) -> int:
    return min(max(1, BLOCK_BYTES // (bytes_per_row + 1)), MAX_BLOCK_ROWS)


def ahead(items: Generator[Item, None, None], depth: int) -> Generator[Item, None, None]:
    """The same items, made up to `depth` in advance. Closing this closes `items` too."""
    with closing(items), Prefetch(items, depth) as coming:
        yield from coming
