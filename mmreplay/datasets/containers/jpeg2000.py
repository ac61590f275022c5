"""Zarr v2 arrays of JPEG 2000 frames, as diffusion-policy's image caches are, read with Pillow."""

import io
from typing import Any

import numpy as np

from mmreplay._util.values import Array
from mmreplay.datasets.containers.zarr import Files
from mmreplay.datasets.core.job import Job


def is_used_by(about: dict[str, Any]) -> bool:
    return bool((about.get("compressor") or {}).get("id") == "imagecodecs_jpeg2k")


class Frames:
    """`about` is the array's .zarray. Nothing is refused until a row is read."""

    def __init__(self, job: Job, files: Files, name: str, about: dict[str, Any]) -> None:
        self._job = job
        self._files = files
        self._name = name
        self._about = about
        self.shape = tuple(about["shape"])
        self.chunks = tuple(about["chunks"])
        self.dtype = np.dtype(about["dtype"])

    def __getitem__(self, rows: slice) -> Array:
        numbers = range(self.shape[0])[rows]
        frames = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        for place, number in enumerate(numbers):
            frames[place] = self._frame(number)
        return frames

    def _frame(self, number: int) -> Array | int:
        about = self._about
        shape = self.shape[1:]
        is_image = len(shape) > 1 and shape[2:] in ((), (1,), (3,), (4,)) and self.dtype == np.uint8
        is_plain = about.get("order") == "C" and not about.get("filters")
        if not (is_image and is_plain and self.chunks == (1, *shape)):
            raise self._job.fail(
                f"{self._name!r} is JPEG 2000, which is read only as one 8-bit, channel-last image "
                "in each chunk. Choose other observations with `fields`, or recompress it."
            )
        from PIL import Image

        chunk = (about.get("dimension_separator") or ".").join([str(number), *"0" * len(shape)])
        if (read := self._files.get(f"{self._name}/{chunk}")) is None:
            return about.get("fill_value") or 0
        opened = Image.open(io.BytesIO(read()), formats=["JPEG2000"])
        if opened.size != (shape[1], shape[0]) or opened.mode not in ("L", "RGB", "RGBA"):
            raise self._job.fail(
                f"frame {number} of {self._name!r} is {opened.mode} {opened.size}, not {shape}"
            )
        return np.asarray(opened).reshape(shape)
