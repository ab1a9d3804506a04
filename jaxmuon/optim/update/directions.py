"""The moments of Muon and of AdamW, and the direction that follows from them. `muon.py` states the formulas."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from jaxmuon.optim.base.arrays import (
    GivenByPath,
    Leaf,
    LeafLike,
    LeavesByPath,
    Scalar,
    Step,
    is_complex,
    squared_magnitude,
    widened,
)
from jaxmuon.optim.base.checks import check_number, checked_decay_rate
from jaxmuon.optim.base.matrices import ShapeFactor
from jaxmuon.optim.base.rules import AdamW, Muon
from jaxmuon.optim.options.from_config import as_scalar, plain
from jaxmuon.optim.update.orthogonalize import Orthogonalizer, checked_orthogonalizer, orthogonalize_leaves

Scaling = Literal["aspect", "spectral", "rms"]

# s(n_in, n_out). These are Paddle's `muon_version` 1, 2 and 3.
_SHAPE_FACTORS = {
    "aspect": lambda n_in, n_out: math.sqrt(max(1, n_out / n_in)),
    "spectral": lambda n_in, n_out: math.sqrt(n_out / n_in),
    "rms": lambda n_in, n_out: math.sqrt(max(n_in, n_out)),
}
_LARGEST_ADAM_GRAD = 2.0**63  # Its square is still finite in float32.


@dataclasses.dataclass(frozen=True)
class MuonDirection:
    """Muon's momentum, and the direction that follows from it."""

    momentum: Any  # A number or a schedule, and after `at_step` a number.
    nesterov: bool
    shape_factor: ShapeFactor
    scale: Scalar
    orthogonalizer: Orthogonalizer

    @classmethod
    def checked(
        cls,
        momentum: Any,
        nesterov: bool,
        scaling: Scaling,
        scale: Any,
        newton_schulz: Any,
    ) -> "MuonDirection":
        momentum = as_scalar("momentum", momentum)
        scale = as_scalar("scale", scale)
        check_number("scale", scale)
        check_number("nesterov", nesterov)
        if scaling not in _SHAPE_FACTORS:
            raise ValueError(f"scaling must be one of {list(_SHAPE_FACTORS)}, but is {scaling!r}.")
        momentum = momentum if callable(momentum) else checked_decay_rate("momentum", momentum)
        return cls(momentum, nesterov, _SHAPE_FACTORS[scaling], scale, checked_orthogonalizer(newton_schulz))

    @property
    def is_symmetric(self) -> bool:
        """Whether a matrix and its transpose get the same step."""
        return self.shape_factor is _SHAPE_FACTORS["rms"]

    def at_step(self, step: Step) -> "MuonDirection":
        """With the momentum of that step in place of a schedule."""
        if not callable(self.momentum):
            return self
        return dataclasses.replace(self, momentum=checked_decay_rate("momentum", self.momentum(step)))

    def first_moment(self, mu: LeafLike, grad: LeafLike) -> LeafLike:
        return self.momentum * _as_for(grad, mu) + (1 - self.momentum) * widened(grad)

    def orthogonalized(
        self,
        mu: GivenByPath,
        grads: Mapping[str, Any],
        rules: Mapping[str, Muon],
        shardings: Mapping[str, NamedSharding | None],
    ) -> LeavesByPath:
        """Nesterov, then `s X` for each path of `rules`, all at once so that their matrices can be batched.

        `mu` already includes `grads`. The caller multiplies by `scale`.
        """
        blends = [self.first_moment(mu[path], grads[path]) if self.nesterov else mu[path] for path in rules]
        layout = tuple(shardings.get(path) for path in rules)
        results = orthogonalize_leaves(blends, tuple(rules.values()), layout, self.orthogonalizer, self.shape_factor)
        return dict(zip(rules, results, strict=True))


@dataclasses.dataclass(frozen=True)
class AdamDirection:
    """Adam's two moments, and the direction that follows from them."""

    b1: Scalar
    b2: Scalar
    eps: Scalar

    @classmethod
    def checked(cls, b1: Any, b2: Any, eps: Any) -> "AdamDirection":
        b1, b2, eps = plain([b1, b2, eps])
        check_number("adam_eps", eps, allow_zero=False)
        return cls(checked_decay_rate("adam_b1", b1), checked_decay_rate("adam_b2", b2), eps)

    def first_moment(self, mu: LeafLike, grad: Leaf) -> LeafLike:
        return self.b1 * _as_for(grad, mu) + (1 - self.b1) * _saturate(grad)

    def second_moment(self, nu: LeafLike, grad: Leaf) -> LeafLike:
        return self.b2 * nu + (1 - self.b2) * squared_magnitude(_saturate(grad))

    def for_leaf(self, mu: Leaf, nu: Leaf, count: Float[Array, "*#shape"], rule: AdamW) -> Leaf:
        """`count` is the number of gradients in the moments."""
        if not rule.hyperball:  # Paddle leaves the correction out there.
            mu = optax.tree.bias_correction(mu, self.b1, count)
            nu = optax.tree.bias_correction(nu, self.b2, count)
        return mu / (jnp.sqrt(nu) + self.eps)


def _as_for(grad: LeafLike, mu: LeafLike) -> LeafLike:
    """A stored moment, in the dtype of this gradient's arithmetic."""
    return widened(mu if is_complex(grad) else jnp.real(mu))


def _saturate(grad: Leaf) -> Leaf:
    """Clips a finite gradient so that its square is finite too.

    A second moment that overflowed would silently freeze its weight for good. An infinite gradient is left to show.
    """
    grad = widened(grad)
    if is_complex(grad):
        return jax.lax.complex(_saturate(grad.real), _saturate(grad.imag))
    return jnp.where(jnp.isinf(grad), grad, jnp.clip(grad, -_LARGEST_ADAM_GRAD, _LARGEST_ADAM_GRAD))
