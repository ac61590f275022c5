"""Drawing ids that a rule allows, uniformly or by mass, with or without replacement.

Rejection finds them quickly. Where it stalls, a scan of the store gives the same distribution, or
shows that there is nothing to draw; so a draw always ends.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Ids
from mmreplay.errors import EmptyError
from mmreplay.sampling.masses import Floats, Masses

if TYPE_CHECKING:
    from numpy.random import Generator

SCAN_ROWS = 1 << 16
MIN_TRIES = 4096  # rejection goes on until fewer than 1 in 256 of so many tries succeed
DISTINCT_ROUNDS = 12


def draw(
    log: kernel.Log,
    rule: kernel.Rule,
    count: int,
    rng: "Generator",
    masses: Masses | None = None,
    stratified: bool = False,
) -> Ids:
    """Draws with replacement."""
    if masses is None:
        ids = log.draw(rng.bit_generator, count, rule)
    else:
        ids = _reject(log, rule, count, rng, masses, stratified)
    if len(ids) == count:
        return ids
    return np.concatenate([ids, _draw_by_scan(log, rule, count - len(ids), rng, masses)])


def _reject(
    log: kernel.Log,
    rule: kernel.Rule,
    count: int,
    rng: "Generator",
    masses: Masses,
    stratified: bool,
) -> Ids:
    """A rejected draw is repeated over all of the mass: within its stratum it would be biased."""
    if not masses.total():
        raise _too_few(log, 0, count, True)
    fractions = rng.random(count)
    ids = masses.find((fractions + np.arange(count)) / count if stratified else fractions)
    drawable = log.drawable(ids, rule)
    if np.count_nonzero(drawable) == count:
        return ids
    ids, tries = ids[drawable], count
    while len(ids) < count and (
        tries < min(MIN_TRIES, log.stop - log.start) or tries < 256 * len(ids)
    ):
        wanted = min((count - len(ids)) * tries // (len(ids) + 1) + 8, SCAN_ROWS)
        more = masses.find(rng.random(wanted))
        ids, tries = np.concatenate([ids, more[log.drawable(more, rule)]]), tries + wanted
    return ids[:count]


def _scan(
    log: kernel.Log, rule: kernel.Rule, masses: Masses | None
) -> Iterator[tuple[Ids, Floats]]:
    """Every id that can be drawn, with its mass, in order and a bounded number at a time."""
    for start in range(log.start, log.stop, SCAN_ROWS):
        ids = np.arange(start, min(start + SCAN_ROWS, log.stop), dtype=np.int64)
        ids = ids[log.drawable(ids, rule)]
        mass = np.ones(len(ids)) if masses is None else masses.masses(ids)
        if mass.any():
            yield ids[mass > 0], mass[mass > 0]


def _draw_by_scan(
    log: kernel.Log, rule: kernel.Rule, count: int, rng: "Generator", masses: Masses | None
) -> Ids:
    """One pass: each stretch takes over each draw with its share of the mass seen so far."""
    drawn, total = np.empty(count, np.int64), 0.0
    for ids, mass in _scan(log, rule, masses):
        here = float(mass.sum())
        total += here
        taken = rng.random(count) < here / total
        drawn[taken] = rng.choice(ids, int(taken.sum()), p=mass / here)
    if not total:
        raise _too_few(log, 0, count, masses is not None)
    return drawn


def draw_distinct(
    log: kernel.Log, rule: kernel.Rule, count: int, rng: "Generator", masses: Masses | None = None
) -> Ids:
    """Draws one after another, each among the ids not drawn yet."""
    held, drawn = log.stop - log.start, np.empty(0, np.int64)
    if count > held > 0:
        raise EmptyError(f"cannot draw {count} without replacement: the store holds {held}")
    for number in range(DISTINCT_ROUNDS if 2 * count < held else 0):
        wanted = min((count - len(drawn)) * 2**number, 4 * count + 64)
        drawn = np.concatenate([drawn, draw(log, rule, wanted, rng, masses)])
        drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])[:count]]
        if len(drawn) == count:
            return drawn

    # The ids with the least exponential waiting times, at rates equal to their masses.
    wanted, best, times = count - len(drawn), np.empty(0, np.int64), np.empty(0)
    for ids, mass in _scan(log, rule, masses):
        fresh = ~np.isin(ids, drawn)
        best = np.concatenate([best, ids[fresh]])
        times = np.concatenate([times, rng.exponential(size=int(fresh.sum())) / mass[fresh]])
        order = np.argsort(times, kind="stable")[:wanted]
        best, times = best[order], times[order]
    if len(best) < wanted:
        raise _too_few(log, len(drawn) + len(best), count, masses is not None)
    return np.concatenate([drawn, best])


def _too_few(log: kernel.Log, found: int, count: int, prioritized: bool) -> EmptyError:
    held = log.stop - log.start
    if not held:
        return EmptyError("cannot sample: the store is empty")
    return EmptyError(
        f"cannot draw {count}: {f'only {found}' if found else 'none'} of the {held} transitions "
        f"held can be drawn. The others lack {'a mass above zero, ' if prioritized else ''}a "
        "successor, the older frames of their history, or a window as long as asked for."
    )
