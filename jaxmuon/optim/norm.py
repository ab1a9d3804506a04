"""The global norm of a gradient tree, in which each weight counts once, and clipping by it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Inexact, PyTree, Shaped

from jaxmuon.optim.base.arrays import Factor, Leaf, Leaves
from jaxmuon.optim.base.checks import check_number
from jaxmuon.optim.base.gradients import none_as_masked
from jaxmuon.optim.base.sharding import varying_axes
from jaxmuon.optim.options.arguments import PerParameter, resolve_factors
from jaxmuon.optim.options.from_config import Number, plain
from jaxmuon.optim.ties import Ties, copies_of, deduplicate

_SHRINK = 2.0**-80  # Exact, and small enough that the squares of any float32 values then have a finite sum.


def global_norm(grads: PyTree, ties: Ties | None = None, *, mask: PerParameter = True) -> Float[Array, ""]:
    """Returns the L2 norm over all weights, each counted once, summed in float32.

    Inside `shard_map`, a leaf is summed over the mesh axes along which it varies, and every device gets the result.

    Args:
        grads: The gradients.
        ties: The leaves that are copies of one weight. Their shares are summed before they are squared.
        mask: Per parameter, false or 0 to leave it out. An `lr_ratio` therefore leaves out what it freezes.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> grads = {"embed": jnp.array([3.0, 0.0]), "head": jnp.array([1.0, 3.0])}
        >>> print(f"{jaxmuon.global_norm(grads):.2f}")
        4.36
        >>> print(f"{jaxmuon.global_norm(grads, jaxmuon.Ties([['embed', 'head']])):.2f}")  # Of the sum, [4, 3].
        5.00
    """
    grads = jax.tree.map(_at_least_float32, grads)
    if ties is not None:
        grads = deduplicate(grads, ties)
    grads = none_as_masked(grads, except_at=copies_of(ties) if ties else ())
    masks = resolve_factors("mask", mask, grads)
    magnitudes = jax.tree.leaves(jax.tree.map(_masked_magnitude, grads, masks))

    # The squares may overflow although the norm would not, so they are also summed at a smaller scale.
    total = _sum_of_squares(magnitudes)
    shrunk_total = _sum_of_squares([leaf * _SHRINK for leaf in magnitudes])
    # Choosing before the root keeps the derivative finite, since `shrunk_total` is usually 0.
    root = jnp.sqrt(jnp.where(jnp.isinf(total), shrunk_total, total))
    return root / jnp.where(jnp.isinf(total), _SHRINK, 1)


def clip_by_global_norm(
    max_norm: Number, ties: Ties | None = None, *, mask: PerParameter = True
) -> optax.GradientTransformationExtraArgs:
    """Multiplies every gradient by `max_norm / max(global_norm(grads, ties, mask=mask), max_norm)`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> grads = {"w": jnp.array([3.0, 4.0])}
        >>> tx = jaxmuon.clip_by_global_norm(2.5)
        >>> clipped, state = tx.update(grads, tx.init(grads))
        >>> print(clipped["w"].round(2))
        [1.5 2. ]
    """
    limit = plain(max_norm)
    check_number("max_norm", limit, allow_zero=False)

    def init(params: PyTree) -> optax.EmptyState:
        if jax.tree.leaves(params):  # `optax.tree_map_params` calls this on a placeholder.
            jax.eval_shape(lambda grads: global_norm(grads, ties, mask=mask), params)  # Checks the paths.
        return optax.EmptyState()

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> tuple[PyTree, PyTree]:
        norm = global_norm(updates, ties, mask=mask)
        factor = jnp.asarray(limit / jnp.maximum(norm, limit))
        return jax.tree.map(lambda grad: _scale(grad, factor), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _sum_of_squares(leaves: Leaves) -> Float[Array, ""]:
    """Leaves that vary along the same mesh axes share one all-reduce."""
    totals_by_axes: dict[tuple[str, ...], Array] = {}
    for leaf in leaves:
        axes = varying_axes(leaf)
        totals_by_axes[axes] = totals_by_axes.get(axes, 0) + jnp.sum(leaf**2)
    return jnp.asarray(sum(jax.lax.psum(total, axes) for axes, total in totals_by_axes.items()), jnp.float32)


def _at_least_float32(grad: Shaped[ArrayLike, "*shape"]) -> Inexact[Array, "*shape"]:
    dtype = jax.typeof(grad).dtype
    if dtype == jax.dtypes.float0:  # The gradient of an integer parameter.
        return jnp.zeros(jnp.shape(grad))
    return jnp.asarray(grad, jnp.promote_types(dtype, jnp.float32))


def _masked_magnitude(grad: Inexact[Array, "*shape"], mask: Factor) -> Leaf:
    return jnp.where(mask, jnp.abs(grad), 0)


def _scale(grad: Shaped[ArrayLike, "*shape"], factor: Float[Array, ""]) -> Shaped[ArrayLike, "*shape"]:
    if not jnp.issubdtype(jax.typeof(grad).dtype, jnp.inexact):
        return grad
    return (grad * factor).astype(jnp.result_type(grad))
