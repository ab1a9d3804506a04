"""The array types in the optimizer's signatures. Within one call, a named shape or axis has one size."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact, Int, Real

Scalar = int | float | Real[Array | np.ndarray | np.number, ""]
"""A hyperparameter. `optax.inject_hyperparams` passes it as a traced array."""

Leaf = Inexact[Array, "*shape"]
"""A parameter, or an array of its shape: its gradient, a moment, a direction or an update."""

LeafLike = Inexact[Array | np.ndarray | np.number, "*shape"]
"""A `Leaf` as the caller gave it, which outside `jit` may be NumPy's."""

Leaves = list[Inexact[Array, "..."]]
"""Leaves whose shapes may differ."""

LeavesByPath = dict[str, Inexact[Array, "..."]]
"""The leaves of a tree, under their paths."""

GivenByPath = Mapping[str, Inexact[Array | np.ndarray | np.number, "..."]]
"""`LeavesByPath` as the caller gave them."""

ArrayOrShape = ArrayLike | jax.ShapeDtypeStruct
"""A parameter of any dtype, where its shape and dtype are all that is read."""

MatrixBatch = Inexact[Array, "*batch rows cols"]
"""Independent matrices of one shape."""

Factor = Float[Array | np.ndarray, "..."]
"""A ratio or mask that broadcasts against its parameter. A constant is NumPy's, so that it is known under `jit`."""

Step = Int[ArrayLike, ""]
"""The number of updates so far."""


def is_complex(x: ArrayOrShape) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.complexfloating)


def arithmetic_dtype(x: ArrayOrShape) -> np.dtype:
    return jnp.dtype(jnp.complex64 if is_complex(x) else jnp.float32)


def widened(x: LeafLike) -> Leaf:
    """In the dtype of the optimizer's arithmetic."""
    return jnp.asarray(x, arithmetic_dtype(x))


def squared_magnitude(x: Leaf) -> Float[Array, "*shape"]:
    return (x.conj() * x).real
