"""Fills a stack from stored weights, so that no device holds more than its shards."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from pipeline.stacks.storage import Place

__all__ = ["Slices", "assemble"]

Slices = tuple[slice, ...]


def assemble(stack: jax.ShapeDtypeStruct, members: Mapping[str, Place], read: Callable[[str, Slices], Any]) -> Array:
    """Fills a stack a shard at a time. `read` gives a shard of the weight with a path."""

    def shard(index: Slices) -> np.ndarray:
        block = np.zeros(stack.sharding.shard_shape(stack.shape), stack.dtype)
        for path, (_, stage, slot) in members.items():
            if stage is None:
                block[...] = read(path, index)
            elif stage == (index[0].start or 0):
                block[0, slot] = read(path, index[2:])
        return block

    sharding: Any = stack.sharding
    replicas: dict[Any, tuple[Slices, list[Any]]] = {}
    for device, index in sharding.addressable_devices_indices_map(stack.shape).items():
        replicas.setdefault(tuple(axis.start for axis in index), (index, []))[1].append(device)
    # `make_array_from_callback` would read a shard once for each replica, and hold them all on the host at once.
    arrays = []
    for index, devices in replicas.values():
        arrays += jax.block_until_ready(jax.device_put([shard(index)] * len(devices), devices))
    return jax.make_array_from_single_device_arrays(stack.shape, sharding, arrays)
