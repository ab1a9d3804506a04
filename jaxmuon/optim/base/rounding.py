"""Stochastic rounding, by which a weight in half precision loses no step on average."""

import zlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Float32

from jaxmuon.optim.base.arrays import ArrayOrShape, Step


def is_half(leaf: ArrayOrShape) -> bool:
    dtype = jax.typeof(leaf).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def rounded_like(x: Float[Array, "*shape"], weight: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """The nearest values in the weight's dtype. Without the barrier XLA may drop the rounding, as excess precision."""
    return jax.lax.optimization_barrier(x.astype(jax.typeof(weight).dtype))


def update_towards(target: Float[Array, "*shape"], weight: Float[ArrayLike, "*shape"]) -> Float32[Array, "*shape"]:
    difference = target.astype(jnp.float32) - jnp.asarray(weight, jnp.float32)
    return jnp.where(difference == 0, -0.0, difference)  # Adding +0.0 would flip a frozen weight of -0.0.


def round_at_random(
    step: Float[Array, "*shape"], weight: Float[ArrayLike, "*shape"], count: Step, name: str
) -> Float32[Array, "*shape"]:
    """An update that takes the weight to one of the two values next to `weight + step`, and equals `step` on average.

    The draw depends only on `count` and `name`, so replicas agree, and a resumed run repeats it.
    """
    wide = jnp.asarray(weight, jnp.float32)
    nearest = rounded_like(wide + step, weight)
    to_nearest = update_towards(nearest, weight)
    # Not from `wide + step`, in which even float32 loses a small decay.
    remainder = jax.lax.stop_gradient(step - to_nearest)
    nearest = jax.lax.stop_gradient(nearest)
    beyond = jnp.nextafter(nearest, jnp.where(remainder > 0, jnp.inf, -jnp.inf).astype(nearest.dtype))
    spacing = beyond.astype(jnp.float32) - nearest.astype(jnp.float32)

    key = jax.random.fold_in(jax.random.key(zlib.crc32(name.encode()), impl="threefry2x32"), count)
    sharding = jax.typeof(step).sharding
    draw = jax.random.uniform(key, step.shape, jnp.float32, out_sharding=sharding if any(sharding.spec) else None)
    return jnp.where(draw * jnp.abs(spacing) < jnp.abs(remainder), to_nearest + spacing, to_nearest)
