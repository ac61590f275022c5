"""What Minari's storages have in common: JPEG frames, text and infos."""

import io
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from mmreplay._util.tree import leaves, map_leaves
from mmreplay._util.values import Array
from mmreplay.datasets.core.job import Job
from mmreplay.datasets.core.lazy import Lazy
from mmreplay.datasets.core.trajectories import is_numeric

# What Minari says of each episode that only repeats its rows.
EPISODE_BOOKKEEPING = (
    *("id", "total_steps"),
    *("rewards_sum", "rewards_mean", "rewards_std", "rewards_min", "rewards_max"),
)


def jpegs(job: Job, rows: Any, shape: tuple[int, ...]) -> Lazy:
    from PIL import Image

    job.note("Frames are stored as JPEG, so they differ a little from what was observed.")

    def decode(data: Any) -> Array:
        opened = Image.open(io.BytesIO(bytes(data)), formats=["JPEG"])
        if shape and opened.size != (shape[1], shape[0]):
            raise job.fail(
                f"a JPEG frame has the size {opened.size}, and its space the shape {shape}"
            )
        return np.asarray(opened).reshape(shape) if shape else np.asarray(opened)

    frame = shape or decode(rows[0]).shape
    return Lazy(
        (len(rows), *frame),
        np.uint8,
        lambda low, high: np.stack([decode(r) for r in rows[low:high]]),
    )


def without_text(job: Job, tree: Any) -> Any:
    """Text in a Dict space, such as MiniGrid's mission, is left out. Other text is refused."""
    if isinstance(tree, tuple):
        return tuple(without_text(job, part) for part in tree)
    if not isinstance(tree, dict):
        if not is_numeric(tree):
            raise job.fail("it has a Text space, and a store holds only numbers")
        return tree
    texts = [key for key, part in tree.items() if not any(map(is_numeric, leaves(part)))]
    if len(texts) == len(tree):
        raise job.fail("it has a Dict space without numbers, and a store holds only those")
    if texts:
        job.note(f"The spaces {texts} are left out: a store holds numbers and no text.")
    return {key: without_text(job, part) for key, part in tree.items() if key not in texts}


def common_infos(episodes: Iterable[tuple[Any, int]]) -> dict[str, Any]:
    """The infos that are numbers of one shape at every step, each as a tree of its dtypes.

    `episodes` gives each one's infos and number of steps.
    """
    common: dict[str, Any] | None = None
    shapes: dict[str, Any] = {}
    for infos, steps in episodes:
        here = {key: tree for key, tree in infos.items() if _covers(tree, steps)}
        if common is None:
            shapes = map_leaves(here, lambda array: array.shape[1:])
            common = map_leaves(here, lambda array: array.dtype)
        common = {
            key: _promoted(dtypes, here[key])
            for key, dtypes in common.items()
            if key in here and map_leaves(here[key], lambda array: array.shape[1:]) == shapes[key]
        }
        if not common:
            break
    return common or {}


def _covers(tree: Any, steps: int) -> bool:
    """Older datasets have no row for the reset, and so do keys that only a step returned."""
    lengths = {array.shape[:1] if is_numeric(array) else None for array in leaves(tree)}
    return bool(lengths) and lengths <= {(steps,), (steps + 1,)}


def _promoted(dtypes: Any, tree: Any) -> Any:
    return _paired(dtypes, tree, lambda dtype, array: np.promote_types(dtype, array.dtype))


def infos_of_steps(
    job: Job, infos: Any, dtypes: dict[str, Any], steps: int, has_dummy_resets: bool = False
) -> dict[str, Any]:
    """The common infos, without the row that came from the reset."""

    def rows(key: str, dtype: Any, array: Any) -> Lazy:
        skip = array.shape[0] - steps
        if not skip:
            job.note(f"The info {key!r} has no row for the reset; row t is taken to be step t's.")
        elif not has_dummy_resets:
            job.note("Infos are kept as each step returned them, without those of the resets.")
        shape = (steps, *array.shape[1:])
        return Lazy(shape, dtype, lambda low, high: array[low + skip : high + skip].astype(dtype))

    return {key: _paired(tree, infos[key], partial(rows, key)) for key, tree in dtypes.items()}


def _paired(model: Any, tree: Any, make: Any) -> Any:
    if isinstance(model, dict):
        return {key: _paired(part, tree[key], make) for key, part in model.items()}
    if isinstance(model, tuple):
        return tuple(_paired(part, tree[i], make) for i, part in enumerate(model))
    return make(model, tree)
