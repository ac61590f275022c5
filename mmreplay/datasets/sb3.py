"""The pickled replay buffers of Stable-Baselines3, read without it, Gymnasium or torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay import kernel, pickles
from mmreplay.datasets.blocks import Block, Job
from mmreplay.datasets.lazy import Lazy, rolled
from mmreplay.datasets.table import Table, is_numeric
from mmreplay.pickles import StandIn
from mmreplay.schema import build, leaves

_STAND_INS = (
    "stable_baselines3.",
    "sb3_contrib.",
    "gymnasium.spaces.",
    "gym.spaces.",
    "numpy.random.",
    "torch.device",
    "builtins.getattr",  # how some Pythons pickle an enum; here it does nothing
)


def read(job: Job) -> Iterator[Block]:
    with open(job.path, "rb") as file:
        found = pickles.load(file, job.path, _STAND_INS)
    buffer = found.attributes() if isinstance(found, StandIn) else {}
    if not {"observations", "actions", "rewards", "dones", "pos", "full"} <= buffer.keys():
        raise job.fail("it is a pickle, but not of a Stable-Baselines3 replay buffer")
    size, envs = buffer["dones"].shape
    names = ("observations", "next_observations", "actions", "rewards", "timeouts")
    for name in (name for name in names if buffer.get(name) is not None):
        if not all(is_numeric(a) and a.shape[:2] == (size, envs) for a in leaves(buffer[name])):
            raise job.fail(
                f"columns of unequal length: {name} is not shaped {(size, envs)} like dones"
            )
    pos, full = int(buffer["pos"]), bool(buffer["full"])
    if not 0 <= pos <= size or envs > kernel.MAX_STREAMS:
        raise job.fail(f"it has the position {pos} in {size} rows of {envs} environments")
    lean = buffer.get("next_observations") is None
    # In the memory mode, the newest successor has overwritten the oldest row's observation.
    start, count = (pos + lean, size - lean) if full else (0, pos)
    job.total = count * envs
    if not buffer.get("handle_timeout_termination"):
        job.note("The buffer did not record timeouts, so they look like terminations.")
    if any(array.ndim == 5 and array.dtype == np.uint8 for array in leaves(buffer["observations"])):
        job.note("Images are channel-first, as Stable-Baselines3 keeps them.")
    if (bounds := _bounds(buffer.get("action_space"))) is not None:
        job.note(
            "Actions are taken to be stored in [-1, 1], and are put back in the space's bounds."
            if np.isfinite(bounds).all()
            else "The action space is unbounded, so actions are left as they are stored."
        )
    for env in range(envs):
        yield from _table(buffer, env, start, count).blocks(job)


def _table(buffer: dict[str, Any], env: int, start: int, count: int) -> Table:
    def column(name: str, rows: int = count, space: Any = None) -> Any:
        return build(
            _unboxed(buffer[name], space), lambda array: rolled(array[:, env], start, rows)
        )

    space, lean = buffer.get("observation_space"), buffer.get("next_observations") is None
    obs = column("observations", count + lean, space)
    next_obs = None if lean else column("next_observations", space=space)
    dones = column("dones")[0:count] != 0
    timeouts = dones & (column("timeouts")[0:count] != 0 if "timeouts" in buffer else False)
    action = _rescaled(column("actions"), buffer.get("action_space"))
    ends = dones & ~timeouts, timeouts
    return Table(
        obs,
        action,
        column("rewards"),
        *ends,
        next_obs,
        starts_episode=_starts_episode(buffer, env),
        stream=env,
    )


def _starts_episode(buffer: dict[str, Any], env: int) -> bool:
    """Whether the oldest row is known to be the first of its episode."""
    if not buffer["full"]:
        return True
    oldest = int(buffer["pos"]) % len(buffer["dones"])
    if buffer.get("next_observations") is None:  # that row is dropped, but its flag is intact
        return bool(buffer["dones"][oldest, env])
    if "ep_length" in buffer:  # HER zeroes the length of an episode that it begins to overwrite
        return bool(buffer["ep_length"][oldest, env] and buffer["ep_start"][oldest, env] == oldest)
    return False


def _bounds(space: Any) -> Any:
    is_box = isinstance(space, StandIn) and space.kind == "Box"
    return [space.attributes()[name] for name in ("low", "high")] if is_box else None


def _unboxed(tree: Any, space: Any) -> Any:
    """Discrete observations are stored with an axis of length 1."""
    if not isinstance(space, StandIn):
        return tree
    if isinstance(tree, dict):
        spaces = space.attributes().get("spaces", {})
        return {key: _unboxed(part, spaces.get(key)) for key, part in tree.items()}
    return tree[..., 0] if space.kind == "Discrete" and tree.shape[2:] == (1,) else tree


def _rescaled(action: Lazy, space: Any) -> Lazy:
    """Box actions are stored in [-1, 1], and flat."""
    if (bounds := _bounds(space)) is None:
        return action
    low, high = bounds
    is_unscaled = ((low == -1).all() and (high == 1).all()) or not np.isfinite(bounds).all()

    def read(first: int, stop: int) -> Any:
        scaled = action[first:stop].reshape(-1, *low.shape)
        return scaled if is_unscaled else low + 0.5 * (scaled + 1) * (high - low)

    return Lazy((action.shape[0], *low.shape), action.dtype, read)
