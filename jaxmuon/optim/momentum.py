"""Muon's direction: momentum, orthogonalised and scaled by the matrix's shape."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxmuon.optim.checks import check_range
from jaxmuon.optim.newton_schulz import DEFAULT_NEWTON_SCHULZ, NewtonSchulz, orthogonalize
from jaxmuon.optim.options import PerParameter, resolve_argument
from jaxmuon.optim.paths import leaves_by_path
from jaxmuon.optim.rules import Muon, map_matrices

Scaling = Literal["aspect", "spectral", "rms"]

_SQUARED_SCALES = {
    "aspect": lambda n_in, n_out: max(1, n_out / n_in),
    "spectral": lambda n_in, n_out: n_out / n_in,
    "rms": max,
}
_LAST_TWO_AXES = Muon()


class ScaleByMuonState(NamedTuple):
    """The float32 momentum of each parameter."""

    momentum: optax.Updates


def scale_by_muon(
    *,
    rules: PerParameter = _LAST_TWO_AXES,
    momentum: float = 0.95,
    nesterov: bool = True,
    scaling: Scaling = "aspect",
    scale: float = 0.2,
    newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ,
) -> optax.GradientTransformation:
    """Replaces each gradient with Muon's direction, before the learning rate and its sign.

    The arguments are those of `muon`, except that every rule must be a `Muon`.
    """
    check_range("momentum", momentum, below=1)
    check_range("scale", scale)
    if scaling not in _SQUARED_SCALES:
        raise ValueError(f"scaling must be one of {[*_SQUARED_SCALES]}, but is {scaling!r}.")

    def blend(average: Float[Array, "*shape"], grad: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return momentum * average + (1 - momentum) * grad.astype(jnp.float32)

    def direction(x: Float[Array, "*batch n_in n_out"]) -> Float[Array, "*batch n_in n_out"]:
        return orthogonalize(x, newton_schulz) * (scale * math.sqrt(_SQUARED_SCALES[scaling](*x.shape[-2:])))

    def init(params: optax.Params) -> ScaleByMuonState:
        for path, rule in leaves_by_path(resolve_argument("rules", rules, params, _LAST_TWO_AXES)).items():
            if not isinstance(rule, Muon):
                raise ValueError(f"scale_by_muon takes only Muon rules, but {path} has {rule!r}.")
        return ScaleByMuonState(optax.tree.zeros_like(params, dtype=jnp.float32))

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, ScaleByMuonState]:
        averages = jax.tree.map(blend, state.momentum, updates)
        ahead = jax.tree.map(blend, averages, updates) if nesterov else averages
        leaf_rules = resolve_argument("rules", rules, updates, _LAST_TWO_AXES)
        directions = jax.tree.map(lambda x, rule: map_matrices(direction, x, rule), ahead, leaf_rules)
        return directions, ScaleByMuonState(averages)

    return optax.GradientTransformation(init, update)
