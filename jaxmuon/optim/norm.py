"""The global norm of a gradient tree, in which each weight counts once, and clipping by it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxmuon.optim.checks import check_number
from jaxmuon.optim.options import PerParameter, resolve_factors
from jaxmuon.optim.sharding import varying_axes
from jaxmuon.optim.ties import Ties, deduplicate

_SHRINK = 2.0**-80  # Exact, and small enough that the squares of any float32 values then have a finite sum.


def global_norm(grads: optax.Updates, ties: Ties | None = None, *, mask: PerParameter = True) -> Float[Array, ""]:
    """Returns the L2 norm over all weights, each counted once, summed in float32.

    Inside `shard_map`, a leaf is summed over the mesh axes along which it varies, and every device gets the result.

    Args:
        grads: The gradients.
        ties: The leaves that are copies of one weight. Their shares are summed before they are squared.
        mask: Per parameter, false or 0 to leave it out. An `lr_ratio` therefore leaves out what it freezes.
    """
    wide = jax.tree.map(_widen, grads)
    weights = wide if ties is None else deduplicate(wide, ties)
    masks = resolve_factors("mask", mask, weights)
    counted = jax.tree.leaves(jax.tree.map(lambda leaf, counts: jnp.where(counts, jnp.abs(leaf), 0), weights, masks))
    plain, shrunk = _sum_of_squares(counted), _sum_of_squares([leaf * _SHRINK for leaf in counted])
    # Choosing before the root keeps the derivative finite, since `shrunk` is usually 0.
    return jnp.sqrt(jnp.where(jnp.isinf(plain), shrunk, plain)) / jnp.where(jnp.isinf(plain), _SHRINK, 1)


def clip_by_global_norm(
    max_norm: float, ties: Ties | None = None, *, mask: PerParameter = True
) -> optax.GradientTransformation:
    """Multiplies every gradient by `max_norm / max(global_norm(grads, ties, mask=mask), max_norm)`."""
    check_number("max_norm", max_norm, allow_zero=False)

    def init(params: optax.Params) -> optax.EmptyState:
        if jax.tree.leaves(params):  # `optax.tree_map_params` calls this on a placeholder.
            jax.eval_shape(lambda grads: global_norm(grads, ties, mask=mask), params)  # Checks the paths.
        return optax.EmptyState()

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        factor = max_norm / jnp.maximum(global_norm(updates, ties, mask=mask), max_norm)
        return jax.tree.map(lambda g: (g * factor).astype(jnp.result_type(g)) if _is_inexact(g) else g, updates), state

    return optax.GradientTransformation(init, update)


def _sum_of_squares(leaves: list[Array]) -> Float[Array, ""]:
    by_axes: dict[tuple[str, ...], Array] = {}
    for leaf in leaves:
        axes = varying_axes(leaf)
        by_axes[axes] = by_axes.get(axes, 0) + jnp.sum(leaf**2)
    return jnp.asarray(sum(jax.lax.psum(total, axes) for axes, total in by_axes.items()), jnp.float32)


def _widen(leaf: Any) -> Array:
    dtype = jax.typeof(leaf).dtype
    if dtype == jax.dtypes.float0:  # The gradient of an integer parameter.
        return jnp.zeros(leaf.shape)
    return jnp.asarray(leaf, jnp.promote_types(dtype, jnp.float32))


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
