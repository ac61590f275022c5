"""Trees as HDF5 groups, named as Minari does: dicts by their keys, and tuples by `_index_N`."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from mmreplay._util.values import Array

# Our own root attribute. Other writers encode nothing, so without it a name is the key itself.
ENCODED = "names_are_percent_encoded"
_EMPTY = "%"


def name_of(key: str) -> str:
    """The key itself, unless HDF5 cannot take it as one name or it would be decoded as another."""
    if key in ("", ".", _EMPTY) or "/" in key or "\0" in key or unquote(key) != key:
        return quote(key, safe=" ").replace(".", "%2E") or _EMPTY
    return key


def paths(tree: object, at: str = "") -> Iterator[tuple[str, Array]]:
    """Each leaf with its path. A file that uses these needs the attribute `ENCODED`."""
    if isinstance(tree, tuple):
        tree = {f"_index_{i}": part for i, part in enumerate(tree)}
    if isinstance(tree, dict):
        for key, part in tree.items():
            yield from paths(part, f"{at}/{name_of(key)}")
    else:
        yield at[1:], np.asarray(tree)


def decoded(tree: object) -> Any:
    """The same tree, with keys in place of names."""
    if isinstance(tree, tuple):
        return tuple(map(decoded, tree))
    if isinstance(tree, dict):
        return {"" if k == _EMPTY else unquote(k): decoded(part) for k, part in tree.items()}
    return tree
