"""The array types in the optimizer's signatures. Within one call, a named shape or axis has one size."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Real

Scalar = int | float | Real[Array | np.ndarray | np.number, ""]
"""A hyperparameter. `optax.inject_hyperparams` passes it as a traced array."""

Leaf = Float[Array, "*shape"]
"""A parameter, or an array of its shape: its gradient, a moment, a direction or an update."""

LeafLike = Float[Array | np.ndarray | np.number, "*shape"]
"""A `Leaf` as the caller gave it, which outside `jit` may be NumPy's."""

Leaves = list[Float[Array, "..."]]
"""Leaves whose shapes may differ."""

LeavesByPath = dict[str, Float[Array, "..."]]
"""The leaves of a tree, under their paths."""

GivenByPath = Mapping[str, Float[Array | np.ndarray | np.number, "..."]]
"""`LeavesByPath` as the caller gave them."""

ArrayOrShape = ArrayLike | jax.ShapeDtypeStruct
"""A parameter of any dtype, where its shape and dtype are all that is read."""

MatrixBatch = Float[Array, "*batch rows cols"]
"""Independent matrices of one shape."""

Factor = Float[Array | np.ndarray, "..."]
"""A ratio or mask that broadcasts against its parameter. A constant is NumPy's, so that it is known under `jit`."""

Step = Int[ArrayLike, ""]
"""The number of updates so far."""
