"""Steps that keep each matrix on the sphere of its own norm."""

import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmuon.optim.matrices import Leaf, map_matrices
from jaxmuon.optim.rules import MatrixRule

_EPS = 1e-12  # Paddle's.


def hyperball_update(weight: Leaf, direction: Leaf, rate: ArrayLike, rule: MatrixRule) -> Leaf:
    """Moves each matrix by `rate` times its norm against `direction`, then scales it back to that norm."""

    def norms(x: Leaf) -> Leaf:
        return map_matrices(lambda m: jnp.broadcast_to(jnp.linalg.matrix_norm(m, keepdims=True), m.shape), x, rule)

    radius = norms(weight)
    moved = weight - rate * radius * direction / (norms(direction) + _EPS)
    return radius * moved / (norms(moved) + _EPS) - weight
