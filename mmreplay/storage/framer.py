"""Chooses how the newest segment frames each screen, from declarations and from the data."""

from mmreplay.storage import policy, stacks
from mmreplay.storage.header import Framing
from mmreplay.storage.rows import HAS_NEXT, Rows
from mmreplay.storage.store import Store


class Framer:
    """Looks at a step now and then, ever more rarely, so a misleading start is soon corrected."""

    def __init__(self, store: Store) -> None:
        self._columns = columns = store.columns
        self._codec = store.header.codec
        self._declared = stacks.declared_stacks(store.header.stack, columns.observed)
        self._stacks = [stacks.guess(leaf) for leaf in columns.screens]
        self._seen_sliding = [bool(store.segments)] * len(columns.screens)
        if store.segments:
            self._stacks = [framing.stack for framing in store.segments[-1].framings]
        for index, leaf in enumerate(columns.screens):
            self._stacks[index] = self._declared.get(leaf.name, self._stacks[index])
        self._opened_at = self.next_probe = store.log.stop

    def framings(self) -> tuple[Framing, ...]:
        return tuple(
            Framing(stack, *stacks.geometry(leaf, stack), self._codec)
            for leaf, stack in zip(self._columns.screens, self._stacks, strict=True)
        )

    def probe(self, rows: Rows, row: int, next_id: int) -> None:
        if next_id < self.next_probe:
            return
        self.next_probe = next_id + policy.probe_interval(next_id - self._opened_at)
        for index, leaf in enumerate(self._columns.screens):
            place = self._columns.index[leaf.name]
            nexts = rows.nexts[place]
            if leaf.name in self._declared or nexts is None or not rows.flags[row] & HAS_NEXT:
                continue
            found = stacks.detect(rows.values[place][row], nexts[row])
            if found is None or (found.depth == 1 and self._seen_sliding[index]):
                continue
            current = self._stacks[index]
            if not stacks.slides(current, rows.values[place][row], nexts[row]):
                self._stacks[index] = found
            self._seen_sliding[index] = found.depth > 1
