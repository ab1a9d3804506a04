"""Per-parameter multipliers of the learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxmuon.optim.checks import check_range
from jaxmuon.optim.options import PerParameter, over_leading_axes, resolve_argument
from jaxmuon.optim.paths import map_with_path


def scale_by_lr_ratio(ratios: PerParameter) -> optax.GradientTransformation:
    """Multiplies each update by its parameter's ratio. A ratio of 0 keeps the weight's bits, whatever the update.

    Chain it last: Muon and Adam normalise away any earlier scaling, and weight decay must be scaled too.

    Args:
        ratios: Per parameter, a number or an array over the parameter's leading axes.
    """

    def init(params: optax.Params) -> optax.EmptyState:
        resolve_factors("lr_ratio", ratios, params)
        return optax.EmptyState()

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        return jax.tree.map(apply_ratio, updates, resolve_factors("lr_ratio", ratios, updates)), state

    return optax.GradientTransformation(init, update)


def apply_ratio(update: Float[Array, "*shape"], ratio: ArrayLike) -> Float[Array, "*shape"]:
    # 0 * NaN is NaN, and adding +0.0 would flip a weight of -0.0.
    return jnp.where(ratio == 0, -0.0, update * ratio)


def resolve_factors(name: str, factors: PerParameter, params: PyTree) -> PyTree:
    """Checks a per-parameter ratio or mask, and returns arrays that broadcast against the parameters."""

    def checked(path: str, param: Any, factor: Any) -> jax.Array:
        check_range(f"{name} of {path}", factor)
        return over_leading_axes(f"{name} of {path}", factor, jnp.shape(param))

    return map_with_path(checked, params, resolve_argument(name, factors, params, default=1.0))
