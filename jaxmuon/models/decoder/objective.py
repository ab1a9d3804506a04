"""A decoder's training loss as a chain of pipeline layers.

Every term is added to the loss that travels with the activations, and is sown for the metrics. Logits never leave the
layer that makes them.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxmuon.models.batch import Batch, Tokens, with_mean_one
from jaxmuon.models.decoder.model import Block, Decoder, MtpProjection
from jaxmuon.models.family import PipelineLayer
from jaxmuon.models.layers.experts.moe import update_expert_bias
from jaxmuon.models.layers.factory import Hidden
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.vocabulary import Embedding, Head, token_loss
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.attention.key_selection import NO_KEY, TopKIndices
from jaxmuon.models.settings import LossConfig

__all__ = ["EXPERT_LOAD", "MEAN_SQUARE", "load_over_mean"]

Scalar = Float[Array, ""]

EXPERT_LOAD = "expert_load"
MEAN_SQUARE = "mean_square"
"""Of a block's output. It is sown as a vector, since scalars are added up over the layers."""


class MtpBatch(NamedTuple):
    """A batch with loss weights for each depth of multi-token prediction (MTP). Depth 0 is the next token.

    A layer's own losses are means over all positions, with 0 for padding. `padding_gain`, which is the same in every
    row, makes them means over the whole batch's real tokens. An objective may add `further` arrays.
    """

    tokens: Tokens
    targets: Tokens
    weights: Float[Array, "batch depths seq"]
    documents: Documents | None
    padding_gain: Float[Array, " batch"] | None
    further: PyTree = None


class Carry(NamedTuple):
    """What passes from one block to the next.

    Attributes:
        hidden: The residual stream.
        loss: The weighted terms so far.
        depth: The depth of MTP. As data, it lets all depths share their code.
        selected: The latest indexer's keys, if any layer reuses them.
    """

    hidden: Hidden
    loss: Scalar
    depth: Int[Array, ""]
    selected: TopKIndices | None


Branch = tuple[Carry, Hidden]
"""A carry whose hidden state must survive, and a further input for the next layer."""


@runtime_checkable
class Objective(Protocol):
    """What a decoder learns. Its loss is taken in the layer that has the head, so that logits never travel."""

    def prepare(self, batch: Batch) -> MtpBatch:
        """Sees the whole batch, before that is cut into microbatches."""
        ...

    def loss(
        self, hidden: Hidden, head: Head | Embedding, batch: MtpBatch, depth: Int[Array, ""]
    ) -> tuple[Scalar, dict[str, Array]]:
        """The weighted loss of the normed `hidden` state at a depth of MTP, and its terms, by their metrics' names."""
        ...


class NextToken(NamedTuple):
    """The cross-entropy of the next token, and with `mtp_weight` the mean of that of `mtp_depths` further ones.

    Each has PaLM's z-loss (arXiv 2204.02311) added, times `z_weight`.
    """

    mtp_depths: int
    mtp_weight: float
    z_weight: float = 0.0

    def prepare(self, batch: Batch) -> MtpBatch:
        """A deeper target counts as it does for the next token's loss, if it lies in the same row and document."""
        documents = batch.documents
        deeper = [with_mean_one(_advance(batch.weights, depth, documents)) for depth in range(1, self.mtp_depths + 1)]
        gain = None
        if documents is not None:
            gain = jnp.full(len(batch.tokens), documents.is_real.size / jnp.maximum(documents.is_real.sum(), 1))
        return MtpBatch(batch.tokens, batch.targets, jnp.stack([batch.weights, *deeper], axis=1), documents, gain)

    def loss(
        self, hidden: Hidden, head: Head | Embedding, batch: MtpBatch, depth: Int[Array, ""]
    ) -> tuple[Scalar, dict[str, Scalar]]:
        targets, weights = head.axes.own_stripe((_advance(batch.targets, depth), batch.weights[:, depth]))
        losses = token_loss(head, hidden, targets, weights / weights.size, self.z_weight)
        is_next = depth == 0
        terms = {"lm_loss": jnp.where(is_next, losses.cross_entropy, 0)}
        if self.z_weight:
            terms["z_loss"] = jnp.where(is_next, losses.z, 0)
        if not self.mtp_depths:
            return losses.total, terms
        terms["mtp_loss"] = jnp.where(is_next, 0, losses.cross_entropy / self.mtp_depths)
        return jnp.where(is_next, 1, self.mtp_weight / self.mtp_depths) * losses.total, terms


def decoder_layers(
    model: Decoder, objective: Objective, loss: LossConfig, shared_keys: int | None
) -> dict[str, PipelineLayer]:
    """A stage may end after any block or head. `shared_keys` is the size of a selection that layers reuse."""
    # One function for each job, so that like layers share a stack and their code.
    run_block = functools.partial(_run_block, loss)
    score = functools.partial(_score, objective)
    normalize = functools.partial(_normalize, loss)
    count = len(model.layers)
    depths = loss.mtp_depths if model.mtp else 0

    def output_layers(norm: RMSNorm, depth: int) -> dict[str, PipelineLayer]:
        apply = score if depth < depths else lambda *arguments: score(*arguments).loss
        return {
            "norm": PipelineLayer(norm, normalize, depth=0),
            "head": PipelineLayer(model.output, apply, with_previous=True, depth=0),
        }

    layers = {"embed": PipelineLayer(model.embed, functools.partial(_embed, shared_keys), cost=0, depth=count)}
    for n, block in enumerate(model.layers):
        layers[f"layers/{n}"] = PipelineLayer(block, run_block, with_previous=n == 0, depth=count - 1 - n)
    if model.mtp and not depths:
        layers["mtp"] = PipelineLayer(model.mtp, _pass_on, cost=0, with_previous=True, depth=0, frozen=True)
    layers |= output_layers(model.norm, 0)
    if model.mtp is None:
        return layers
    for depth in range(1, depths + 1):
        mtp_layers = {
            "embed": PipelineLayer(model.embed, _embed_next, cost=0, depth=0),
            "projection": PipelineLayer(model.mtp.projection, _project, with_previous=True, depth=0),
            "block": PipelineLayer(model.mtp.block, run_block, with_previous=True, depth=0),
        } | output_layers(model.mtp.norm, depth)
        suffix = f"/{depth}" if depth > 1 else ""
        layers |= {f"mtp/{name}{suffix}": layer for name, layer in mtp_layers.items()}
    return layers


