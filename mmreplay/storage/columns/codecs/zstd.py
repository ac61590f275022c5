"""Patches, and Zstandard for the frames that patches do not shrink."""

import math
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay.errors import needs
from mmreplay.storage.columns.codecs.codec import Codec

if TYPE_CHECKING:
    from zstandard import ZstdCompressor, ZstdDecompressor

# Each serves one thread at a time, so it is taken off its list while it works.
_compressors: list["ZstdCompressor"] = []
_decompressors: list["ZstdDecompressor"] = []


@cache
def _library() -> ModuleType:
    with needs("mmreplay[zstd]"):
        return import_module("zstandard")


class _Packer:
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._size = math.prod(shape) * dtype.itemsize

    def pack(self, frame: bytes) -> bytes:
        try:
            compressor = _compressors.pop()
        except IndexError:
            compressor = _library().ZstdCompressor(1)
        record = compressor.compress(frame)
        _compressors.append(compressor)
        return record

    def unpack(self, record: bytes) -> bytes:
        if _library().frame_content_size(record) != self._size:
            raise ValueError("the record states another size than its frame has")
        try:
            decompressor = _decompressors.pop()
        except IndexError:
            decompressor = _library().ZstdDecompressor()
        frame = decompressor.decompress(record)
        _decompressors.append(decompressor)
        return frame


CODEC = Codec("zstd", _Packer, patches=True, check=_library)
