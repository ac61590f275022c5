"""Distributions over the ids held, as they stand for the length of one call."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mmreplay import kernel
from mmreplay._util.values import Ids
from mmreplay.sampling.samplers import Prioritized

Floats = NDArray[np.float64]
SUMMED_RANKS = 1024


class Masses(Protocol):
    def total(self) -> float: ...
    def least(self) -> float: ...
    def masses(self, ids: Ids) -> Floats: ...
    def find(self, fractions: Floats) -> Ids: ...


def masses_of(tree: kernel.Tree, sampler: Prioritized) -> Masses:
    tree.configure(sampler.alpha, sampler.epsilon, sampler.rank_based)
    return Ranks(tree, sampler.alpha) if sampler.rank_based else tree


class Ranks:
    """Mass is ``rank ** -alpha``, with rank 1 for the highest priority.

    Priorities that agree in their first 8 significant bits (within 0.8%) tie, and share the mass
    of their ranks equally. That needs a count for each such bucket, and no sorting.
    """

    def __init__(self, tree: kernel.Tree, alpha: float) -> None:
        self._tree = tree
        self._buckets, self._counts = tree.buckets()
        last = np.cumsum(self._counts)
        self._shares = _rank_sums(last - self._counts, last, alpha)
        self._ends = np.cumsum(self._shares)

    def total(self) -> float:
        return float(self._ends[-1]) if len(self._ends) else 0.0

    def least(self) -> float:
        return float(self._shares[-1] / self._counts[-1])

    def masses(self, ids: Ids) -> Floats:
        buckets = (self._tree.get(ids).view(np.uint32) >> 16).astype(np.int64)
        places = np.searchsorted(-self._buckets, -buckets)
        masses: Floats = self._shares[places] / self._counts[places]
        return masses

    def find(self, fractions: Floats) -> Ids:
        reached = fractions * self._ends[-1]
        places = np.minimum(np.searchsorted(self._ends, reached, "right"), len(self._ends) - 1)
        counts, within = self._counts[places], (self._ends[places] - reached) / self._shares[places]
        members = np.clip((within * counts).astype(np.int64), 0, counts - 1)
        return self._tree.members(self._buckets[places], members)


def _rank_sums(after: Ids, last: Ids, alpha: float) -> Floats:
    """The sums of ``rank ** -alpha`` over the ranks in (after, last].

    The first ranks are added up. The rest are integrated, which is right to one part in a million.
    """
    terms = np.arange(SUMMED_RANKS, 0, -1, dtype=np.float64) ** -alpha
    beyond = np.append(np.cumsum(terms)[::-1], 0.0)  # smallest first, so that none is lost
    summed = beyond[np.minimum(after, SUMMED_RANKS)] - beyond[np.minimum(last, SUMMED_RANKS)]
    low, high = np.maximum(after, SUMMED_RANKS) + 0.5, np.maximum(last, SUMMED_RANKS) + 0.5
    span, power = np.log1p((high - low) / low), 1 - alpha
    sums: Floats = summed + (low**power * np.expm1(power * span) / power if power else span)
    return sums
