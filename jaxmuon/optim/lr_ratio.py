"""Per-parameter multipliers of the learning rate."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Inexact, Num, PyTree

from jaxmuon.optim.arrays import Factor, Scalar, Step
from jaxmuon.optim.checks import check_number
from jaxmuon.optim.gradients import none_as_masked
from jaxmuon.optim.options import ByPath, PerParameter, by_path, resolve_argument, resolve_factors
from jaxmuon.optim.paths import leaves_by_path, map_with_path


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """Ratios as a function of the step, which counts from 0 and is traced, so nothing recompiles when they change.

    It can be the whole `lr_ratio`, with `fn` returning any per-parameter option, or one value in it:
    `by_path({"embed/*": Scheduled(lambda step: step >= 1000)})`.

    Example:
        Hold a weight for its first update:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> tx = jaxmuon.muon(0.1, lr_ratio=jaxmuon.Scheduled(lambda step: step >= 1))
        >>> weight, grad = jnp.zeros(()), jnp.ones(())
        >>> state = tx.init(weight)
        >>> for _ in range(2):
        ...     update, state = tx.update(grad, state, weight)
        ...     print(f"{weight + update:.1f}")
        0.0
        -0.1
    """

    fn: Callable[[Step], PerParameter]


def layerwise_decay(decay: Scalar, layers: Sequence[str | tuple[str, int]]) -> ByPath:
    """Ratios that shrink by `decay` with each layer towards the input. The last layer, and all unnamed ones, get 1.

    Args:
        decay: The factor between one layer and the next.
        layers: A glob for each layer, from the input to the output. `(glob, count)` stands for `count` scanned layers,
            on the first axis of the leaves that match.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"embed": jnp.zeros((10, 4)), "blocks": jnp.zeros((2, 4, 4)), "head": jnp.zeros((4, 10))}
        >>> lr_ratio = jaxmuon.layerwise_decay(0.5, ["embed", ("blocks", 2), "head"])
        >>> ratios = jaxmuon.resolve(lr_ratio, params)
        >>> ratios["embed"], ratios["blocks"].tolist(), ratios["head"]
        (0.125, [0.25, 0.5], 1.0)
    """
    check_number("decay", decay)
    if isinstance(layers, str):
        raise ValueError(f"layers must be a list of globs, but is the string {layers!r}.")
    counts = [1 if isinstance(layer, str) else layer[1] for layer in layers]
    layers_above = np.arange(sum(counts))[::-1]
    ratios_by_layer = np.split(float(decay) ** layers_above, np.cumsum(counts)[:-1])
    globs = {}
    for layer, ratios in zip(layers, ratios_by_layer, strict=True):
        if isinstance(layer, str):
            globs[layer] = ratios.item()
        else:
            glob, _ = layer
            globs[glob] = ratios
    return by_path(globs)


def scale_by_lr_ratio(ratios: PerParameter) -> optax.GradientTransformationExtraArgs:
    """Multiplies each update by its parameter's ratio. A ratio of 0 keeps the weight's bits, whatever the update.

    Chain it last: Muon and Adam normalise away any earlier scaling, and weight decay must be scaled too.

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

    def scale(update: Num[Array | np.ndarray | np.number, "*shape"], ratio: Factor) -> Num[Array, "*shape"]:
        return hold_where_zero(ratio, update * ratio).astype(update.dtype)

    def init(params: PyTree) -> optax.ScaleByScheduleState:
        count = jnp.zeros((), jnp.int32)
        resolve_ratios(ratios, params, count)  # So that bad ratios fail here, and not at the first update.
        return optax.ScaleByScheduleState(count)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.ScaleByScheduleState]:
        factors = leaves_by_path(resolve_ratios(ratios, none_as_masked(updates), state.count))
        scaled = map_with_path(lambda path, update: scale(update, factors[path]), updates)
        return scaled, optax.ScaleByScheduleState(optax.safe_increment(state.count))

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
