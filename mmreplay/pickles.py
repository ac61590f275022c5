"""Reading numeric arrays from old pickles, without running anything that they name."""

import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from mmreplay.errors import FormatError
from mmreplay.values import Array


class _Dtype:
    """Stands in for np.dtype, whose own unpickling can be made to treat bytes as pointers."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufc][0-9]+", code):
            raise ValueError(f"it holds an array of type {code!r}, and only numbers are read")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for np.ndarray, and takes no more memory than the file really holds."""

    array: Array | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(
    data: Any, dtype: _Dtype, shape: Any = (), order: Any = "C", axes: Any = None
) -> Array:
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
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("__builtin__", "bytes"): lambda: b"",
    ("builtins", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get((module.replace("numpy._core", "numpy.core"), name))
        if allowed is None:
            raise ValueError(f"it refers to {f'{module}.{name}'!r}, and only arrays are read")
        return partial(allowed)  # a throwaway, because a pickle can set attributes on it


def load_dict(file: BinaryIO, path: str) -> dict[Any, Any]:
    """A pickled dict of arrays and plain values, from Python 2 or 3."""
    try:
        found = _Unpickler(file, encoding="latin1").load()
    except OSError:
        raise
    except Exception as error:  # a malformed pickle can raise nearly anything
        raise FormatError(f"{path} is not a pickle of arrays: {error}") from None
    if not isinstance(found, dict):
        raise FormatError(f"{path} holds a pickled {type(found).__name__}, and not a dict")
    return {key: v.array if isinstance(v, _Array) else v for key, v in found.items()}
