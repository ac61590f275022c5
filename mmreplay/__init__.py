"""A memory-mapped, compressed, crash-safe experience replay store.

The names in `__all__` are the public interface. Modules not named in the manual are private.
"""

from mmreplay.batch import Batch
from mmreplay.errors import DamageError, EmptyError, Error, LockedError
from mmreplay.mixing import Mix, mix
from mmreplay.opening import open
from mmreplay.replay import Replay
from mmreplay.sampling.episodes import Episode
from mmreplay.sampling.hindsight import Hindsight
from mmreplay.sampling.samplers import Prioritized, Uniform
from mmreplay.schema import Field
from mmreplay.storage.stacks import Stack

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "DamageError",
    "EmptyError",
    "Episode",
    "Error",
    "Field",
    "Hindsight",
    "LockedError",
    "Mix",
    "Prioritized",
    "Replay",
    "Stack",
    "Uniform",
    "mix",
    "open",
]


def __getattr__(name: str) -> object:
    """Loads `mmreplay.classic` on first use, which keeps it out of the time to import."""
    if name != "classic":
        raise AttributeError(f"module 'mmreplay' has no attribute {name!r}")
    import importlib

    return importlib.import_module("mmreplay.classic")
