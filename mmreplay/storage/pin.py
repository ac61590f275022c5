"""A store as it was at one moment, to be read without its lock."""

from dataclasses import dataclass

from mmreplay import kernel
from mmreplay.storage.columns import Columns
from mmreplay.storage.write_backs import WriteBacks


@dataclass(slots=True)
class Pin:
    """It keeps showing the same rows through any add, eviction, `clear`, `refresh` or `close`.

    It serves one thread at a time, and takes about a microsecond to make.
    """

    log: kernel.Log
    columns: Columns
    path: str
    threads: int
    write_backs: dict[str, WriteBacks]  # by leaf, of those that were asked for and have any
