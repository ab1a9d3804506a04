"""Muon's direction: momentum, orthogonalised and scaled by the matrix's shape."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from jaxmuon.optim.checks import check_number
from jaxmuon.optim.matrices import Leaf, map_matrices
from jaxmuon.optim.newton_schulz import DEFAULT_NEWTON_SCHULZ, NewtonSchulz, orthogonalize
from jaxmuon.optim.options import PerParameter
from jaxmuon.optim.paths import leaves_by_path
from jaxmuon.optim.plans import resolve_rules
from jaxmuon.optim.rules import Muon
from jaxmuon.optim.sharding import float32_zeros_like

Scaling = Literal["aspect", "spectral", "rms"]

_SQUARED_SCALES = {
    "aspect": lambda n_in, n_out: max(1, n_out / n_in),
    "spectral": lambda n_in, n_out: n_out / n_in,
    "rms": max,
}
_LAST_TWO_AXES = Muon()


@dataclasses.dataclass(frozen=True)
class MuonDirection:
    momentum: float
    nesterov: bool
    scaling: Scaling
    scale: float
    newton_schulz: NewtonSchulz

    def __post_init__(self) -> None:
        check_number("momentum", self.momentum, below=1)
        check_number("scale", self.scale)
        if self.scaling not in _SQUARED_SCALES:
            raise ValueError(f"scaling must be one of {[*_SQUARED_SCALES]}, but is {self.scaling!r}.")
        if not isinstance(self.newton_schulz, NewtonSchulz):
            raise ValueError(f"newton_schulz must be a NewtonSchulz(...), but is {self.newton_schulz!r}.")

    def average(self, mu: Leaf, grad: Leaf) -> Leaf:
        return self.momentum * mu + (1 - self.momentum) * grad.astype(jnp.float32)

    def __call__(self, mu: Leaf, grad: Leaf, rule: Muon) -> Leaf:
        """`mu` already includes `grad`."""
        ahead = self.average(mu, grad) if self.nesterov else mu
        return self.scale * map_matrices(self._orthogonalize, ahead, rule) if mu.size else mu

    def _orthogonalize(self, x: Float[Array, "*batch n_in n_out"]) -> Float[Array, "*batch n_in n_out"]:
        return orthogonalize(x, self.newton_schulz) * math.sqrt(_SQUARED_SCALES[self.scaling](*x.shape[-2:]))


class ScaleByMuonState(NamedTuple):
    """The float32 momentum of each parameter."""

    mu: optax.Updates


def scale_by_muon(
    *,
    rules: PerParameter = _LAST_TWO_AXES,
    momentum: float = 0.95,
    nesterov: bool = True,
    scaling: Scaling = "aspect",
    scale: float = 0.2,
    newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ,
) -> optax.GradientTransformation:
    """Replaces each gradient with Muon's float32 direction, before the learning rate and its sign.

    The arguments are those of `muon`, except that every rule must be a `Muon` without `hyperball`.
    """
    direction = MuonDirection(momentum, nesterov, scaling, scale, newton_schulz)

    def muon_rules(params: optax.Params) -> PyTree:
        resolved = resolve_rules(rules, params, _LAST_TWO_AXES)
        for path, rule in leaves_by_path(resolved).items():
            if not isinstance(rule, Muon) or rule.hyperball:
                raise ValueError(f"rules of {path} is {rule}, which needs jaxmuon.muon and not scale_by_muon.")
        return resolved

    def init(params: optax.Params) -> ScaleByMuonState:
        muon_rules(params)
        return ScaleByMuonState(jax.tree.map(float32_zeros_like, params))

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, ScaleByMuonState]:
        mu = jax.tree.map(direction.average, state.mu, updates)
        return jax.tree.map(direction, mu, updates, muon_rules(updates)), ScaleByMuonState(mu)

    return optax.GradientTransformation(init, update)
