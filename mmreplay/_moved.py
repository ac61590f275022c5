"""Pickles of earlier releases name classes by private modules, some of which have moved since."""

import sys
from importlib import import_module
from types import ModuleType

# For each old module, the module that now holds what was pickled from it.
MOVED: dict[str, str] = {
    "mmreplay.datasets.blocks": "mmreplay.datasets.core.summary",
    "mmreplay.integrations._ray.limiter": "mmreplay.integrations.ray",
    "mmreplay.mixing": "mmreplay.sources.list_mix",
    "mmreplay.sampling.hindsight": "mmreplay.sampling.transforms.hindsight",
    "mmreplay.storage.stacks": "mmreplay.schema",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module(MOVED[self.__name__]), name)


def register() -> None:
    """Makes the old names importable. Nothing is loaded until a pickle asks for it."""
    for name in MOVED:
        sys.modules[name] = _MovedModule(name)
