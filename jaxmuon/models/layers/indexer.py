"""The indexer of DeepSeek sparse attention (arXiv 2512.02556), which learns to choose the keys that a query reads."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models.layers.cache import LayerCache
from jaxmuon.models.layers.factory import Hidden, WeightFactory
from jaxmuon.models.layers.norm import layer_norm
from jaxmuon.models.layers.rope import Rope, own_positions
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.attention.index_scores import IndexerProjections
from jaxmuon.models.ops.attention.key_selection import Losses, TopKIndices, best_keys, select_keys

_NORM_EPS = 1e-6  # transformers fixes this, whatever rms_norm_eps says.


def mean_without_padding(losses: Losses | None, documents: Documents | None) -> Float[Array, ""] | None:
    """The mean of an indexer's losses over all positions, with 0 for padding."""
    if losses is None:
        return None
    return jnp.mean(losses if documents is None else losses * documents.is_real)


class Indexer(nnx.Module):
    """Scores every earlier key with a few narrow heads, and selects the best `topk` for each query."""

    def __init__(
        self, *, hidden: int, query_size: int, heads: int, head_size: int, topk: int, rope: Rope, make: WeightFactory
    ) -> None:
        self.heads = heads
        self.head_size = head_size
        self.topk = topk
        self.rope = rope
        self.axes = make.axes
        self.wq_b = make.column_parallel(query_size, heads * head_size)
        self.wq_b.is_large = False  # Rounding would change which keys are chosen.
        self.wk = make.linear(hidden, head_size)
        self.k_norm = layer_norm(head_size, _NORM_EPS, make.rngs)
        self.weights_proj = make.linear(hidden, heads)

    def __call__(
        self,
        x: Hidden,
        query_input: Float[Array, "batch seq query_size"],
        documents: Documents | None,
        cache: LayerCache | None = None,
    ) -> tuple[IndexerProjections, TopKIndices | None]:
        """The projections for this device's heads, and the selection. `query_input` covers the whole stripe."""
        x, query_input = jax.lax.stop_gradient((x, query_input))  # The indexer's loss trains the indexer alone.
        queries = self.wq_b(query_input).reshape(*query_input.shape[:2], -1, self.head_size)
        weights = self.weights_proj(x).astype(jnp.float32) / math.sqrt(self.heads * self.head_size)
        if self.axes.tensor:  # From all heads of a shard of the sequence, to a shard of the heads of all of it.
            weights = jax.lax.all_to_all(weights, self.axes.tensor, 2, 1, tiled=True)
        keys = self.axes.all_gather(self.k_norm(self.wk(x)).astype(x.dtype))
        places = cache or own_positions(documents, keys.shape[1], self.axes)
        keys = self.axes.gather_context(self.rope(keys[:, :, None], places)[:, :, 0])
        index = IndexerProjections(self.rope(queries, places), weights, keys)
        if cache is None:
            return index, select_keys(index, self.topk, documents, self.axes.tensor, self.axes.context)
        keys = cache.extend("index_keys", keys)
        is_sparse = self.topk < cache.capacity
        return index, best_keys(index.queries, weights, keys, cache.visible(), self.topk) if is_sparse else None
