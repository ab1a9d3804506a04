"""Per-parameter multipliers of the learning rate."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxmuon.optim.checks import check_number
from jaxmuon.optim.options import ByPath, PerParameter, by_path, resolve_argument, resolve_factors


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """Ratios as a function of the step, which counts from 0 and is traced, so nothing recompiles when they change.

    It can be the whole `lr_ratio`, with `fn` returning any per-parameter option, or one value in it:
    `by_path({"embed/*": Scheduled(lambda step: step >= 1000)})`.
    """

    fn: Callable[[Int[Array, ""]], PerParameter]


def layerwise_decay(decay: float, layers: Sequence[str | tuple[str, int]]) -> ByPath:
    """Ratios that shrink by `decay` with each layer towards the input. The last layer, and all unnamed ones, get 1.

    Args:
        decay: The factor between one layer and the next.
        layers: A glob for each layer, from the input to the output. `(glob, count)` stands for `count` scanned layers,
            on the first axis of the leaves that match.
    """
    check_number("decay", decay)
    if isinstance(layers, str):
        raise ValueError(f"layers must be a list of globs, but is the string {layers!r}.")
    depths = [1 if isinstance(layer, str) else layer[1] for layer in layers]
    ratios = np.split(float(decay) ** np.arange(sum(depths))[::-1], np.cumsum(depths)[:-1])
    return by_path(
        dict(
            (layer, ratio.item()) if isinstance(layer, str) else (layer[0], ratio)
            for layer, ratio in zip(layers, ratios, strict=True)
        )
    )


def scale_by_lr_ratio(ratios: PerParameter) -> optax.GradientTransformation:
    """Multiplies each update by its parameter's ratio. A ratio of 0 keeps the weight's bits, whatever the update.

    Chain it last: Muon and Adam normalise away any earlier scaling, and weight decay must be scaled too.

    Args:
        ratios: Per parameter, a number, an array over the parameter's leading axes, or `Scheduled`.
    """

    def scale(update: Float[Array, "*shape"], ratio: ArrayLike) -> Float[Array, "*shape"]:
        return hold_where_zero(ratio, update * ratio).astype(update.dtype)

    def init(params: optax.Params) -> optax.ScaleByScheduleState:
        count = jnp.zeros((), jnp.int32)
        resolve_ratios(ratios, params, count)
        return optax.ScaleByScheduleState(count)

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        scaled = jax.tree.map(scale, updates, resolve_ratios(ratios, updates, state.count))
        return scaled, optax.ScaleByScheduleState(optax.safe_increment(state.count))

    return optax.GradientTransformation(init, update)


def resolve_ratios(ratios: PerParameter, params: PyTree, step: Int[Array, ""]) -> PyTree:
    """The ratios at `step`, as arrays that broadcast against the parameters."""

    def now(option: Any) -> Any:
        return option.fn(step) if isinstance(option, Scheduled) else option

    leaves = jax.tree.map(now, resolve_argument("lr_ratio", now(ratios), params, default=1.0))
    return resolve_factors("lr_ratio", leaves, params)


def hold_where_zero(ratio: ArrayLike, update: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # Multiplying would not do: 0 * NaN is NaN, and adding +0.0 flips a weight of -0.0.
    return jnp.where(ratio == 0, -0.0, update)
