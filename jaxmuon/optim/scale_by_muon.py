"""Muon's direction alone, as a link for `optax.chain`."""

from typing import Any, NamedTuple

import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from jaxmuon.optim.base.arrays import ArrayOrShape
from jaxmuon.optim.base.boxes import DeclaredAxes
from jaxmuon.optim.base.checks import checked_moment_dtype
from jaxmuon.optim.base.gradients import none_as_masked
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path, replace_leaves
from jaxmuon.optim.base.rules import Muon
from jaxmuon.optim.base.sharding import constrain, moment_zeros
from jaxmuon.optim.newton_schulz.settings import DEFAULT_NEWTON_SCHULZ
from jaxmuon.optim.options.arguments import PerParameter
from jaxmuon.optim.options.from_config import Number
from jaxmuon.optim.options.leaf_options import resolve_rules, resolve_shardings
from jaxmuon.optim.update.directions import MuonDirection, Scaling
from jaxmuon.optim.update.orthogonalize import OrthogonalizerLike
from jaxmuon.optim.update.state import stored_moment

_LAST_TWO_AXES = Muon()


class ScaleByMuonState(NamedTuple):
    """The momentum of each parameter."""

    mu: optax.Updates


def scale_by_muon(
    *,
    rules: PerParameter = _LAST_TWO_AXES,
    momentum: Number = 0.95,
    nesterov: bool = True,
    scaling: Scaling = "aspect",
    scale: Number = 0.2,
    newton_schulz: OrthogonalizerLike = DEFAULT_NEWTON_SCHULZ,
    mu_dtype: DTypeLike | None = None,
    shardings: PerParameter = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces each gradient with Muon's float32 direction, before the learning rate and its sign.

    The arguments are those of `muon`, except that `momentum` is a number, and every rule must be a `Muon` without
    `hyperball` or `normuon`.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxmuon
        >>> tx = optax.chain(jaxmuon.scale_by_muon(), optax.scale_by_learning_rate(0.1))
        >>> weight, grad = jnp.zeros((2, 2)), jnp.eye(2)
        >>> update, state = tx.update(grad, tx.init(weight))
        >>> print(update.diagonal().round(3))
        [-0.022 -0.022]
    """
    direction = MuonDirection.checked(momentum, nesterov, scaling, scale, newton_schulz)
    if callable(direction.momentum):
        raise ValueError("scale_by_muon counts no steps: schedule momentum in jaxmuon.muon, or by inject_hyperparams.")
    dtype = checked_moment_dtype(mu_dtype)
    declared = DeclaredAxes()

    def resolved_rules(params: PyTree) -> dict[str, Muon]:
        resolved = leaves_by_path(resolve_rules(rules, params, _LAST_TWO_AXES, declared, direction.is_symmetric))
        for path, rule in resolved.items():
            if not isinstance(rule, Muon) or rule.hyperball or rule.normuon:
                raise ValueError(f"rules of {path} is {rule}, which needs jaxmuon.muon and not scale_by_muon.")
        return resolved

    def init(params: PyTree) -> ScaleByMuonState:
        declared.remember(params)
        resolved_rules(params)  # So that a bad rule fails here, and not at the first update.
        layout = leaves_by_path(resolve_shardings(shardings, params))

        def zeros(path: str, weight: ArrayOrShape) -> Array:
            return constrain(stored_moment(moment_zeros(weight), dtype), layout.get(path))

        return ScaleByMuonState(map_with_path(zeros, params))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ScaleByMuonState]:
        grads = leaves_by_path(updates)
        old_mu = leaves_by_path(state.mu)
        given = none_as_masked(updates)
        unknown = grads.keys() - old_mu.keys()
        if unknown:
            raise ValueError(f"There is a gradient for {min(unknown)}, which the state has no momentum for.")
        layout = leaves_by_path(resolve_shardings(shardings, given))
        mu = {path: constrain(direction.first_moment(old_mu[path], g), layout.get(path)) for path, g in grads.items()}
        results = direction.orthogonalized(mu, grads, resolved_rules(given), layout)
        steps = replace_leaves(updates, {path: direction.scale * x for path, x in results.items()})
        return steps, ScaleByMuonState(
            replace_leaves(state.mu, {path: stored_moment(x, dtype) for path, x in mu.items()})
        )

    return optax.GradientTransformationExtraArgs(init, update)
