"""Changes that span rows, priorities and extras. Each checks all before it changes anything."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay._util.interrupts import run_to_end
from mmreplay._util.tree import leaves
from mmreplay._util.values import Array, Ids, as_array
from mmreplay.errors import ArgumentError
from mmreplay.sampling import priorities, samplers
from mmreplay.sampling.selector import Selector
from mmreplay.schema import Leaf, match, warn_of_reward_axis
from mmreplay.storage.columns import Columns
from mmreplay.storage.overlay import overlay_of
from mmreplay.storage.rows import Rows, Steps, lay_out
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer


def append(selector: Selector, steps: Steps, priority: Any, writer: Writer) -> None:
    store = writer.store
    rows, columns = writer.lay_out(steps)
    values = None
    if priority is not None:
        samplers.prioritized(selector.sampler, "priority")
        values = priorities_of(priority, steps, rows)
    if columns is not store.columns and len(rows.chosen):
        warn_of_reward_axis(store.header.declared, columns.schema)
    append_rows(selector, writer, rows, columns, values)


def append_rows(
    selector: Selector, writer: Writer, rows: Rows, columns: Columns, priorities: Array | None
) -> None:
    """`priorities` has one for each chosen row, which is NaN where none was given."""
    if priorities is None:
        writer.append(rows, columns)
        return
    store = writer.store
    selector.priorities.tree(store)  # Loading can fail, so it comes before any row is stored.
    first = store.log.stop

    def prioritize() -> None:
        stored = priorities[: store.log.stop - first]
        places = np.flatnonzero(~np.isnan(stored))
        selector.priorities.update(store, first + places, stored[places], own=False)

    try:
        writer.append(rows, columns)
        prioritize()
    except BaseException:  # Ctrl-C may leave some of the rows.
        prioritize()
        raise


def priorities_of(priority: Any, steps: Steps, rows: Rows) -> Array:
    """One for each chosen row."""
    given = as_array(priority, "priority")
    if steps.mask is not None and given.shape == rows.flags.shape:
        given = given[rows.chosen]
    return priorities.checked(given, rows.chosen.shape, "priority")


def append_marked(
    selector: Selector, steps: Steps, first: Array, given: Array, columns: Columns, writer: Writer
) -> None:
    """Appends rows of another store, with `Rows.first` and priorities that are NaN where absent."""
    writer.adopt(columns)
    rows = lay_out(steps, writer.store.columns)
    rows.first[:] = first
    values = None if np.isnan(given).all() else given.astype(np.float32)
    append_rows(selector, writer, rows, writer.store.columns, values)


def write_back(ids: Ids, values: Any, writer: Writer) -> None:
    store = writer.store
    held, changes = _extras_to_write(store, ids, values)
    for leaf, _ in changes:
        overlay_of(store, leaf).compact_if_due(store, writer.folder)

    def update() -> None:
        for leaf, array in changes:
            overlay_of(store, leaf).update(store, held, array)

    run_to_end(update)


def _extras_to_write(store: Store, ids: Ids, values: Any) -> tuple[Ids, list[tuple[Leaf, Array]]]:
    """The held ids, flat, and their new values for each leaf."""
    store.log.require_known(ids)
    extras = (store.columns.schema or {}).get("extras", {})
    assert isinstance(extras, dict)
    if not isinstance(values, Mapping) or not set(values) <= set(extras):
        got = list(values) if isinstance(values, Mapping) else type(values).__name__
        raise ArgumentError(f"values: expected a dict with keys among {list(extras)}, got {got}")
    held = ids >= store.log.start
    changes = []
    for key, value in values.items():
        if not all(leaf.mutable for leaf in leaves(extras[key])):
            raise ArgumentError(
                f"extras.{key} is not mutable; declare it when the store is created, with "
                f"schema={{'extras': {{{key!r}: mmreplay.Field(mutable=True)}}}}"
            )
        for leaf, part in match(extras[key], value, f"extras.{key}"):
            changes.append((leaf, leaf.convert(part, ids.shape, held)[held]))
    return np.ascontiguousarray(ids[held]), changes
