"""What a model is trained on."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.attention.causal import Documents

__all__ = ["Batch", "Documents", "with_mean_one"]

Tokens = Int[Array, "batch seq"]
LossWeights = Float[Array, "batch seq"]


class Batch(NamedTuple):
    """The rows of a microbatch, which every pipeline layer is given.

    Attributes:
        tokens: The model's input.
        targets: The token that follows each one.
        weights: How much each target counts. Their mean over the whole batch is 1, so `mean(weights * losses)` adds up
            to the same weighted mean however the batch is cut among microbatches and devices.
        documents: The `positions` and `segment_ids` of packed documents, or None if each row is one sequence.
        reference: For pairs, the reference model's log-probability of each reply, at the index of its segment.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxmuon.models import Batch
        >>> batch = Batch(tokens=jnp.array([[5, 6]]), targets=jnp.array([[6, 7]]), weights=jnp.array([[0.0, 2.0]]))
        >>> float(jnp.mean(batch.weights * jnp.array([[9.0, 3.0]])))
        3.0
    """

    tokens: Tokens
    targets: Tokens
    weights: LossWeights
    documents: Documents | None = None
    reference: Float[Array, "batch seq"] | None = None


def with_mean_one(weights: LossWeights) -> LossWeights:
    """Scales the weights of a whole batch. If all are 0, they stay so."""
    mean = weights.mean()
    return weights / jnp.where(mean > 0, mean, 1)
