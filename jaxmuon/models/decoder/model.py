"""A pre-norm transformer, with any kind of attention and feed-forward network in each layer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models.family import ModelConfig
from jaxmuon.models.inputs import as_mask, as_tokens, check_vocabulary
from jaxmuon.models.layers.cache import LayerCache
from jaxmuon.models.layers.experts.moe import MixtureOfExperts, Routing
from jaxmuon.models.layers.factory import Hidden, WeightFactory
from jaxmuon.models.layers.mixer import Mixer
from jaxmuon.models.layers.mlp import GatedMlp
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.vocabulary import Embedding, Head, Logits, logits
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.attention.key_selection import TopKIndices


class BlockOutput(NamedTuple):
    """The next hidden state, and what only some layers have."""

    hidden: Hidden
    indexer_loss: Float[Array, ""] | None
    routing: Routing | None
    selected: TopKIndices | None


class Block(nnx.Module):
    """One layer: attention, then a feed-forward network, each added to the residual stream."""

    def __init__(self, hidden: int, eps: float, attention: Mixer, mlp: GatedMlp | MixtureOfExperts) -> None:
        self.input_layernorm = RMSNorm(hidden, eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.mlp = mlp

    def __call__(
        self,
        x: Hidden,
        documents: Documents | None = None,
        selected: TopKIndices | None = None,
        cache: LayerCache | None = None,
    ) -> BlockOutput:
        """`selected` are the keys that the layer before read, which a layer with no indexer reads too."""
        attended = self.self_attn(self.input_layernorm(x), documents, selected, cache)
        x = x + attended.output
        normed = self.post_attention_layernorm(x)
        mixed, routing = (self.mlp(normed), None) if isinstance(self.mlp, GatedMlp) else self.mlp(normed, documents)
        return BlockOutput(x + mixed, attended.indexer_loss, routing, attended.selected)


class MtpProjection(nnx.Module):
    """Joins the hidden state at a position with the embedding of the token after it."""

    def __init__(self, hidden: int, eps: float, make: WeightFactory) -> None:
        self.enorm = RMSNorm(hidden, eps)
        self.hnorm = RMSNorm(hidden, eps)
        self.eh_proj = make.linear(2 * hidden, hidden)

    def __call__(self, next_embedding: Hidden, hidden: Hidden) -> Hidden:
        return self.eh_proj(jnp.concatenate([self.enorm(next_embedding), self.hnorm(hidden)], axis=-1))


class MultiTokenPrediction(nnx.Module):
    """The weights that predict the token after next (MTP). The embedding and the head are the main model's."""

    def __init__(self, hidden: int, eps: float, block: Block, make: WeightFactory) -> None:
        self.projection = MtpProjection(hidden, eps, make)
        self.block = block
        self.norm = RMSNorm(hidden, eps)


class Decoder(nnx.Module):
    """A causal language model. Without a `head`, the embedding gives the logits."""

    def __init__(
        self,
        config: ModelConfig,
        embed: Embedding,
        layers: Iterable[Block],
        norm: RMSNorm,
        head: Head | None,
        mtp: MultiTokenPrediction | None,
    ) -> None:
        self.config = config
        self.embed = embed
        self.layers = nnx.List(layers)
        self.norm = norm
        self.head = head
        self.mtp = mtp

    @property
    def output(self) -> Head | Embedding:
        """The module that gives the logits."""
        return self.embed if self.head is None else self.head

    def __call__(self, input_ids: Any, attention_mask: Any = None) -> Logits:
        """Maps integers [batch, seq] to float32 logits for the next token at each position.

        `attention_mask` is 1 for a token and 0 for padding, on either side. A row's tokens get the logits that they
        would alone. Under `jit`, where its value is not known, a token outside the vocabulary gives NaN.
        """
        tokens = as_tokens(input_ids)
        is_real = as_mask(attention_mask, tokens.shape)
        check_vocabulary(tokens, is_real, self.embed.vocab)
        documents = None
        if attention_mask is not None:
            tokens = jnp.where(is_real, tokens, 0)
            positions = jnp.where(is_real, jnp.cumsum(is_real, axis=1) - 1, jnp.arange(tokens.shape[1]))
            documents = Documents(positions, jnp.where(is_real, 0, -1))
        x = self.embed(jnp.asarray(tokens))
        selected = None
        for block in self.layers:
            x, _, _, selected = block(x, documents, selected)
        return logits(self.norm(x), self.output.vectors)
