"""Grouped-query attention (GQA, arXiv 2305.13245)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmuon.models.layers.cache import LayerCache
from jaxmuon.models.layers.clipped import ClippableAttention, PerHead
from jaxmuon.models.layers.factory import Hidden, WeightFactory
from jaxmuon.models.layers.indexer import Indexer, mean_without_padding
from jaxmuon.models.layers.mixer import MixerOutput
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.rope import Rope, own_positions
from jaxmuon.models.ops.attention.cached import cached_attention
from jaxmuon.models.ops.attention.causal import Documents, Heads, Keys, MaxLogits, Mixed, Values
from jaxmuon.models.ops.attention.key_selection import TopKIndices
from jaxmuon.models.ops.attention.sparse import masked_attention
from jaxmuon.models.ops.recompute import NARROW, named
from jaxmuon.models.ops.stripes import heads_to_stripes, stripes_to_heads


class GroupedAttention(ClippableAttention):
    """Attention in which a run of query heads shares each key and value head.

    Args:
        hidden: The width of the input and the output.
        heads: Query heads.
        key_value_heads: A divisor of `heads`.
        head_size: The width of each head.
        bias: Whether queries, keys and values have one.
        qk_norm_eps: With it, each query and key head is normalised before RoPE (QK-norm).
        sliding_window: The most keys that a query reads.
        rope: For queries and keys.
        indexer: Selects the keys that a query reads.
        make: Makes the weights.
    """

    def __init__(
        self,
        *,
        hidden: int,
        heads: int,
        key_value_heads: int,
        head_size: int,
        bias: bool = False,
        qk_norm_eps: float | None = None,
        sliding_window: int | None = None,
        rope: Rope,
        indexer: Indexer | None,
        make: WeightFactory,
    ) -> None:
        self.head_size = head_size
        self.sliding_window = sliding_window
        self.rope = rope
        self.axes = make.axes
        self.q_proj = make.column_parallel(hidden, heads * head_size, bias=bias)
        self.k_proj = make.column_parallel(hidden, key_value_heads * head_size, bias=bias)
        self.v_proj = make.column_parallel(hidden, key_value_heads * head_size, bias=bias)
        self.o_proj = make.row_parallel(heads * head_size, hidden)
        self.q_norm = RMSNorm(head_size, qk_norm_eps) if qk_norm_eps else None
        self.k_norm = RMSNorm(head_size, qk_norm_eps) if qk_norm_eps else None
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
        whole = self.axes.all_gather(x)
        batch, seq, _ = whole.shape
        queries, keys, values = (
            proj(whole).reshape(batch, seq, -1, self.head_size) for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            queries = self.q_norm(queries)
            keys = self.k_norm(keys)
        places = cache or own_positions(documents, seq, self.axes)
        queries = self.rope(queries, places)
        keys = self.rope(keys, places)

        index, selected = self.indexer(x, whole, documents, cache) if self.indexer else (None, selected)
        scale = self.head_size**-0.5
        if cache is not None:
            keys = cache.extend("keys", keys)
            values = cache.extend("values", values)
            mixed = cached_attention(queries, keys, values, cache.visible(self.sliding_window), selected, scale=scale)
            losses = peaks = None
        elif index is None and selected is None:
            attend = self._attend_by_heads if self.axes.context else self._attend_in_window
            mixed, peaks = attend(queries, keys, values, documents, scale)
            losses = None
        else:
            keys, values = self.axes.gather_context((keys, values))
            options = self.attention_options(scale)
            mixed, losses, peaks = masked_attention(queries, keys, values, index, selected, documents, **options)
        self.sow_logits(peaks)
        output = named(NARROW, self.axes.reduce_scatter(self.o_proj(jax.lax.collapse(mixed, 2))))
        return MixerOutput(output, mean_without_padding(losses, self.axes.own_stripe(documents)), selected)

    def clip_factors(self, gamma: PerHead) -> dict[str, Array]:
        if self.q_norm:  # It would undo any scaling of the projection, and all heads share its gain.
            return {"q_norm/scale": gamma.min(keepdims=True)}
        columns = jnp.repeat(gamma, self.head_size)
        shares_keys = self.k_proj.out_features < self.q_proj.out_features
        factors = {"q_proj": columns} if shares_keys else dict.fromkeys(("q_proj", "k_proj"), jnp.sqrt(columns))
        weights = ("kernel", "bias") if self.q_proj.use_bias else ("kernel",)
        return {f"{projection}/{weight}": factor for projection, factor in factors.items() for weight in weights}

    def _attend_in_window(
        self, queries: Heads, keys: Keys, values: Values, documents: Documents | None, scale: float
    ) -> tuple[Mixed, MaxLogits | None]:
        seq = queries.shape[1]
        window = self.sliding_window if seq > (self.sliding_window or seq) else None
        return self.attend_to_all(queries, keys, values, documents, scale, window)

    def _attend_by_heads(
        self, queries: Heads, keys: Keys, values: Values, documents: Documents | None, scale: float
    ) -> tuple[Mixed, MaxLogits | None]:
        """The devices that share the sequence each take all of it for some of the heads, so that kernels fit it."""
        group: Any = self.axes.context
        heads = queries.shape[2]
        groups = keys.shape[2]
        # Each device needs whole key heads. Where the query heads do not divide either, empty ones make up the count.
        copies = heads // groups if heads % group.size else group.size // math.gcd(groups, group.size)
        keys, values = (jnp.repeat(x, copies, axis=2) for x in (keys, values))
        padding = [(0, 0), (0, 0), (0, -heads % group.size), (0, 0)]
        queries, keys, values = (stripes_to_heads(jnp.pad(x, padding), group) for x in (queries, keys, values))
        results = self._attend_in_window(queries, keys, values, documents, scale)
        return jax.tree.map(lambda x: heads_to_stripes(x, group)[:, :, :heads], results)
