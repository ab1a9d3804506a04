"""Checksums of arrays. One is a sum over entries, so it does not depend on the sharding, and parts add up."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped, UInt32

MODULUS = 2**32
_HOST_BLOCK = 2**15  # Words. The temporaries then stay in the processor's cache.


def checksums(tree: PyTree) -> PyTree:
    """An integer for each array, computed on the devices that hold it. All processes must call it together."""
    return jax.tree.map(int, jax.device_get(_checksums(tree)))


def slot_checksums(stacks: Mapping[Any, Array], positions: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
    """What each slot of each stack adds to the checksum of another stack, where it is the weight at `positions`.

    A stack's `positions` have the shape of its leading axes. All processes must call it together.
    """
    sharding: Any = next(iter(stacks.values())).sharding
    add_up = jax.jit(_slot_checksums, out_shardings=jax.NamedSharding(sharding.mesh, jax.P()))
    return jax.device_get(add_up(dict(stacks), dict(positions)))


def host_checksum(weight: Shaped[np.ndarray, "..."], position: int) -> int:
    """What a weight adds to the checksum of a stack that has `position` weights before it. Nothing is compiled."""
    words = weight.reshape(-1).view(_word_type(weight.dtype))
    offsets = np.arange(min(words.size, _HOST_BLOCK), dtype=np.uint32)
    total = 0
    for start in range(0, words.size, _HOST_BLOCK):
        block = words[start : start + _HOST_BLOCK]
        index = offsets[: block.size] + np.uint32((position * words.size + start) % MODULUS)
        total += int(_hash(block, index).sum(dtype=np.uint32))
    return total % MODULUS


@jax.jit
def _checksums(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: _checksum(array, np.uint32(0)), tree)


def _slot_checksums(stacks: PyTree, positions: PyTree) -> PyTree:
    return jax.tree.map(_checksum, stacks, positions)


def _checksum(array: Shaped[Array, "..."], positions: UInt32[Array, "*slots"] | np.uint32) -> UInt32[Array, "*slots"]:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    words = array if array.dtype == bool else jax.lax.bitcast_convert_type(array, _word_type(array.dtype))
    axes = tuple(range(positions.ndim, words.ndim))
    index = jnp.expand_dims(positions, axes)
    for axis in axes:  # A reshape would move data between devices.
        index = index * np.uint32(words.shape[axis]) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return jnp.sum(_hash(words, index), axes, dtype=jnp.uint32)


def _hash(words: Any, index: Any) -> Any:
    """Of each word and its index, in NumPy or JAX. It is one to one, so a change to one word always shows."""
    x = words.astype(np.uint32) + index * np.uint32(0x9E3779B9)
    # MurmurHash3's finaliser.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _word_type(dtype: np.dtype) -> str:
    return f"uint{8 * min(dtype.itemsize, 4)}"
