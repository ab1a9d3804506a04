"""GLM-5's training loss as a chain of pipeline layers, each under the model's own path.

Every term is added to the loss that travels with the activations, and is sown for the metrics. Logits never leave the
layer that makes them.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmuon.models.glm5 import Block, Glm5, MtpProjection
from jaxmuon.models.parts import Embedding, Head, Hidden, RMSNorm
from jaxmuon.training.config import LossConfig
from pipeline import Shared

Samples = Int[Array, "batch seq+1"]


class Carry(NamedTuple):
    tokens: Samples
    hidden: Hidden
    loss: Float[Array, ""]


Branch = tuple[Carry, Hidden]
"""A carry whose hidden state must survive, and a further input for the next layer."""


def layer_groups(model: Glm5, weights: LossConfig) -> list[dict[str, Shared]]:
    """One group per transformer layer, with the light layers that belong on its stage."""
    run_block = functools.partial(_run_block, weights)  # One object, so that like blocks share a stack.
    groups = [{f"layers/{n}": Shared(block, run_block)} for n, block in enumerate(model.layers)]
    groups[0] = {"embed": Shared(model.embed, _embed)} | groups[0]
    groups[-1] |= {
        "norm": Shared(model.norm, _normalize),
        "head": Shared(model.output, functools.partial(_score, "lm_loss", 1.0, 0)),
    }
    if model.mtp is None:
        return groups
    mtp = {
        "mtp/embed": Shared(model.embed, _embed_next),
        "mtp/projection": Shared(model.mtp.projection, _project),
        "mtp/block": Shared(model.mtp.block, run_block),
        "mtp/norm": Shared(model.mtp.norm, _normalize),
        "mtp/head": Shared(model.output, functools.partial(_score, "mtp_loss", weights.mtp_weight, 1)),
    }
    return [*groups, mtp]


def total_loss(carry: Carry, targets: None) -> Float[Array, ""]:
    return carry.loss


def _embed(embed: Embedding, tokens: Samples) -> Carry:
    return Carry(tokens, embed(tokens[:, :-1]), jnp.float32(0))


def _run_block(weights: LossConfig, block: Block, carry: Carry) -> Carry:
    hidden, indexer_loss, routing = block(carry.hidden)
    block.sow(nnx.Intermediate, "indexer_loss", indexer_loss)
    loss = carry.loss + weights.indexer_weight * indexer_loss
    if routing is not None:
        block.sow(nnx.Intermediate, "balance_loss", routing.balance_loss)
        block.sow(nnx.Intermediate, "expert_load", routing.load)
        loss += weights.balance_weight * routing.balance_loss
    return Carry(carry.tokens, hidden, loss)


def _normalize(norm: RMSNorm, carry: Carry) -> Branch:
    return carry, norm(carry.hidden)  # Multi-token prediction starts from the state before the norm.


def _score(name: str, weight: float, depth: int, head: Head | Embedding, branch: Branch) -> Carry:
    carry, normed = branch
    targets = carry.tokens[:, depth + 1 :]
    loss = optax.softmax_cross_entropy_with_integer_labels(head.logits(normed[:, : targets.shape[1]]), targets).mean()
    head.sow(nnx.Intermediate, name, loss)
    return carry._replace(loss=carry.loss + weight * loss)


def _embed_next(embed: Embedding, carry: Carry) -> Branch:
    # The last position has no target. As in Megatron, it is fed token 0.
    return carry, embed(carry.tokens[:, 1:].at[:, -1].set(0))


def _project(projection: MtpProjection, branch: Branch) -> Carry:
    carry, next_embedding = branch
    return carry._replace(hidden=projection(next_embedding, carry.hidden))
