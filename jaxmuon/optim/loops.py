"""A map over a stack that needs memory for one step only."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float

Stack = Float[Array, "count *item"]


def map_in_steps(fn: Callable[[Stack], Stack], stack: Stack, limit: int, unit: int = 1) -> Stack:
    """Replaces the items of `stack` in place, at most `limit` (and at least `unit`) at a time.

    Steps are equal, so that one compiled body serves them all, and a multiple of `unit`. Items past the last whole
    unit stay as they are.
    """
    units = len(stack) // unit
    size = unit * next(size for size in range(max(min(limit // unit, units), 1), 0, -1) if units % size == 0)
    if size == len(stack):
        return fn(stack)

    def step(index: int, stack: Stack) -> Stack:
        result = fn(jax.lax.dynamic_slice_in_dim(stack, index * size, size))
        return jax.lax.dynamic_update_slice_in_dim(stack, result, index * size, 0)

    return jax.lax.fori_loop(0, units * unit // size, step, stack)
