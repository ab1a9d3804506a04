"""Orthogonalisation by the Newton-Schulz iteration."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmuon.optim.checks import check_number
from jaxmuon.optim.sharding import on_whole_axes

Row = tuple[float, float, float]

_SIMPLE = (3.4445, -4.7750, 2.0315)
# As tabulated in Paddle's Muon.
_PRESETS: dict[str, tuple[Row, ...]] = {
    "simple": (_SIMPLE,),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ),
    "aol": (
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ),
    "deepseekv4": (_SIMPLE,) * 8 + ((2.0, -1.5, 0.5),) * 2,
}
# Each step taken on the Gram matrix saves 4 n²m FLOPs and adds 6 n³.
_GRAM_MIN_ASPECT = 1.5


def _table(coefficients: str | Sequence[Row]) -> Sequence[Row]:
    return _PRESETS.get(coefficients, ()) if isinstance(coefficients, str) else coefficients


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewtonSchulz:
    """Settings of the iteration X ← aX + (bA + cA²)X, where A = XXᵀ.

    Attributes:
        steps: The number of iterations.
        coefficients: Rows (a, b, c), used in a cycle, or a preset: `simple`, `quintic`, `polar_express`, `aol` or
            `deepseekv4`.
        eps: A floor under the Frobenius norm by which the input is divided.
        dtype: The dtype of the products' operands. None is float32 on CPU and bfloat16 elsewhere.
        method: `standard`, `gram` (the same polynomial, mostly evaluated on the small side; not for half
            precision), or `auto`, which takes `gram` where that is safe and needs fewer FLOPs.
    """

    steps: int = 5
    coefficients: str | Sequence[Row] = "simple"
    eps: float = 1e-9
    dtype: DTypeLike | None = None
    method: Literal["auto", "standard", "gram"] = "auto"

    def __post_init__(self) -> None:
        check_number("eps", self.eps, allow_zero=False)
        if not isinstance(self.steps, int) or self.steps < 1:
            raise ValueError(f"steps must be a positive integer, but is {self.steps!r}.")
        if self.method not in ("auto", "standard", "gram"):
            raise ValueError(f"method must be 'auto', 'standard' or 'gram', but is {self.method!r}.")
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating-point type, but is {self.dtype}.")
        if self.method == "gram" and self.dtype is not None and jnp.finfo(self.dtype).bits < 32:
            raise ValueError("method 'gram' can diverge in half precision. Use dtype float32, or method 'auto'.")
        table = np.array(_table(self.coefficients), object)
        if table.shape[1:] != (3,) or not table.size or not np.isfinite(table.astype(float)).all():
            raise ValueError(f"coefficients must be rows (a, b, c) or in {[*_PRESETS]}, not {self.coefficients!r}.")
        if not isinstance(self.coefficients, str):  # As tuples, so that the settings can key a compilation.
            object.__setattr__(self, "coefficients", tuple(tuple(map(float, row)) for row in table))


DEFAULT_NEWTON_SCHULZ = NewtonSchulz()


def orthogonalize(
    x: Float[Array, "*batch rows cols"], newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ
) -> Float[Array, "*batch rows cols"]:
    """Moves the singular values of each matrix towards 1, keeping its singular vectors. The result is float32."""
    if jnp.ndim(x) < 2 or jnp.iscomplexobj(x):
        raise ValueError(f"x must hold real matrices, but is {jax.typeof(x)}.")
    return on_whole_axes(lambda whole: _orthogonalize(whole, newton_schulz), x, (-2, -1))


@functools.partial(jax.jit, static_argnums=1)  # Leaves of one shape then share one trace.
def _orthogonalize(
    x: Float[Array, "*batch rows cols"], newton_schulz: NewtonSchulz
) -> Float[Array, "*batch rows cols"]:
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalize(x.mT, newton_schulz).mT
    dtype = _dtype(newton_schulz)
    use_gram = newton_schulz.method == "gram" or (
        newton_schulz.method == "auto" and dtype.itemsize >= 4 and x.shape[-1] > _GRAM_MIN_ASPECT * x.shape[-2]
    )
    rows = list(itertools.islice(itertools.cycle(_table(newton_schulz.coefficients)), newton_schulz.steps))
    # Rounding gives the Gram matrix negative eigenvalues, which grow at every step. Recomputing it from X after
    # step 2, then every third, bounds them (Gram Newton-Schulz, Dao AI Lab). Doing so always is the standard method.
    starts = [0, *range(2, len(rows), 3)] if use_gram else range(len(rows))
    x = _normalize(x.astype(jnp.float32), newton_schulz.eps).astype(dtype)
    for start, stop in itertools.pairwise([*starts, len(rows)]):
        x = _iterate(x, rows[start:stop])
    return x.astype(jnp.float32)


def _iterate(x: Float[Array, "*batch n m"], rows: Sequence[Row]) -> Float[Array, "*batch n m"]:
    """Takes one step per row from a single Gram matrix, by collecting the steps' n x n factors before applying them."""
    gram = jnp.matmul(x, x.mT, precision="highest")
    (a, b, c), *later_rows = rows
    z = _multiply_add(gram, gram, b, gram, gain=c)
    if not later_rows:
        return _multiply_add(z, x, a, x)
    factor = z + jnp.broadcast_to(a * jnp.eye(z.shape[-1], dtype=z.dtype), z.shape)
    for row in later_rows:
        half = _multiply_add(gram, z, a, gram)
        gram = _multiply_add(z, half, a, half)
        a, b, c = row
        z = _multiply_add(gram, gram, b, gram, gain=c)
        factor = _multiply_add(factor, z, a, factor)
    return jnp.matmul(factor, x, precision="highest")


def _multiply_add(
    left: Float[Array, "*batch n n"],
    right: Float[Array, "*batch n m"],
    scale: float,
    addend: Float[Array, "*batch n m"],
    gain: float = 1.0,
) -> Float[Array, "*batch n m"]:
    # Scaling and adding in float32 keeps half precision from rounding the coefficients and each partial sum.
    product = jnp.matmul(left, right, precision="highest", preferred_element_type=jnp.float32)
    return (gain * product + scale * addend.astype(jnp.float32)).astype(addend.dtype)


def _normalize(x: Float[Array, "*batch n m"], eps: float) -> Float[Array, "*batch n m"]:
    # Dividing by the largest entry first keeps the sum of squares from overflowing.
    peak = jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True, initial=eps)
    x = x / peak
    return x / jnp.maximum(jnp.linalg.norm(x, axis=(-2, -1), keepdims=True), eps / peak)


def _dtype(settings: NewtonSchulz) -> jnp.dtype:
    if settings.dtype is not None:
        return jnp.dtype(settings.dtype)
    return jnp.dtype(jnp.float32 if settings.method == "gram" or jax.default_backend() == "cpu" else jnp.bfloat16)
