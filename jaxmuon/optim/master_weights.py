"""Float32 copies of half-precision parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Float32, PyTree

from jaxmuon.optim.base.boxes import with_nnx_placeholders
from jaxmuon.optim.base.paths import leaves_by_path, replace_leaves
from jaxmuon.optim.base.rounding import is_half, rounded_like, update_towards


class MasterWeightsState(NamedTuple):
    """The copies, with `optax.MaskedNode` for parameters that need none, and the wrapped state."""

    masters: optax.Params
    inner_state: optax.OptState


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on float32 copies of half-precision parameters, so that steps below their spacing still add up.

    This is the optimizer's half of mixed precision. The updates are float32, and take each parameter to its copy,
    rounded. Wrap the whole chain in it. Where a parameter was changed outside it, as by loading weights, its copy
    follows.

    Example:
        A step too small for bfloat16 is kept in the copy:

        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxmuon
        >>> weight = grad = jnp.ones((), jnp.bfloat16)
        >>> tx = jaxmuon.master_weights(optax.sgd(0.001))
        >>> update, state = tx.update(grad, tx.init(weight), weight)
        >>> float(optax.apply_updates(weight, update)), round(float(state.masters), 3)
        (1.0, 0.999)
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: PyTree) -> MasterWeightsState:
        masters = jax.tree.map(lambda weight: _to_float32(weight) if is_half(weight) else optax.MaskedNode(), params)
        inner_state = inner.init(replace_leaves(params, leaves_by_path(masters)))
        return MasterWeightsState(with_nnx_placeholders(masters), inner_state)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, MasterWeightsState]:
        if params is None:
            raise ValueError("master_weights needs the parameters: call update(grads, state, params).")
        grads = jax.tree.map(lambda grad: _to_float32(grad) if is_half(grad) else grad, updates)
        weights = leaves_by_path(params)
        masters = leaves_by_path(state.masters)
        trained = [path for path in leaves_by_path(updates) if path in weights]  # The others' gradients are None.
        changed = [path for path in trained if is_half(weights[path]) != (path in masters)]
        if changed:
            raise ValueError(f"{changed[0]} has changed its precision since master_weights' init. Call init again.")
        masters |= {path: _in_step_with(weights[path], masters[path]) for path in trained if path in masters}
        steps, inner_state = inner.update(grads, state.inner_state, replace_leaves(params, masters), **extra_args)
        moved = {path: masters[path] + step for path, step in leaves_by_path(steps).items() if path in masters}
        steps = replace_leaves(steps, {path: _follow_master(weights[path], master) for path, master in moved.items()})
        return steps, MasterWeightsState(replace_leaves(state.masters, moved), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _follow_master(weight: Float[ArrayLike, "*shape"], master: PyTree) -> Float32[Array, "*shape"]:
    """The update that takes a weight to its copy, rounded."""
    return update_towards(rounded_like(jnp.asarray(master), weight), weight)


def _in_step_with(weight: Float[ArrayLike, "*shape"], master: PyTree) -> Float32[Array, "*shape"]:
    """The copy, but for the entries that no longer round to the weight's."""
    return jnp.where(rounded_like(jnp.asarray(master), weight) == weight, master, _to_float32(weight))


def _to_float32(leaf: Float[ArrayLike, "*shape"]) -> Float32[Array, "*shape"]:
    return jnp.asarray(leaf, jnp.float32)