def load_over_mean(load: Int[Array, " experts"]) -> Scalar:
    return len(load) * (load.max() / jnp.maximum(load.sum(), 1))


def max_expert_load(stats: Mapping[str, Any]) -> dict[str, Scalar]:
    """The busiest expert's tokens over the mean, in the least even layer, if there are experts."""
    ratios = [load_over_mean(load) for path, load in stats.items() if path.endswith(f"/{EXPERT_LOAD}")]
    return {"max_expert_load": jnp.stack(ratios).max()} if ratios else {}


def balance_experts(biases: dict[str, Array], stats: Mapping[str, Any], loss: LossConfig) -> dict[str, Array]:
    """Moves each router's bias by the load of its block. All depths of MTP add to the load of their one block."""
    balanced = {}
    for path, bias in biases.items():
        block = path.removesuffix("/mlp/router/bias")
        repeats = [f"{block}/{depth}" for depth in range(2, loss.mtp_depths + 1)] if block == "mtp/block" else []
        if block != "mtp/block" or loss.mtp_depths:
            load = jnp.stack([stats[f"{layer}/{EXPERT_LOAD}"] for layer in [block, *repeats]]).sum(0)
            balanced[path] = update_expert_bias(bias, load, loss.expert_bias_rate)
    return balanced


def _embed(shared_keys: int | None, embed: Embedding, tokens: Tokens, batch: MtpBatch) -> Carry:
    is_sparse = shared_keys is not None and shared_keys < tokens.shape[1]
    tokens = embed.axes.own_stripe(tokens)
    selected = jnp.full((*tokens.shape, shared_keys), NO_KEY, jnp.int32) if is_sparse else None
    return Carry(embed(tokens), jnp.float32(0), jnp.int32(0), selected)


def _run_block(weights: LossConfig, block: Block, carry: Carry, batch: MtpBatch) -> Carry:
    hidden, indexer_loss, routing, selected = block(carry.hidden, batch.documents, carry.selected)
    squares = jnp.square(jax.lax.stop_gradient(hidden).astype(jnp.float32))
    block.sow(nnx.Intermediate, MEAN_SQUARE, jax.lax.pmean(squares.mean(), block.mlp.axes.tensor)[None])
    loss = carry.loss
    gain = 1 if batch.padding_gain is None else batch.padding_gain[0]
    if indexer_loss is not None:
        indexer_loss *= gain
        block.sow(nnx.Intermediate, "indexer_loss", indexer_loss)
        loss += _weighted(weights.indexer_weight, indexer_loss)
    if routing is not None:
        block.sow(nnx.Intermediate, "balance_loss", gain * routing.balance_loss)
        block.sow(nnx.Intermediate, EXPERT_LOAD, routing.load)
        loss += _weighted(weights.balance_weight, gain * routing.balance_loss)
    return Carry(hidden, loss, carry.depth, None if carry.selected is None else selected)


def _pass_on(unused: nnx.Module, carry: Carry, batch: MtpBatch) -> Carry:
    """For weights that the loss does not use, and that checkpoints must keep."""
    return carry


def _weighted(weight: float, term: Scalar) -> Scalar | float:
    return weight * term if weight else 0.0  # The compiler would not drop the backward pass of a product with 0.


def _normalize(settings: LossConfig, norm: RMSNorm, carry: Carry, batch: MtpBatch) -> Branch:
    """The carry goes on to the next depth of MTP. For a deeper one, `norm` is the MTP layer's own last norm."""
    normed = norm(carry.hidden)
    if settings.mtp_input == "after_norm":
        carry = carry._replace(hidden=normed)
    return carry, normed


def _score(objective: Objective, head: Head | Embedding, branch: Branch, batch: MtpBatch) -> Carry:
    carry, normed = branch
    loss, terms = objective.loss(normed, head, batch, carry.depth)
    for name, term in terms.items():
        head.sow(nnx.Intermediate, name, term)
    return carry._replace(loss=carry.loss + loss)


def _embed_next(embed: Embedding, carry: Carry, batch: MtpBatch) -> Branch:
    carry = carry._replace(depth=carry.depth + 1)
    return carry, embed(embed.axes.own_stripe(_advance(batch.tokens, carry.depth, batch.documents)))


def _project(projection: MtpProjection, branch: Branch, batch: MtpBatch) -> Carry:
    carry, next_embedding = branch
    return carry._replace(hidden=projection(next_embedding, carry.hidden))


def _advance(
    rows: Shaped[Array, "batch seq"], by: Int[Array, ""] | int, documents: Documents | None = None
) -> Shaped[Array, "batch seq"]:
    """The last positions of a row or a document get 0: no weight, and as in Megatron, token 0."""
    ahead = jnp.take(rows, by + jnp.arange(rows.shape[1]), axis=1, fill_value=0)
    if documents is None:
        return ahead
    return jnp.where(_advance(documents.segment_ids, by) == documents.segment_ids, ahead, 0)
