"""Steps that keep each matrix on the sphere of its own norm."""

from jaxtyping import Array, Float

from jaxmuon.optim.base.arrays import Leaf
from jaxmuon.optim.base.matrices import matrix_norms
from jaxmuon.optim.base.rules import MatrixRule

_EPS = 1e-12  # Paddle's.


def hyperball_update(weight: Leaf, direction: Leaf, rate: Float[Array, "*#shape"], rule: MatrixRule) -> Leaf:
    """The update that moves each matrix by `rate` times its norm against `direction`, then back to that norm."""
    radius = matrix_norms(weight, rule)
    moved = weight - rate * radius * direction / (matrix_norms(direction, rule) + _EPS)
    projected = radius * moved / (matrix_norms(moved, rule) + _EPS)
    return projected - weight
