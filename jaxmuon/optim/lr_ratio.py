"""Per-parameter multipliers of the learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Inexact, PyTree

from jaxmuon.optim.base.arrays import Factor, Step
from jaxmuon.optim.base.gradients import none_as_masked
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path
from jaxmuon.optim.base.rounding import is_half, round_at_random
from jaxmuon.optim.base.sharding import zero_count
from jaxmuon.optim.options.arguments import PerParameter, resolve_argument, resolve_factors
from jaxmuon.optim.options.deferred import Scheduled
from jaxmuon.optim.options.from_config import as_option


def scale_by_lr_ratio(ratios: PerParameter) -> optax.GradientTransformationExtraArgs:
    """Multiplies each update by its parameter's ratio. A ratio of 0 keeps the weight's bits, whatever the update.

    Chain it last: Muon and Adam normalise away any earlier scaling, and weight decay must be scaled too. Given
    parameters in half precision, it rounds their updates at random, as `muon` does.

    Args:
        ratios: Per parameter, a number, an array over the parameter's leading axes, or `Scheduled`.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxmuon
        >>> tx = optax.chain(optax.sgd(1.0), jaxmuon.scale_by_lr_ratio({"body": 0.5, "head": 1.0}))
        >>> grads = {"body": jnp.ones(2), "head": jnp.ones(2)}
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> updates["body"].tolist(), updates["head"].tolist()
        ([-0.5, -0.5], [-1.0, -1.0])
    """
    ratios = as_option("lr_ratio", ratios)

    def init(params: PyTree) -> optax.ScaleByScheduleState:
        count = zero_count(params)
        resolve_ratios(ratios, params, count)  # So that bad ratios fail here, and not at the first update.
        return optax.ScaleByScheduleState(count)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.ScaleByScheduleState]:
        factors = leaves_by_path(resolve_ratios(ratios, none_as_masked(updates), state.count))
        weights = leaves_by_path(params)

        def scale(path: str, update: Any) -> Array:
            step = hold_where_zero(factors[path], update * factors[path])
            if path in weights and is_half(weights[path]):
                step = round_at_random(step, weights[path], state.count, f"lr_ratio/{path}")
            return step.astype(update.dtype)

        return map_with_path(scale, updates), optax.ScaleByScheduleState(optax.safe_increment(state.count))

    return optax.GradientTransformationExtraArgs(init, update)


def resolve_ratios(ratios: PerParameter, params: PyTree, step: Step) -> PyTree:
    """The ratios at `step`, as arrays that broadcast against the parameters."""

    def at_step(option: PerParameter) -> PerParameter:
        return option.fn(step) if isinstance(option, Scheduled) else option

    # `Scheduled` may be the whole option, or any value in it.
    per_leaf = resolve_argument("lr_ratio", at_step(ratios), params, default=1.0)
    return resolve_factors("lr_ratio", jax.tree.map(at_step, per_leaf), params)


def hold_where_zero(ratio: Factor, update: Inexact[ArrayLike, "*shape"]) -> Inexact[Array, "*shape"]:
    """Where `ratio` is 0, replaces `update` with one that leaves every bit of the weight."""
    # Multiplying would not do: 0 * NaN is NaN, and adding +0.0 flips a weight of -0.0.
    return jnp.where(ratio == 0, -0.0, update)
