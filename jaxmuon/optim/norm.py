"""The global norm of a gradient tree, and clipping by it."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxmuon.optim.checks import check_range


def global_norm(grads: optax.Updates) -> Float[Array, ""]:
    """Returns the L2 norm of all leaves together, summed in float32.

    Each leaf counts once. A shared NNX `Param` and a weight tied across a `Pipeline` are one leaf.
    """
    squares = [jnp.sum(jnp.square(jnp.abs(leaf).astype(jnp.float32))) for leaf in jax.tree.leaves(grads)]
    return jnp.sqrt(sum(squares, jnp.float32(0)))


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Multiplies all gradients by `max_norm / max(global_norm(grads), max_norm)`."""
    check_range("max_norm", max_norm, allow_zero=False)

    def clip(grads: optax.Updates, params: optax.Params | None) -> optax.Updates:
        factor = max_norm / jnp.maximum(global_norm(grads), max_norm)
        return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads)

    return optax.stateless(clip)
