"""The product in a linear layer, as it is or in FP8."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmuon.models.ops.float8 import Rounded
from jaxmuon.models.ops.varying import vary, varying_axes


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


def project_up(narrow: Float[Array, "*batch rank"], kernel: Float[Array, "rank n_out"]) -> Float[Array, "*batch n_out"]:
    """For the kernel's gradient JAX would transpose the wide operand, which takes a CPU longer than the products."""
    operands = narrow.reshape(-1, len(kernel)), kernel
    return _up_product(*vary(operands, varying_axes(operands))).reshape(*narrow.shape[:-1], -1)


@jax.custom_vjp
def _up_product(narrow: Float[Array, "rows rank"], kernel: Float[Array, "rank n_out"]) -> Array:
    return narrow @ kernel


def _up_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    narrow, kernel = operands
    return cotangent @ kernel.T, narrow.T @ cotangent


_up_product.defvjp(lambda narrow, kernel: (narrow @ kernel, (narrow, kernel)), _up_backward)


def project_in_float8(x: Float[Array, "*batch n_in"], kernel: Float[Array, "n_in n_out"], *_: Any, **__: Any) -> Array:
    """The same with both operands rounded, as are those of the two products of the backward pass."""
    operands = x.reshape(-1, len(kernel)), kernel
    return _float8_product(*vary(operands, varying_axes(operands))).reshape(*x.shape[:-1], -1)


def _by_rows(x: Float[Array, "rows columns"]) -> Rounded:
    """cuBLAS has no scales inside a sum that XLA can ask for, so a block is a whole row or column."""
    return Rounded.of(x, (1, x.shape[1]))


def _by_columns(x: Float[Array, "rows columns"]) -> Rounded:
    return Rounded.of(x, (len(x), 1))


def _multiply(left: Rounded, right: Rounded, dtype: Any) -> Array:
    # Below the highest precision, Hopper adds FP8 products with only 14 bits.
    product = jnp.matmul(left.values, right.values, precision="highest", preferred_element_type=dtype)
    return (product * left.scales * right.scales).astype(dtype)


def _rounded_product(x: Float[Array, "rows n_in"], kernel: Float[Array, "n_in n_out"]) -> Array:
    return _multiply(_by_rows(x), _by_columns(kernel), x.dtype)


_float8_product = jax.custom_vjp(_rounded_product)


def _float8_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = operands
    d_x = _multiply(_by_rows(cotangent), _by_rows(kernel).transposed(), x.dtype)
    return d_x, _multiply(_by_columns(x).transposed(), _by_columns(cotangent), kernel.dtype)


_float8_product.defvjp(lambda x, kernel: (_rounded_product(x, kernel), (x, kernel)), _float8_backward)
