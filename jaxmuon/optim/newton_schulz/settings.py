"""The settings of the Newton-Schulz iteration, and its tables of coefficients."""

import dataclasses
import itertools
import numbers
from collections.abc import Sequence
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmuon.optim.base.checks import check_number

Coefficients = tuple[float, float, float]
"""The (a, b, c) of one step."""

Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]

_USUAL_STEPS = 5
# The first row of `aol` turns singular values above 0.884 negative, and its preconditioning leaves them up to 1.
_AOL_HEADROOM = 0.85
_SIMPLE = (3.4445, -4.7750, 2.0315)
# As tabulated in Paddle's Muon.
_PRESETS: dict[str, tuple[Coefficients, ...]] = {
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
# The presets whose largest singular value is tested to stay within 5% of the exact one, under either method.
_SAFE_PRESETS = {"float16": [*_PRESETS], "bfloat16": ["simple", "deepseekv4"]}
_DTYPES = ("float32", *_SAFE_PRESETS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewtonSchulz:
    """Settings of the iteration X ← aX + (bA + cA²)X, where A = XXᵀ.

    Attributes:
        steps: The number of iterations. By default each row runs once, but a single row five times, and
            `polar_express` stops after five.
        coefficients: Rows (a, b, c), used in a cycle, or a preset: `simple`, `quintic`, `polar_express`, `aol` or
            `deepseekv4`.
        preconditioning: What brings the singular values below 1 first: dividing by the `frobenius`, `spectral` or
            `schatten` (4) norm, or `aol`, which scales each row. None is `aol` for that preset, else `frobenius`.
        eps: A floor under the Frobenius norm by which the input is divided.
        dtype: The dtype of the products' operands: float32, bfloat16 or float16. None is the fastest that is safe
            for the coefficients and the shape: float32 on CPU, and mostly float16 on NVIDIA GPUs and bfloat16 on TPUs.
        method: `standard`; `gram`, which evaluates the same polynomial mostly on the matrix's short side; or `auto`,
            which takes the cheaper safe one for each shape, and skips the mirrored blocks of large symmetric products.
        kernel: Whether `auto` may use a fused kernel for those products. It is for Hopper GPUs (H100, H200) and TPUs,
            and fails to compile on other NVIDIA GPUs. Run `jaxmuon check` on the machine before you rely on it.

    Example:
        More steps of a better table bring singular values all the way to 1:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> settings = jaxmuon.NewtonSchulz(steps=8, coefficients="polar_express")
        >>> x = jnp.diag(jnp.array([10.0, 1.0]))
        >>> print(jaxmuon.orthogonalize(x, settings).diagonal().round(2))
        [1. 1.]
        >>> tx = jaxmuon.muon(0.02, newton_schulz=settings)
    """

    steps: int | None = None
    coefficients: str | Sequence[Sequence[int | float]] = "simple"
    preconditioning: Preconditioning | None = None
    eps: float = 1e-9
    dtype: DTypeLike | None = None
    method: Literal["auto", "standard", "gram"] = "auto"
    kernel: bool = False

    def __post_init__(self) -> None:
        check_number("eps", self.eps, allow_zero=False)
        if self.steps is not None and (not isinstance(self.steps, numbers.Integral) or self.steps < 1):
            raise ValueError(f"steps must be a positive integer, but is {self.steps!r}.")
        if self.method not in ("auto", "standard", "gram"):
            raise ValueError(f"method must be 'auto', 'standard' or 'gram', but is {self.method!r}.")
        if self.preconditioning not in (None, *get_args(Preconditioning)):
            raise ValueError(
                f"preconditioning must be in {get_args(Preconditioning)}, but is {self.preconditioning!r}."
            )
        if not isinstance(self.kernel, bool):
            raise ValueError(f"kernel must be True or False, but is {self.kernel!r}.")
        if self.dtype not in (None, *_DTYPES, *map(jnp.dtype, _DTYPES)):
            raise ValueError(f"dtype must be one of {_DTYPES}, but is {self.dtype!r}.")
        table = np.array(_table(self.coefficients), object)
        has_rows_of_three = table.shape[1:] == (3,) and table.size > 0
        if not has_rows_of_three or not np.isfinite(table.astype(float)).all():
            raise ValueError(f"coefficients must be rows (a, b, c) or in {[*_PRESETS]}, not {self.coefficients!r}.")
        object.__setattr__(self, "eps", float(self.eps))  # Plain values, so that the settings can key a compilation.
        if not isinstance(self.coefficients, str):
            object.__setattr__(self, "coefficients", tuple(tuple(map(float, row)) for row in table))
        if self.method == "gram" and self.dtype is not None and not is_safe(self, self.dtype):
            raise ValueError(
                f"method 'gram' can diverge in {jnp.dtype(self.dtype)} with the coefficients {self.coefficients!r} "
                f"and the preconditioning {preconditioning_of(self)!r}. Use dtype float32, or method 'auto'."
            )


def step_coefficients(settings: NewtonSchulz) -> tuple[Coefficients, ...]:
    """The coefficients of each step. A table shorter than `steps` starts again, as in Paddle."""
    table = [(a, b, c) for a, b, c in _table(settings.coefficients)]
    rows = itertools.cycle(table)
    if settings.coefficients == "aol" and preconditioning_of(settings) != "frobenius":
        (a, b, c), *later = table
        on_scaled_input = a * _AOL_HEADROOM, b * _AOL_HEADROOM**3, c * _AOL_HEADROOM**5
        rows = itertools.chain([on_scaled_input], later, itertools.repeat(table[-1]))  # The first must not come again.
    return tuple(itertools.islice(rows, settings.steps or default_steps(settings.coefficients)))


def default_steps(coefficients: str | Sequence[Sequence[int | float]]) -> int:
    rows = len(_table(coefficients))
    return rows if rows > 1 and coefficients != "polar_express" else _USUAL_STEPS


def preconditioning_of(settings: NewtonSchulz) -> Preconditioning:
    return settings.preconditioning or ("aol" if settings.coefficients == "aol" else "frobenius")


def is_safe(settings: NewtonSchulz, dtype: DTypeLike) -> bool:
    """Whether these settings are tested not to diverge in `dtype`."""
    if jnp.dtype(dtype).itemsize >= 4:
        return True
    is_as_tested = preconditioning_of(settings) == preconditioning_of(NewtonSchulz(coefficients=settings.coefficients))
    return is_as_tested and settings.coefficients in _SAFE_PRESETS[jnp.dtype(dtype).name]


def _table(coefficients: str | Sequence[Sequence[int | float]]) -> Sequence[Sequence[int | float]]:
    return _PRESETS.get(coefficients, ()) if isinstance(coefficients, str) else coefficients


DEFAULT_NEWTON_SCHULZ = NewtonSchulz()
