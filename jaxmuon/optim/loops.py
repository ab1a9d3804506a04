"""A map over a stack that needs memory for one step only."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float

Stack = Float[Array, "count *item"]


def map_in_steps(fn: Callable[[Stack], Stack], stack: Stack, size: int) -> Stack:
    """Replaces the items of `stack` in place, `size` at a time. Those past the last whole step stay as they are."""
    if size == len(stack):
        return fn(stack)

    def step(index: int, stack: Stack) -> Stack:
        result = fn(jax.lax.dynamic_slice_in_dim(stack, index * size, size))
        return jax.lax.dynamic_update_slice_in_dim(stack, result, index * size, 0)

    return jax.lax.fori_loop(0, len(stack) // size, step, stack)
