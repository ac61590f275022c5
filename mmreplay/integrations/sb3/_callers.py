"""What the library is loading, read from the frames of its calls.

It tells a buffer neither which file it comes from nor which model it is for. Wrapping the two
loading methods would not do, since this package is often first imported in the middle of one.
"""

import inspect
import io
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl

from mmreplay.integrations.sb3._paths import folder_of
from mmreplay.integrations.sb3._places import RECORD_KEY, LoadedModel, Place


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _locals_of(function: Callable[..., object]) -> dict[str, Any] | None:
    code = inspect.unwrap(function).__code__
    return next((frame.f_locals for frame in _frames() if frame.f_code is code), None)


def loaded_model(given: str | None, named: Place) -> LoadedModel | None:
    """The zip from which a new buffer's arguments come, or None if the program gave them."""
    call = _locals_of(BaseAlgorithm.load)
    if call is None or "model" not in call:
        return None
    if "replay_buffer_kwargs" in {*call["kwargs"], *(call["custom_objects"] or ())}:
        return None
    record = call["data"].get(RECORD_KEY)
    if record is not None and record["given"] != given:  # it describes some other buffer
        record = None
    return LoadedModel(folder_of(call["path"]), given, named, record)


def model_loading_a_buffer() -> OffPolicyAlgorithm | None:
    call = _locals_of(OffPolicyAlgorithm.load_replay_buffer)
    return None if call is None else call["self"]


def pickle_folder() -> str | None:
    """The folder of the file from which the library is unpickling a buffer."""
    call = _locals_of(load_from_pkl) or _locals_of(BaseAlgorithm.load)
    return None if call is None else folder_of(call["path"])


def folders_of_open_files() -> Iterator[str]:
    """Of the files that the callers are reading. After `pickle.load`, one is the pickle's."""
    for frame in _frames():
        for value in list(frame.f_locals.values()):
            if type(value) is io.BufferedReader and (folder := folder_of(value)):
                yield folder
