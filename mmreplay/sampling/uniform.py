"""Uniform draws among the ids that a rule allows."""

from collections.abc import Iterator

import numpy as np

from mmreplay import kernel
from mmreplay.errors import EmptyError
from mmreplay.values import Ids

SCAN_ROWS = 1 << 16


def scan(log: kernel.Log, rule: kernel.Rule) -> Iterator[Ids]:
    """Every drawable id in order, a bounded number at a time."""
    for start in range(log.start, log.stop, SCAN_ROWS):
        ids = np.arange(start, min(start + SCAN_ROWS, log.stop), dtype=np.int64)
        yield ids[log.drawable(ids, rule)]


def nothing_to_draw(log: kernel.Log) -> EmptyError:
    if log.start == log.stop:
        return EmptyError("cannot sample: the store is empty")
    return EmptyError(
        f"cannot sample: none of the {log.stop - log.start} transitions held can be drawn. Each "
        "lacks its successor, the older frames of its history, or the steps that its window needs."
    )


def by_rank(log: kernel.Log, rule: kernel.Rule, ranks: Ids) -> Ids:
    """The drawable ids that have these places among all the drawable ones."""
    order = np.argsort(ranks)
    wanted, ids, passed = ranks[order], np.empty_like(ranks), 0
    for found in scan(log, rule):
        low, high = np.searchsorted(wanted, [passed, passed + len(found)])
        ids[order[low:high]] = found[wanted[low:high] - passed]
        passed += len(found)
    return ids


def draw(log: kernel.Log, rule: kernel.Rule, count: int, rng: "np.random.Generator") -> Ids:
    """Independent draws. Rejection finds them, unless they are so rare that a scan is quicker."""
    ids = log.draw(rng.bit_generator, count, rule)
    if len(ids) == count:
        return ids
    drawable = sum(map(len, scan(log, rule)))
    if not drawable:
        raise nothing_to_draw(log)
    return np.concatenate([ids, by_rank(log, rule, rng.integers(drawable, size=count - len(ids)))])
