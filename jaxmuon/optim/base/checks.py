"""Checks of hyperparameters."""

import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxmuon.optim.base.arrays import Scalar


def check_number(name: str, value: Any, *, below: int | float = math.inf, allow_zero: bool = True) -> None:
    """Raises unless `value` is one number in [0, below)."""
    if np.ndim(value):
        raise ValueError(f"{name} must be one number, but has shape {np.shape(value)}.")
    check_entries(name, value, below=below, allow_zero=allow_zero)


def check_entries(name: str, value: Any, *, below: int | float = math.inf, allow_zero: bool = True) -> None:
    """Raises unless every entry is in [0, below).

    Traced values pass unchecked, because `optax.inject_hyperparams` builds the optimizer under `jit`.
    """
    if is_traced(value):
        return
    array = np.asarray(value)
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"
    clears_zero = np.greater_equal if allow_zero else np.greater
    if not is_real or not np.all(clears_zero(array, 0) & (array < below)):
        interval = f"[0, {below})" if allow_zero else f"(0, {below})"
        raise ValueError(f"{name} must be a number in {interval}, but is {value!r}.")


def checked_decay_rate(name: str, value: Any) -> Scalar:
    """The decay of a moving average, in [0, 1). Near 1, rounding it changes the average's horizon by a lot."""
    dtype = getattr(value, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} arrives rounded to {dtype}, a half precision in which a decay near 1 is far from what was "
            "written. Pass it as a float. For optax.inject_hyperparams, that takes hyperparam_dtype=jnp.float32."
        )
    check_number(name, value, below=1)
    return value.astype(jnp.float32) if isinstance(value, jax.Array) else value  # float64 would widen the moments.


def checked_moment_dtype(mu_dtype: Any) -> np.dtype:
    """The dtype in which the first moments of real weights are stored."""
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.float32 if mu_dtype is None else mu_dtype)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 2:
        raise ValueError(f"mu_dtype must be a dtype such as float32 or bfloat16, but is {mu_dtype!r}.")
    return dtype


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but is {value!r}.")


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
