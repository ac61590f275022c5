"""Reading numeric arrays from pickles, without running anything that they name."""

import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.values import Array

MAX_NESTING = 12


class StandIn:
    """Takes the place of an object of another library. It keeps its attributes and does nothing."""

    kind = ""
    state: Any = None

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def attributes(self) -> dict[Any, Any]:
        return plain(self.state) if isinstance(self.state, dict) else {}


class _Dtype:
    """Stands in for np.dtype, whose own unpickling can be made to treat bytes as pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code) if re.fullmatch(r"[biufcU][0-9]+", code) else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = None if self.dtype is None else self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for np.ndarray, and takes no more memory than the file really holds."""

    value: Any = None  # an array; or the flat list of an array of objects

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        is_objects = isinstance(data, list)
        self.value = (
            data if is_objects else _from_buffer(data, dtype, shape, "F" if fortran else "C")
        )


def _from_buffer(
    data: Any, dtype: _Dtype, shape: Any = (), order: Any = "C", axes: Any = None
) -> Array:
    if dtype.dtype is None:
        raise ValueError("it holds an array of an unusual type, and only numbers are read")
    values = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.dtype)
    if values.size != math.prod(shape):
        raise ValueError(f"an array of shape {shape} has {values.size} values")
    if order == "K" and axes is not None:
        return values.reshape(shape).transpose(axes)
    return values.reshape(shape, order=order)


_ALLOWED: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): lambda: None,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype)[()],
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "set"): set,
    ("collections", "OrderedDict"): dict,
}


class _Unpickler(pickle.Unpickler):
    stand_ins: tuple[str, ...] = ()

    def find_class(self, module: str, name: str) -> Any:
        """What it returns is a throwaway, because a pickle can set attributes on it."""
        module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (module, name) in _ALLOWED:
            return partial(_ALLOWED[module, name])
        if f"{module}.{name}".startswith(self.stand_ins):
            return type("StandIn", (StandIn,), {"kind": name})
        raise ValueError(f"it refers to {f'{module}.{name}'!r}, which is not on the allow-list")


def load(file: IO[bytes], path: str, stand_ins: tuple[str, ...] = ()) -> Any:
    """Arrays and plain values, from Python 2 or 3; and a StandIn for names with these prefixes."""
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.stand_ins = stand_ins
    try:
        return plain(unpickler.load())
    except OSError:
        raise
    except Exception as error:  # a malformed pickle can raise nearly anything
        raise FormatError(f"{path} is not a pickle of arrays: {error}") from None


def plain(value: Any, level: int = 0) -> Any:
    """Puts arrays in place of their stand-ins, within dicts. Lists are left as they are."""
    if isinstance(value, _Array):
        return value.value
    if not isinstance(value, dict) or level > MAX_NESTING:
        return value
    if not any(isinstance(part, _Array | dict) for part in value.values()):
        return value
    pending = list(value.items())
    value.clear()  # so that a dict which contains itself is not walked again
    value.update([(key, plain(part, level + 1)) for key, part in pending])
    return value
