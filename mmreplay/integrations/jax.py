"""Handing batches to JAX. Importing this module makes `Batch` a pytree."""

import dataclasses

import numpy as np

from mmreplay._util.values import Array, cast
from mmreplay.batch import Batch, mapped
from mmreplay.errors import CastError, needs

with needs("jax"):
    import jax

__all__ = ["to_jax"]

jax.tree_util.register_dataclass(Batch, [field.name for field in dataclasses.fields(Batch)], [])


def to_jax(batch: Batch, device: "jax.Device | jax.sharding.Sharding | None" = None) -> Batch:
    """The batch on a JAX device or sharding. An integer that 32 bits would wrap is an error."""
    placed: Batch = jax.device_put(mapped(batch, _narrowed), device)
    return placed


def _narrowed(array: Array) -> Array:
    try:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
        return array if dtype == array.dtype else cast(array, dtype, "to_jax")
    except CastError as error:
        raise CastError(f"{error}; turn on jax_enable_x64") from None
