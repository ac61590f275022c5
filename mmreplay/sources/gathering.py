"""One commit of each store of a source, copied into a single temporary store, for an export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from mmreplay._util.progress import progress
from mmreplay._util.staging import workspace
from mmreplay._util.values import Ids
from mmreplay.sampling import queries
from mmreplay.sampling.options import view_of
from mmreplay.sampling.request import Request
from mmreplay.sampling.samplers import Sampler
from mmreplay.schema import Schema, as_declared, transition_bytes
from mmreplay.table import Table, opening
from mmreplay.transitions import Boundary, Transitions

COPY_BYTES = 16 << 20


class OneTable(NamedTuple):
    table: Table
    names: Callable[[Ids], Ids] | None  # From its ids to the source's, unless that is a mix.


@contextmanager
def gathered(
    ask: Callable[[int, Callable[[Table], Transitions]], Transitions],
    held: list[range],
    schema: Schema | None,
    beside: str,
    sampler: Sampler | None,
) -> Iterator[Table]:
    """`ask(k, call)` runs a call on a frozen table of store k.

    The rows are in the order of the stores, and have the schema's extras alone.
    """
    size = 1 + COPY_BYTES // transition_bytes(schema)
    declared = schema and as_declared(schema)
    extras = [f"extras.{key}" for key in (declared or {}).get("extras", ())]
    request = Request(view_of({"fields": ("obs", "action", "reward", "next_obs", *extras)}))
    with workspace(beside) as stage:
        whole = opening.open_staged(stage, opening.Options(schema=declared, sampler=sampler))
        try:
            with progress(sum(map(len, held)), "gathering", " transitions") as advance:
                for store, ids in enumerate(held):
                    begun: set[int] = set()
                    for at in range(0, len(ids), size):
                        rows = ask(store, partial(_rows, ids=ids[at : at + size], request=request))
                        _start_new_streams(rows, begun)
                        whole.append(rows)
                        advance(len(rows))
            whole.commit()
            yield whole
        finally:
            whole.close(commit=False)


def _rows(table: Table, ids: range, request: Request) -> Transitions:
    batch = table.get(ids, request)
    priorities = table.priorities(ids) if table.has_priorities else None
    return Transitions.of(batch, table.read(queries.boundaries, batch.ids), priorities)


def _start_new_streams(rows: Transitions, begun: set[int]) -> None:
    """A run whose start was evicted must not continue one that another store left open."""
    rows.boundaries = rows.boundaries.copy()  # What comes from Ray is read-only.
    streams, places = np.unique(rows.streams, return_index=True)
    for stream, place in zip(streams.tolist(), places.tolist(), strict=True):
        if stream not in begun and rows.boundaries[place] == Boundary.NO_START:
            rows.boundaries[place] = Boundary.MID_EPISODE_START
        begun.add(stream)
