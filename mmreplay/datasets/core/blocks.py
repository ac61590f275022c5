"""Transitions pass between a store and another format in blocks of a bounded size."""

from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

import numpy as np

from mmreplay._util.prefetching import Prefetch
from mmreplay._util.tree import leaves
from mmreplay.datasets.core.lazy import LazyTree

Item = TypeVar("Item")

BLOCK_BYTES = 8 << 20
MAX_BLOCK_ROWS = 1 << 15


def row_bytes(tree: LazyTree) -> int:
    return sum(int(np.prod(a.shape[1:], dtype=object)) * a.dtype.itemsize for a in leaves(tree))


def block_rows(bytes_per_row: int) -> int:
    return min(max(1, BLOCK_BYTES // (bytes_per_row + 1)), MAX_BLOCK_ROWS)


def ahead(items: Generator[Item, None, None], depth: int) -> Generator[Item, None, None]:
    """The same items, made up to `depth` in advance. Closing this closes `items` too."""
    with closing(items), Prefetch(items, depth) as coming:
        yield from coming
