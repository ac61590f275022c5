"""Which leaf lies in which file of a segment."""

from typing import Any

from mmreplay import kernel
from mmreplay._util.tree import leaves
from mmreplay.schema import Leaf, Schema

STEP_BYTES = 4
LINK_BYTES = 6
LINK_FILE = 2  # empty where every row follows the one before in stream 0
WINDOW_BYTES = 4
ENTRY_BYTES = 10


class Columns:
    """`plain` leaves have one file each. A *screen* is an observation leaf kept as frames.

    Kernel indices count the plain leaves and then the screens.
    """

    def __init__(self, schema: Schema | None, screen_names: list[str]) -> None:
        self.schema = schema
        self.observed: list[Leaf] = list(leaves(schema["obs"])) if schema else []
        self.screens = [leaf for leaf in self.observed if leaf.name in screen_names]
        self.plain: list[Leaf] = [leaf for leaf in leaves(schema or ()) if leaf not in self.screens]
        self.index = {leaf.name: i for i, leaf in enumerate(self.plain + self.screens)}

        label = {
            leaf.name: f"{field}{position}"
            for field, tree in (schema or {}).items()
            for position, leaf in enumerate(leaves(tree))
        }
        self.suffixes = ["flags", "step", "link", *(label[leaf.name] for leaf in self.plain)]
        self.row_bytes: list[int | None] = [1, STEP_BYTES, LINK_BYTES]  # None unless per row
        self.row_bytes += [leaf.size * (1 + (leaf in self.observed)) for leaf in self.plain]
        for leaf in self.screens:
            self.suffixes += [
                f"{label[leaf.name]}-{part}" for part in ("window", "table", "frames")
            ]
            self.row_bytes += [WINDOW_BYTES, None, None]

    def table_file(self, screen: int) -> int:
        return LINK_FILE + 1 + len(self.plain) + 3 * screen + 1

    def new_log(self, threads: int) -> kernel.Log:
        plain: list[Any] = [(leaf.shape, leaf.dtype, leaf in self.observed) for leaf in self.plain]
        return kernel.Log(plain, [(leaf.shape, leaf.dtype) for leaf in self.screens], threads)
