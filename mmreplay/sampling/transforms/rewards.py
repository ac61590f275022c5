"""From stored rewards to those of a batch."""

from collections.abc import Callable

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import Array, Flags, as_array
from mmreplay.errors import ArgumentError


def transformed(rewards: Array, real: Flags, transform: Callable[[Array], object]) -> Array:
    """The function sees the rewards of real steps only, so padding stays zero."""
    given = rewards[real]
    changed = as_array(transform(given), "reward_transform")
    if changed.shape != given.shape:
        raise ArgumentError(f"reward_transform: expected shape {given.shape}, got {changed.shape}")
    result = np.zeros(rewards.shape, np.promote_types(rewards.dtype, np.float32))
    result[real] = changed
    return result


def returns(rewards: Array, axis: int, gamma: float) -> Array:
    """The discounted sums along the horizon's axis, worked out in double precision."""
    if rewards.dtype == np.float32 and axis == rewards.ndim - 1:
        return kernel.discounted_sums(rewards, gamma)
    powers = gamma ** np.arange(rewards.shape[axis], dtype=np.float64)
    sums = np.einsum("...k,k", np.moveaxis(rewards, axis, -1), powers)
    return np.asarray(sums, np.promote_types(rewards.dtype, np.float32), order="C")
