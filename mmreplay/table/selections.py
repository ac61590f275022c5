"""Second trees of priorities, with only the rows that some rule allows.

A row that is never drawn is never updated, so it keeps the highest priority. Once the others have
fallen, such rows would swamp a draw by rejection.
"""

from itertools import chain

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Ids

CHUNK_ROWS = 1 << 18


class Selection:
    """It depends on the rows and priorities alone, so a resumed run draws the same."""

    def __init__(self, rule: kernel.Eligibility) -> None:
        """The rule must not ask for a history, since an eviction changes that verdict."""
        self.tree = kernel.Tree()
        self._rule = rule
        self._unsettled: Ids = np.empty(0, np.int64)  # Later rows may change their verdicts.

    def catch_up(self, live: kernel.Log, whole: kernel.Tree) -> None:
        """Takes in the rows that are new. Updates of the others must be made in `tree` too."""
        tree = self.tree
        known = max(tree.stop, live.start)
        tree.cover(live.start, live.stop, 0.0)
        if known == live.stop:
            return
        log = live.pin()
        firsts = range(known, log.stop, CHUNK_ROWS)
        new = (np.arange(first, min(first + CHUNK_ROWS, log.stop)) for first in firsts)
        for ids in chain([self._unsettled[self._unsettled >= log.start]], new):
            is_allowed = log.drawable(ids, self._rule)
            allowed = ids[is_allowed]
            tree.allow(ids[~is_allowed], False)
            tree.allow(allowed, True)
            tree.set(allowed, whole.get(allowed), mark=False)
        self._unsettled = np.sort(log.newest_rows(self._rule.reach))
