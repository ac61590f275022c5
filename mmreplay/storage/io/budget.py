"""How many maps and descriptors the stores of this process may have between them."""

import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

from mmreplay import kernel

DEFAULT_MAP_COUNT = 65_530
MAX_DESCRIPTORS = 1024


@cache
def most_maps() -> int:
    """An eighth of what the system allows is left to the rest of the program."""
    limit = DEFAULT_MAP_COUNT
    with suppress(OSError):  # Only Linux has this file.
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
    return limit - limit // 8


def has_room_for(size: int) -> bool:
    """Under `ulimit -v`, the maps take no more address space than they leave free."""
    count, mapped = kernel.maps_in_use()
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if count >= most_maps() or limit == resource.RLIM_INFINITY:
        return count < most_maps()
    used = mapped
    with suppress(OSError):
        used = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    return mapped + size <= limit - used - size


def most_descriptors() -> int:
    """For files that writers have not synced yet. Readers hold none."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit // 4, MAX_DESCRIPTORS)
