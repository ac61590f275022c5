"""The compiled kernel: frame codec, checksums, append, gather and navigation."""

from mmreplay.kernel._core import (
    BLOCK,
    MAX_DEPTH,
    MAX_STREAMS,
    Appender,
    Files,
    Log,
    Mutex,
    Rule,
    Slot,
    choose_routines,
    clock,
    crc32c,
    empty_pool,
    routines,
    start_writeback,
)

__all__ = [
    "BLOCK",
    "MAX_DEPTH",
    "MAX_STREAMS",
    "Appender",
    "Files",
    "Log",
    "Mutex",
    "Rule",
    "Slot",
    "choose_routines",
    "clock",
    "crc32c",
    "empty_pool",
    "routines",
    "start_writeback",
]
