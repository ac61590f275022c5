"""An episode as a GIF, or as a sheet of frames in a PNG."""

import math
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image

from mmreplay import pictures
from mmreplay.errors import ArgumentError
from mmreplay.progress import progress
from mmreplay.replay import Replay
from mmreplay.values import Array, Ids

MAX_PIXELS = 400_000_000


def frames_of(replay: Replay, name: str, observation: Array) -> list[Array]:
    """The frames of one leaf's value, divided as the store has found them to slide."""
    store = replay._handle.store
    for leaf, framing in zip(store.columns.screens, store.segments[-1].framings, strict=True):
        shape, stack = list(leaf.shape), framing.stack
        shape[stack.axis] //= stack.depth
        if leaf.name == name and pictures.is_picture(tuple(shape)):  # a scrolling screen slides too
            return pictures.frames(observation, stack.depth, stack.axis)
    return pictures.frames(observation)


def cameras(replay: Replay, wanted: tuple[str, ...]) -> list[str]:
    observed = replay._handle.store.columns.observed
    names = [leaf.name for leaf in observed if pictures.is_picture(leaf.shape)]
    if not names:
        raise ArgumentError(f"{replay.path} has no images; `mmreplay view` plots its observations")
    chosen = [name if name in names else f"obs.{name}" for name in wanted]
    if not set(chosen) <= set(names):
        raise ArgumentError(f"--field: expected names among {names}, got {list(wanted)}")
    return chosen or names


def film(replay: Replay, ids: Ids, names: list[str], most: int, scale: int) -> list[Image.Image]:
    """The newest frame of each observation, and of the final one: `most`, evenly spaced."""
    count = len(ids) + int(replay.column("has_next_obs", ids[-1:])[0])
    steps = np.unique(np.linspace(0, count - 1, min(most, count)).round().astype(int)).tolist()

    def images() -> Iterator[Image.Image]:
        for step in steps:
            prefix, own = "next_" * (step == len(ids)), [ids[min(step, len(ids) - 1)]]
            views = [frames_of(replay, n, replay.column(prefix + n, own)[0])[-1] for n in names]
            image = Image.fromarray(pictures.side_by_side(views))
            size = image.width * scale, image.height * scale
            if len(steps) * math.prod(size) > MAX_PIXELS:
                raise ArgumentError(
                    f"{len(steps):,} frames of {size[0]} x {size[1]} are over the limit of "
                    f"{MAX_PIXELS:,} pixels; lower --frames or --scale"
                )
            advance(1)
            yield image.resize(size, Image.Resampling.NEAREST)

    with progress(len(steps), "rendering", " frames") as advance:
        return list(images())


def save_gif(images: list[Image.Image], file: IO[bytes], fps: float) -> None:
    images[0].save(
        file, "gif", save_all=True, append_images=images[1:], duration=1000 / fps, loop=0
    )


def save_sheet(images: list[Image.Image], file: IO[bytes]) -> None:
    """In reading order, about as wide as high."""
    width, height = images[0].width + 2, images[0].height + 2
    columns = min(len(images), math.ceil(math.sqrt(len(images) * height / width)))
    size = columns * width - 2, math.ceil(len(images) / columns) * height - 2
    sheet = Image.new("RGB", size, "white")
    for number, image in enumerate(images):
        sheet.paste(image, (number % columns * width, number // columns * height))
    sheet.save(file, "png")
