"""What a codec is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Packer(Protocol):
    """Stores one frame by itself. Several threads may use it at once, and Ray pickles it."""

    def pack(self, frame: bytes, /) -> bytes:
        """The record of a frame's bytes. One that is longer than the frame is not used."""

    def unpack(self, record: bytes, /) -> bytes:
        """The frame's bytes again. Whatever this raises is reported as damage."""


@dataclass(frozen=True)
class Codec:
    """A way to store frames.

    With `patches`, the kernel stores how frames differ, and asks the packer only where that gains
    little. Without, it asks the packer for every frame. A frame that neither shrinks is stored raw.
    """

    name: str
    packer: Callable[[tuple[int, ...], np.dtype[Any]], Packer] | None = None  # from a frame's form
    patches: bool = False
    check: Callable[[], object] | None = None  # Raises if a library that it needs is missing.
