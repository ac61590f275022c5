"""How a copy of a run's store is told from another run's store of the same name.

A store's history is a list in its metadata: a random name for the run, and then a digest of each
path at which it has been written. A copy begins with the history of its original.
"""

import hashlib
import os

from mmreplay import opening
from mmreplay.errors import Error
from mmreplay.replay import Replay

KEY = "sb3_history"


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def new() -> list[str]:
    return [os.urandom(8).hex()]


def of(replay: Replay) -> list[str]:
    """Empty for a store that this buffer has not marked."""
    history = replay.metadata.get(KEY)
    return history if isinstance(history, list) else []


def at(path: str) -> list[str]:
    """Also empty where there is no store that can be read."""
    try:
        with opening.open(path, "r") as reader:
            return of(reader)
    except Error:
        return []


def continues(history: list[str], earlier: list[str]) -> bool:
    return history[: len(earlier)] == earlier


def are_of_different_runs(first: list[str], second: list[str]) -> bool:
    return bool(first and second) and first[0] != second[0]


def extend(writer: Replay, start: list[str]) -> None:
    """Adds the writer's path. A store without a history begins with `start`."""
    history = of(writer) or start
    if history[-1] != digest(writer.path):
        history = [*history, digest(writer.path)]
    if history != of(writer):
        writer.metadata[KEY] = history
        writer.commit()  # the folder may be copied before the next commit
