"""Passes over a store, in a random order that takes no memory to hold."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Ids, whole_number
from mmreplay.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.random import Generator

BLOCK_ROWS = 1 << 16
FEISTEL_ROUNDS = 6


def blocks(count: int, rng: "Generator | None") -> Iterator[Ids]:
    """0 to count - 1, in a random order if there is an `rng`. A Feistel network permutes many."""
    if rng is None:
        return (np.arange(at, min(at + BLOCK_ROWS, count)) for at in range(0, count, BLOCK_ROWS))
    if count <= BLOCK_ROWS:
        return iter([rng.permutation(count)])
    return _feistel(count, rng.integers(2**64, size=FEISTEL_ROUNDS, dtype=np.uint64))


def _feistel(count: int, keys: np.ndarray) -> Iterator[Ids]:
    bits = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask, size = np.uint64((1 << int(bits)) - 1), 1 << 2 * int(bits)
    for start in range(0, size, BLOCK_ROWS):
        numbers = np.arange(start, min(start + BLOCK_ROWS, size), dtype=np.uint64)
        left, right = numbers >> bits, numbers & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> np.uint64(64) - bits
        numbers = (left << bits | right).astype(np.int64)
        yield numbers[numbers < count]


def checked_share(ids: Any, part: Any, added: int) -> tuple[range | None, tuple[int, int]]:
    if ids is not None and not (
        isinstance(ids, range) and ids.step == 1 and 0 <= ids.start <= ids.stop <= added
    ):
        raise ArgumentError(f"ids: expected a range within 0 to {added}, got {ids!r:.80}")
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise ArgumentError(f"part: expected (k, n) for the k-th of n shares, got {part!r}")
    shares = whole_number(part[1], "part", 1)
    return ids, (whole_number(part[0], "part", 0, shares - 1), shares)


def _share(blocks: Iterator[Ids], size: int, part: tuple[int, int]) -> Iterator[Ids]:
    """Deals out `size` places at a time. Places, because readers may differ on what is drawable."""
    at = 0
    for block in blocks:
        yield block[np.arange(at, at + len(block)) // size % part[1] == part[0]]
        at += len(block)


class Pass:
    """One share of one pass over some ids. Those evicted before their turn are skipped."""

    def __init__(
        self, ids: range, rng: "Generator | None", size: int, part: tuple[int, int]
    ) -> None:
        self._first, self._size = ids.start, size
        self._blocks = _share(blocks(len(ids), rng), size, part)
        self._waiting = np.empty(0, np.int64)

    def take(self, log: kernel.Log, rule: kernel.Rule) -> Ids:
        """The next `size` ids that can be drawn; fewer at the end."""
        parts, count = [self._waiting[:0]], self._size
        while count:
            if not len(self._waiting):
                block = next(self._blocks, None)
                if block is None:
                    break
                self._waiting = block + self._first
            ids, self._waiting = self._waiting[:count], self._waiting[count:]
            ids = ids[(log.start <= ids) & (ids < log.stop)]
            parts.append(ids[log.drawable(ids, rule)])
            count -= len(parts[-1])
        return np.concatenate(parts)
