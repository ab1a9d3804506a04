"""The arithmetic of the Newton-Schulz iteration, on whole matrices.

For a wide X of n x m, with the Gram matrix A = X Xᵀ, one step is

    X ← (a I + Z) X,  where Z = b A + c A²

The standard method computes A from X at every step. The Gram method (Gram Newton-Schulz, Dao AI Lab) uses

    A ← (a I + Z) A (a I + Z)

to take several steps on n x n matrices alone, and applies the product of their factors to X once.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmuon.optim.base.arrays import MatrixBatch, arithmetic_dtype, squared_magnitude
from jaxmuon.optim.newton_schulz.settings import Coefficients, Preconditioning
from jaxmuon.optim.newton_schulz.symmetric import (
    Product,
    Symmetric,
    SymmetricProduct,
    Wide,
    matmul,
    narrow_matmul,
    scaled_identity,
    symmetric_product,
)

_SCALES = 2.0**-80, 1.0, 2.0**60  # Exact, and between them they cover float32's range.


@dataclasses.dataclass(frozen=True)
class Iteration:
    """One way to evaluate the iteration's polynomial.

    Attributes:
        segments: The steps, in runs that each begin by computing A from X. Runs of one step are the standard method.
        dtype: The dtype of the products' operands.
        blocks: Symmetric products are computed as the lower triangle of a `blocks` x `blocks` grid.
        eps: A floor under the input's norm.
        kernel: What computes the symmetric products, in place of those blocks.
        preconditioning: What follows the division by the Frobenius norm.
    """

    segments: tuple[tuple[Coefficients, ...], ...]
    dtype: DTypeLike
    blocks: int
    eps: float
    kernel: SymmetricProduct | None = None
    preconditioning: Preconditioning = "frobenius"

    def __call__(self, x: MatrixBatch) -> MatrixBatch:
        x = _normalize(x, self.eps).astype(self.dtype)
        *_, rows, cols = x.shape
        if rows <= cols:
            return self._run(x).astype(arithmetic_dtype(x))
        # A tall matrix is transposed, so that its Gram matrix is the smaller one.
        return self._pin_layout(self._run(self._pin_layout(x).mT).mT).astype(arithmetic_dtype(x))

    def _run(self, x: Wide) -> Wide:
        x, gram = self._precondition(x)
        for number, segment in enumerate(self.segments):
            if number:
                gram = self._symmetric(Product(x))
            x = self._standard_step(x, gram, *segment) if len(segment) == 1 else self._gram_steps(x, gram, segment)
        return x

    def _precondition(self, x: Wide) -> tuple[Wide, Symmetric]:
        """X with its rows scaled, and its Gram matrix. The scales are read from that, and so cost no product."""
        if self.preconditioning == "frobenius":
            return x, self._symmetric(Product(x))
        gram = matmul(x, x.mT.conj())  # Its entries are still too small for half precision.
        if self.preconditioning == "aol":  # By Gershgorin's theorem, the scaled rows have a spectral norm of at most 1.
            bounds = jnp.sum(jnp.abs(gram), axis=-1, keepdims=True)
        elif self.preconditioning == "schatten":
            bounds = jnp.sqrt(_sum_of_squares(gram))
        else:
            bounds = jnp.linalg.eigvalsh(gram)[..., -1:, None]
        scales = jax.lax.rsqrt(jnp.maximum(bounds, self.eps))
        return (scales * x).astype(self.dtype), (scales * gram * scales.mT).astype(self.dtype)

    def _standard_step(self, x: Wide, gram: Symmetric, coefficients: Coefficients) -> Wide:
        a, b, c = coefficients
        if self.dtype == jnp.float16:
            # Adding `a` on the diagonal saves a pass over X. In bfloat16 it would swamp what is there.
            factor = self._symmetric(Product(gram, gram, alpha=c, beta=b, addend=gram, diagonal=a))
            return narrow_matmul(factor, x)
        z = self._symmetric(Product(gram, gram, alpha=c, beta=b, addend=gram))
        return (matmul(z, x) + a * x.astype(arithmetic_dtype(x))).astype(self.dtype)

    def _gram_steps(self, x: Wide, gram: Symmetric, segment: tuple[Coefficients, ...]) -> Wide:
        (a, b, c), *later_steps = segment
        z = self._symmetric(Product(gram, gram, alpha=c, beta=b, addend=gram))  # Z = b A + c A²
        factor = z + scaled_identity(a, like=z)
        for coefficients in later_steps:
            half = self._symmetric(Product(gram, z, beta=a, addend=gram))  # A (a I + Z)
            gram = self._symmetric(Product(z, half, beta=a, addend=half))  # (a I + Z) A (a I + Z)
            a, b, c = coefficients
            z = self._symmetric(Product(gram, gram, alpha=c, beta=b, addend=gram))
            factor = self._symmetric(Product(factor, z, beta=a, addend=factor))  # factor (a I + Z)
        return narrow_matmul(factor, x)

    def _symmetric(self, product: Product) -> Symmetric:
        """Every n x n product here is symmetric, since its operands are polynomials in one Gram matrix."""
        return self.kernel(product) if self.kernel else symmetric_product(product, self.blocks)

    def _pin_layout(self, x: MatrixBatch) -> MatrixBatch:
        """Keeps X row-major. To suit a kernel, the compiler would else transpose the float32 weights and momentum."""
        if not self.kernel:
            return x
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _normalize(x: MatrixBatch, eps: float) -> MatrixBatch:
    """Divides each matrix by `max(norm, eps)`.

    Squares can overflow or vanish, so one pass sums them at several scales, and the largest finite sum counts.
    """
    scale, *larger_scales = _SCALES
    squares = _sum_of_squares(scale * x)
    for larger in larger_scales:
        trial = _sum_of_squares(larger * x)
        scale = jnp.where(jnp.isfinite(trial), larger, scale)
        squares = jnp.where(jnp.isfinite(trial), trial, squares)
    return scale * x / jnp.maximum(jnp.sqrt(squares), scale * eps)


def _sum_of_squares(x: MatrixBatch) -> Float[Array, "*batch 1 1"]:
    return jnp.sum(squared_magnitude(x), axis=(-2, -1), keepdims=True)
