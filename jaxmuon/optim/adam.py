"""Adam's direction, for the parameters that are not hidden matrices."""

import dataclasses

import jax.numpy as jnp
import optax

from jaxmuon.optim.checks import check_number
from jaxmuon.optim.matrices import Leaf
from jaxmuon.optim.rules import AdamW

_LARGEST_GRAD = 2.0**63  # Its square is still finite in float32.


@dataclasses.dataclass(frozen=True)
class AdamDirection:
    b1: float
    b2: float
    eps: float

    def __post_init__(self) -> None:
        check_number("adam_b1", self.b1, below=1)
        check_number("adam_b2", self.b2, below=1)
        check_number("adam_eps", self.eps, allow_zero=False)

    def average(self, mu: Leaf, grad: Leaf) -> Leaf:
        return self.b1 * mu + (1 - self.b1) * _saturate(grad)

    def average_square(self, nu: Leaf, grad: Leaf) -> Leaf:
        return self.b2 * nu + (1 - self.b2) * _saturate(grad) ** 2

    def __call__(self, mu: Leaf, nu: Leaf, count: Leaf, rule: AdamW) -> Leaf:
        """`count` is the number of gradients in the moments."""
        if not rule.hyperball:  # Paddle leaves the correction out there.
            mu, nu = optax.tree.bias_correction(mu, self.b1, count), optax.tree.bias_correction(nu, self.b2, count)
        return mu / (jnp.sqrt(nu) + self.eps)


def _saturate(grad: Leaf) -> Leaf:
    """A second moment that overflowed would freeze its weight for good, unseen. An infinite gradient still shows."""
    grad = grad.astype(jnp.float32)
    return jnp.where(jnp.isinf(grad), grad, jnp.clip(grad, -_LARGEST_GRAD, _LARGEST_GRAD))
