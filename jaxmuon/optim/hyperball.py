"""Steps that keep each matrix on the sphere of its own norm."""

import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmuon.optim.matrices import Leaf, map_matrices
from jaxmuon.optim.rules import MatrixRule

_EPS = 1e-12  # Paddle's.


def hyperball_update(weight: Leaf, direction: Leaf, rate: ArrayLike, rule: MatrixRule) -> Leaf:
    """Moves each matrix by `rate` times its norm against `direction`, then scales it back to that norm."""

    def norms(x: Leaf) -> Leaf:
        # Summing first along the axes that are not split leaves little to gather from other devices.
        whole_axes = [axis for axis in rule.axes if not rule.split or axis != rule.split.axis]
        squares = jnp.sum(x * x, whole_axes, keepdims=True)
        return jnp.sqrt(
            map_matrices(lambda m: jnp.broadcast_to(m.sum((-2, -1), keepdims=True), m.shape), squares, rule)
        )

    radius = norms(weight)
    moved = weight - rate * radius * direction / (norms(direction) + _EPS)
    return radius * moved / (norms(moved) + _EPS) - weight
