"""Multi-head latent attention (MLA), from DeepSeek-V2 (arXiv 2405.04434)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmuon.models.layers.cache import LayerCache
from jaxmuon.models.layers.clipped import ClippableAttention, PerHead
from jaxmuon.models.layers.factory import Hidden, WeightFactory
from jaxmuon.models.layers.indexer import Indexer, mean_without_padding
from jaxmuon.models.layers.mixer import MixerOutput
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.rope import Positions, Rope, own_positions
from jaxmuon.models.ops.attention.cached import cached_latent_attention
from jaxmuon.models.ops.attention.causal import Documents, Heads
from jaxmuon.models.ops.attention.key_selection import TopKIndices
from jaxmuon.models.ops.attention.sparse import Latents, expand_latents, sparse_attention
from jaxmuon.models.ops.recompute import NARROW, named

_LATENT_EPS = 1e-6  # transformers fixes this, whatever rms_norm_eps says.


class LatentAttention(ClippableAttention):
    """Attention whose keys and values are projected up from one narrow latent for each token.

    Devices that split the heads or the sequence exchange the latents, and not the input.

    Args:
        hidden: The width of the input and the output.
        heads: Their number.
        query_rank: The width of the queries' own latent. Without one, they come straight from the input.
        key_value_rank: The width of the latent.
        nope_size: The entries of each query and key that have no position encoding.
        value_size: The width of each value head.
        rope: For the further `rope.size` entries of each query, and of one key that all heads share.
        indexer: Selects the keys that a query reads.
        make: Makes the weights.
    """

    def __init__(
        self,
        *,
        hidden: int,
        heads: int,
        query_rank: int | None,
        key_value_rank: int,
        nope_size: int,
        value_size: int,
        rope: Rope,
        indexer: Indexer | None,
        make: WeightFactory,
    ) -> None:
        self.query_rank = query_rank
        self.key_value_rank = key_value_rank
        self.nope_size = nope_size
        self.value_size = value_size
        self.rope = rope
        self.axes = make.axes
        query_width = heads * (nope_size + rope.size)
        # Muon Split (GLM-5 report, arXiv 2602.15763): each head's query, key and value up-projection is its own matrix.
        if query_rank:
            self.q_a_proj = make.linear(hidden, query_rank)
            self.q_a_layernorm = RMSNorm(query_rank, _LATENT_EPS)
            self.q_b_proj = make.column_parallel(query_rank, query_width, muon_split=heads)
        else:
            self.q_proj = make.column_parallel(hidden, query_width)
        self.kv_a_proj_with_mqa = make.linear(hidden, key_value_rank + rope.size)
        self.kv_a_layernorm = RMSNorm(key_value_rank, _LATENT_EPS)
        up_widths = [nope_size, value_size] * heads
        self.kv_b_proj = make.column_parallel(key_value_rank, sum(up_widths), muon_split=up_widths)
        self.o_proj = make.row_parallel(heads * value_size, hidden)
        self.indexer = indexer

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Hidden,
        documents: Documents | None = None,
        selected: TopKIndices | None = None,
        cache: LayerCache | None = None,
    ) -> MixerOutput:
        """Without an indexer, it reads the keys that an earlier layer `selected`, or else all."""
        query_input = self.axes.all_gather(
            self.q_a_layernorm(named(NARROW, self.q_a_proj(x))) if self.query_rank else x
        )
        places = cache or own_positions(documents, query_input.shape[1], self.axes)
        queries = self._queries(query_input, places)
        latents = self.axes.gather_context(self._latents(x, places))
        _, _, heads, query_size = queries.shape
        up = self.kv_b_proj.weight().reshape(self.key_value_rank, heads, -1)

        index, selected = self.indexer(x, query_input, documents, cache) if self.indexer else (None, selected)
        scale = self.rope.logit_gain / math.sqrt(query_size)
        if cache is not None:
            latents = cache.extend("latents", latents)
            mixed = cached_latent_attention(queries, latents, up, cache.visible(), selected, scale=scale)
            losses = peaks = None
        elif index is None and selected is None and self.axes.context is None:
            keys, values = expand_latents(latents, up, query_size)
            (mixed, peaks) = self.attend_to_all(queries, keys, values, documents, scale)
            losses = None
        else:
            options = self.attention_options(scale)
            mixed, losses, peaks = sparse_attention(queries, latents, up, index, selected, documents, **options)
        self.sow_logits(peaks)
        output = named(NARROW, self.axes.reduce_scatter(self.o_proj(jax.lax.collapse(mixed, 2))))
        return MixerOutput(output, mean_without_padding(losses, self.axes.own_stripe(documents)), selected)

    def clip_factors(self, gamma: PerHead) -> dict[str, Array]:
        """The rotary key serves all heads, so the rotary query takes the whole factor."""

        def columns(*parts: tuple[PerHead, int]) -> Array:
            return jnp.concatenate([jnp.repeat(x[:, None], width, axis=1) for x, width in parts], axis=1).ravel()

        plain = (jnp.sqrt(gamma), self.nope_size)
        query = "q_b_proj" if self.query_rank else "q_proj"
        return {
            f"{query}/kernel": columns(plain, (gamma, self.rope.size)),
            "kv_b_proj/kernel": columns(plain, (jnp.ones_like(gamma), self.value_size)),
        }

    def _queries(self, query_input: Float[Array, "batch seq query_size"], places: Positions) -> Heads:
        flat = self.q_b_proj(query_input) if self.query_rank else self.q_proj(query_input)
        heads = flat.reshape(*flat.shape[:2], -1, self.nope_size + self.rope.size)
        plain, rotary = jnp.split(heads, [self.nope_size], axis=-1)
        return jnp.concatenate([plain, self.rope(rotary, places)], axis=-1)

    def _latents(self, x: Hidden, places: Positions) -> Latents:
        latent, rotary = jnp.split(named(NARROW, self.kv_a_proj_with_mqa(x)), [self.key_value_rank], axis=-1)
        latent, rotary = self.axes.all_gather((self.kv_a_layernorm(latent), rotary))
        rotary_key = self.rope(rotary[:, :, None], places)[:, :, 0]
        return jnp.concatenate([latent, rotary_key], axis=-1)
