"""The product in a linear layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def project(
    x: Float[Array, "*batch n_in"], kernel: Float[Array, "n_in n_out"], *arguments: Any, **options: Any
) -> Array:
    """`jax.lax.dot_general`, as `nnx.Linear` calls it.

    XLA multiplies a lone row, as in decoding, on one CPU core, which cannot draw all of the memory's bandwidth. As a
    batch of two products, each with half of the kernel, it gets more cores.
    """

    def whole() -> Array:
        return jax.lax.dot_general(x, kernel, *arguments, **options)

    def by_halves() -> Array:
        halves = jnp.einsum("hi,hio->ho", x.reshape(2, -1), kernel.reshape(2, -1, kernel.shape[1]))
        return halves.sum(0).reshape(*x.shape[:-1], -1)

    if x.size > len(kernel) or len(kernel) % 2 or x.dtype != jnp.float32:
        return whole()
    return jax.lax.platform_dependent(cpu=by_halves, default=whole)
