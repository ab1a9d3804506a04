"""Checks of hyperparameters."""

import math

import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike


def check_range(name: str, value: ArrayLike, *, below: float = math.inf, allow_zero: bool = True) -> None:
    """Raises unless every entry is in [0, below).

    Traced values pass unchecked, because `optax.inject_hyperparams` builds the optimizer under `jit`.
    """
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"
    if not is_real or not np.all((array >= 0 if allow_zero else array > 0) & (array < below)):
        raise ValueError(f"{name} must be a number in {'[' if allow_zero else '('}0, {below}), but is {value!r}.")
