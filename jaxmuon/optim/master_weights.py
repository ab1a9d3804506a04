"""Float32 copies of half-precision parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree


class MasterWeightsState(NamedTuple):
    """The copies, with `optax.MaskedNode` for parameters that need none, and the wrapped state."""

    masters: optax.Params
    inner_state: optax.OptState


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on float32 copies of half-precision parameters, so that steps below their spacing still add up.

    The updates are float32, and take each parameter to its copy, rounded. Wrap the whole chain in it, and call `init`
    after loading weights: from then on the copies are the truth.
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> MasterWeightsState:
        masters = jax.tree.map(lambda w: _widen(w) if _is_half(w) else optax.MaskedNode(), params)
        return MasterWeightsState(masters, inner.init(_with_masters(params, masters)))

    def update(updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any) -> tuple[optax.Updates, Any]:
        if params is None:
            raise ValueError("master_weights needs the parameters: call update(grads, state, params).")
        grads = jax.tree.map(lambda grad: _widen(grad) if _is_half(grad) else grad, updates)
        steps, inner_state = inner.update(grads, state.inner_state, _with_masters(params, state.masters), **extra_args)
        masters = jax.tree.map(lambda w, m, step: m + step if _is_half(w) else m, params, state.masters, steps)
        updates = jax.tree.map(lambda w, m, step: _step_to(w, m) if _is_half(w) else step, params, masters, steps)
        return updates, MasterWeightsState(masters, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _step_to(weight: Array, master: Array) -> Array:
    # Without the barrier XLA may drop the rounding, as excess precision.
    step = _widen(jax.lax.optimization_barrier(master.astype(weight.dtype))) - _widen(weight)
    return jnp.where(step == 0, -0.0, step)  # Adding +0.0 would flip a frozen weight of -0.0.


def _with_masters(params: PyTree, masters: PyTree) -> PyTree:
    return jax.tree.map(lambda weight, master: master if _is_half(weight) else weight, params, masters)


def _is_half(leaf: Array) -> bool:
    dtype = jax.typeof(leaf).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _widen(leaf: Array) -> Array:
    return jnp.asarray(leaf, jnp.float32)
