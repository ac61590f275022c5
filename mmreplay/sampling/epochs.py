"""Passes over a store, in a random order that takes no memory to hold."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from mmreplay._util.values import Ids, whole_number
from mmreplay.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.random import Generator

BLOCK_ROWS = 1 << 16
PIECE_ROWS = 1 << 14  # So many ids are checked for eligibility at a time.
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
    mask = np.uint64((1 << int(bits)) - 1)
    size = 1 << 2 * int(bits)
    for start in range(0, size, BLOCK_ROWS):
        numbers = np.arange(start, min(start + BLOCK_ROWS, size), dtype=np.uint64)
        left, right = numbers >> bits, numbers & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> np.uint64(64) - bits
        numbers = (left << bits | right).astype(np.int64)
        yield numbers[numbers < count]


def shares(places: Iterator[Ids], size: int, part: tuple[int, int]) -> Iterator[Ids]:
    """Deals out `size` places at a time, and yields those of one share in pieces.

    It deals places and not eligible ids, because readers may differ on what is eligible.
    """
    at = 0
    step = max(size, PIECE_ROWS)
    for block in places:
        own = block[np.arange(at, at + len(block)) // size % part[1] == part[0]]
        yield from (own[start : start + step] for start in range(0, len(own), step))
        at += len(block)


def checked_part(part: object) -> tuple[int, int]:
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise ArgumentError(f"part: expected (k, n) for the k-th of n shares, got {part!r}")
    count = whole_number(part[1], "part", 1)
    return whole_number(part[0], "part", 0, count - 1), count


def checked_range(ids: object, stop: int) -> range:
    if not (isinstance(ids, range) and ids.step == 1 and 0 <= ids.start <= ids.stop <= stop):
        raise ArgumentError(f"ids: expected a range within 0 to {stop}, got {ids!r:.80}")
    return ids
