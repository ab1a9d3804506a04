"""A matrix product whose result is symmetric, so that only its lower triangle is computed, and then mirrored."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from jaxmuon.optim.base.arrays import arithmetic_dtype

Wide = Inexact[Array, "*batch n m"]
"""Matrices whose Gram matrices, n x n, are no larger than they are."""
Symmetric = Inexact[Array, "*batch n n"]


class Product(NamedTuple):
    """`alpha * left @ right + beta * addend + diagonal * I`, in the dtype of `left`. `right` is by default leftᵀ.

    Scaling and adding are in float32, which keeps half precision from rounding the coefficients and each partial sum.
    A kernel must not read `right` transposed: it is symmetric only up to rounding, and that would give the Gram
    iteration ten times the error.
    """

    left: Wide
    right: Inexact[Array, "*batch m n"] | None = None
    alpha: float = 1.0
    beta: float = 0.0
    addend: Symmetric | None = None
    diagonal: float = 0.0


SymmetricProduct = Callable[[Product], Symmetric]


def symmetric_product(product: Product, blocks: int = 1) -> Symmetric:
    """The reference, in plain JAX. Of a `blocks` x `blocks` grid, it computes those on and below the diagonal."""
    left = product.left
    right = left.mT.conj() if product.right is None else product.right
    side = left.shape[-2]
    edges = [side * block // blocks for block in range(blocks + 1)]
    spans = list(itertools.pairwise(edges))

    # Each row of blocks is computed up to the diagonal. The rest of it is the column below, transposed.
    lower_rows = [matmul(left[..., start:stop, :], right[..., :stop]) for start, stop in spans]
    whole_rows = []
    for index, (start, stop) in enumerate(spans):
        mirrored = [below[..., start:stop].mT.conj() for below in lower_rows[index + 1 :]]
        whole_rows.append(jnp.concatenate([lower_rows[index], *mirrored], axis=-1))

    result = product.alpha * jnp.concatenate(whole_rows, axis=-2)
    if product.addend is not None:
        result += product.beta * product.addend.astype(result.dtype)
    if product.diagonal:
        result += scaled_identity(product.diagonal, like=result)
    return result.astype(left.dtype)


def scaled_identity(value: float, like: Symmetric) -> Symmetric:
    return jnp.broadcast_to(value * jnp.eye(like.shape[-1], dtype=like.dtype), like.shape)


def matmul(left: Inexact[Array, "*batch n k"], right: Inexact[Array, "*batch k m"]) -> Inexact[Array, "*batch n m"]:
    """The product in float32 or complex64, whatever the operands' precision."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST, preferred_element_type=arithmetic_dtype(left))


def narrow_matmul(
    left: Inexact[Array, "*batch n k"], right: Inexact[Array, "*batch k m"]
) -> Inexact[Array, "*batch n m"]:
    """The product in the operands' dtype, though accumulated in float32.

    Casting the result of `matmul` would be the same, but XLA's GPU compiler would do it in a pass of its own.
    """
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
