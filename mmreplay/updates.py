"""Changes that span rows, priorities and extras. Each checks all before it changes anything."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.sampling import priorities
from mmreplay.sampling.selector import Selector
from mmreplay.schema import Leaf, leaves, match
from mmreplay.storage.overlay import overlay_of
from mmreplay.storage.rows import Steps
from mmreplay.storage.store import Store
from mmreplay.storage.writer import Writer
from mmreplay.values import Array, Ids, as_array


def append(selector: Selector, steps: Steps, priority: Any, writer: Writer) -> None:
    store = writer.store
    rows, columns = writer.lay_out(steps)
    if priority is None:
        writer.append(rows, columns)
        return
    selector.prioritized("priority")
    given = as_array(priority, "priority")
    if steps.mask is not None and given.shape == rows.flags.shape:
        given = given[rows.chosen]
    values = priorities.checked(given, rows.chosen.shape, "priority")
    selector.priorities.tree(store)  # loading can fail
    first = store.log.stop
    try:
        writer.append(rows, columns)
    finally:  # Ctrl-C may leave some of the rows
        ids = np.arange(first, store.log.stop)
        selector.priorities.update(store, ids, values[: len(ids)], own=False)


def write_back(ids: Ids, values: Any, writer: Writer) -> None:
    store = writer.store
    held, changes = _extras_to_write(store, ids, values)
    for leaf, _ in changes:
        overlay_of(store, leaf).compact_if_due(store, writer.folder)
    for leaf, array in changes:
        overlay_of(store, leaf).update(store, held, array)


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
