"""A map over a stack that needs memory for one chunk only."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float, Int

ItemStack = Float[Array, "count *item"]
ItemChunk = Float[Array, "chunk_size *item"]


def map_in_chunks(fn: Callable[[ItemChunk], ItemChunk], stack: ItemStack, chunk_size: int) -> ItemStack:
    """Replaces each chunk of `stack` with `fn` of it, in place. Items past the last whole chunk stay as they are."""
    if chunk_size == len(stack):
        return fn(stack)

    def step(index: Int[Array, ""] | int, stack: ItemStack) -> ItemStack:
        chunk = jax.lax.dynamic_slice_in_dim(stack, index * chunk_size, chunk_size)
        return jax.lax.dynamic_update_slice_in_dim(stack, fn(chunk), index * chunk_size, axis=0)

    return jax.lax.fori_loop(0, len(stack) // chunk_size, step, stack)
