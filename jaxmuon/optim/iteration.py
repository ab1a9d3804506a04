"""The arithmetic of the Newton-Schulz iteration, on whole matrices."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmuon.optim.newton_schulz import Row

Wide = Float[Array, "*batch n m"]
Symmetric = Float[Array, "*batch n n"]


@dataclasses.dataclass(frozen=True)
class Iteration:
    """One way to evaluate the iteration's polynomial.

    Attributes:
        segments: The steps, grouped by the Gram matrix that they start from. Groups of one are the standard method.
        dtype: The dtype of the products' operands.
        blocks: The side of the grid, of which a symmetric product computes the lower triangle.
        eps: A floor under the input's norm.
    """

    segments: tuple[tuple[Row, ...], ...]
    dtype: jnp.dtype
    blocks: int
    eps: float

    def __call__(self, x: Float[Array, "*batch rows cols"]) -> Float[Array, "*batch rows cols"]:
        if x.shape[-2] > x.shape[-1]:
            return self(x.mT).mT
        x = _normalize(x, self.eps).astype(self.dtype)
        for rows in self.segments:
            x = self._run_segment(x, rows)
        return x.astype(jnp.float32)

    def _run_segment(self, x: Wide, rows: tuple[Row, ...]) -> Wide:
        """Collects the steps' n x n factors before applying them (Gram Newton-Schulz, Dao AI Lab)."""
        gram = self._symmetric(x, x.mT).astype(self.dtype)
        (a, b, c), *later_rows = rows
        z = _add(c * self._symmetric(gram, gram), b, gram)
        if not later_rows:
            return _add(_matmul(z, x), a, x)
        factor = z + jnp.broadcast_to(a * jnp.eye(z.shape[-1], dtype=z.dtype), z.shape)
        for row in later_rows:
            half = _add(self._symmetric(gram, z), a, gram)
            gram = _add(self._symmetric(z, half), a, half)
            a, b, c = row
            z = _add(c * self._symmetric(gram, gram), b, gram)
            factor = _add(self._symmetric(factor, z), a, factor)
        return _matmul(factor, x).astype(self.dtype)

    def _symmetric(self, left: Wide, right: Float[Array, "*batch m n"]) -> Symmetric:
        """`left @ right`, where that is symmetric, as a product of polynomials in one Gram matrix is."""
        edges = [left.shape[-2] * block // self.blocks for block in range(self.blocks + 1)]
        spans = list(itertools.pairwise(edges))
        lower = [_matmul(left[..., start:stop, :], right[..., :stop]) for start, stop in spans]
        strips = [
            jnp.concatenate([lower[index], *(below[..., start:stop].mT for below in lower[index + 1 :])], -1)
            for index, (start, stop) in enumerate(spans)
        ]
        return jnp.concatenate(strips, -2)


def _matmul(left: Float[Array, "*batch n k"], right: Float[Array, "*batch k m"]) -> Wide:
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _add(product: Wide, scale: float, addend: Wide) -> Wide:
    # Scaling and adding in float32 keeps half precision from rounding the coefficients and each partial sum.
    return (product + scale * addend.astype(jnp.float32)).astype(addend.dtype)


def _normalize(x: Wide, eps: float) -> Wide:
    # Dividing by the largest entry first keeps the sum of squares from overflowing.
    peak = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True, initial=eps)
    x = x / peak
    return x / jnp.maximum(jnp.linalg.norm(x, axis=(-2, -1), keepdims=True), eps / peak)
