"""Direct preference optimisation (DPO, Rafailov et al., arXiv 2305.18290).

Both sides of a pair lie in one row: segment 2k is the chosen sequence, and segment 2k + 1 the rejected one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.batch import Batch, LossWeights, with_mean_one
from jaxmuon.models.decoder.objective import MtpBatch, NextToken, Scalar
from jaxmuon.models.layers.factory import Hidden
from jaxmuon.models.layers.vocabulary import Embedding, Head, token_log_probs, token_loss
from jaxmuon.models.ops.stripes import sum_over_stripes

__all__ = ["SEQUENCE_LOG_PROBS"]

SEQUENCE_LOG_PROBS = "sequence_log_probs"
"""Sown for the whole batch, in the form of `Batch.reference`, with zeros in the rows of other microbatches."""

BySide = Float[Array, "batch pairs 2"]


class PairBatch(NamedTuple):
    """What DPO needs beside the tokens. Like loss weights, the `weights` give a mean over the whole batch's pairs.

    Attributes:
        reference: The log-probability of each reply under the reference model.
        weights: Each pair's, which is 0 where a row has no such pair.
        chosen_weights: The loss weights of the chosen replies' tokens alone.
        rows: Each row's place in the whole batch, one-hot.
    """

    reference: BySide
    weights: Float[Array, "batch pairs"]
    chosen_weights: LossWeights
    rows: Float[Array, "batch whole_batch"]


class Preference(NamedTuple):
    """The mean over pairs of -log sigmoid(margin), where a reward is `beta` times a reply's gain in log-probability."""

    beta: float

    def prepare(self, batch: Batch) -> MtpBatch:
        documents: Any = batch.documents
        is_reply = (batch.weights > 0).astype(jnp.float32)
        is_pair = _by_side(_sum_by_segment(is_reply, documents.segment_ids, is_reply.shape[1]))[..., 0] > 0
        pairs = PairBatch(
            reference=_by_side(batch.reference),
            weights=len(is_pair) * is_pair / jnp.maximum(is_pair.sum(), 1),
            chosen_weights=with_mean_one(is_reply * (documents.segment_ids % 2 == 0)),
            rows=jnp.eye(len(is_pair)),
        )
        return NextToken(0, 0).prepare(batch._replace(weights=is_reply))._replace(further=pairs)

    def loss(
        self, hidden: Hidden, head: Head | Embedding, batch: MtpBatch, depth: Int[Array, ""]
    ) -> tuple[Scalar, dict[str, Array]]:
        """The loss depends on the logits only through each reply's log-probability, which is a sum over its tokens.

        So its gradient is that of a cross-entropy in which a token is weighted by the slope at its reply, and the
        fused op that never stores logits serves here too.
        """
        pairs: PairBatch = batch.further
        documents: Any = batch.documents
        axes = head.axes
        targets, is_reply, segments, chosen_weights = axes.own_stripe(
            (batch.targets, batch.weights[:, 0], documents.segment_ids, pairs.chosen_weights)
        )
        by_token = token_log_probs(head, hidden, targets)
        by_sequence = _sum_by_segment(jnp.where(is_reply, by_token, 0), segments, batch.targets.shape[1])
        by_sequence = sum_over_stripes(by_sequence, axes.context)
        (loss, terms), slopes = jax.value_and_grad(self._of_sequences, has_aux=True)(by_sequence, pairs)

        stripes = axes.context.size if axes.context else 1  # The pipeline takes the mean over those, and not the sum.
        weights = -stripes * is_reply * jnp.take_along_axis(slopes, jnp.maximum(segments, 0), axis=1)
        weighted = token_loss(head, hidden, targets, weights).total
        terms["lm_loss"] = -jnp.mean(chosen_weights * by_token)
        terms[SEQUENCE_LOG_PROBS] = jnp.matmul(pairs.rows.T, by_sequence, precision="highest")
        return loss + (weighted - jax.lax.stop_gradient(weighted)), terms

    def _of_sequences(self, log_probs: Float[Array, "batch seq"], pairs: PairBatch) -> tuple[Scalar, dict[str, Array]]:
        chosen, rejected = jnp.unstack(self.beta * (_by_side(log_probs) - pairs.reference), axis=-1)
        margin = chosen - rejected
        by_pair = {
            "dpo_loss": -jax.nn.log_sigmoid(margin),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "reward_margin": margin,
            "reward_accuracy": margin > 0,
        }
        terms = {name: jnp.sum(pairs.weights * values, axis=1).mean() for name, values in by_pair.items()}
        return terms["dpo_loss"], terms


def _sum_by_segment(
    values: Float[Array, "batch stripe"], segments: Int[Array, "batch stripe"], count: int
) -> Float[Array, "batch count"]:
    """Padding, whose segment is -1, adds to none."""
    return jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=count))(values, segments)


def _by_side(by_sequence: Any) -> BySide:
    pairs = by_sequence.shape[1] // 2
    return by_sequence[:, : 2 * pairs].reshape(-1, pairs, 2)
