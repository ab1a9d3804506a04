"""The indexer's side of DeepSeek sparse attention (arXiv 2512.02556): scores, the choice of keys, and the loss."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmuon.models.ops.causal import Documents, Mask, map_queries, wide_einsum
from jaxmuon.models.ops.recompute import CHOICE, named

Selected = Int[Array, "batch query count"]
"""The places of each query's keys, filled up with `NO_KEY`."""
Scores = Float[Array, "batch query key"]
Losses = Float[Array, "batch query"]

NO_KEY = -1


class IndexerProjections(NamedTuple):
    """The indexer's projections. A key's score is the sum over heads of weight * relu(query · key)."""

    queries: Float[Array, "batch seq index_heads index_dim"]
    weights: Float[Array, "batch seq index_heads"]
    keys: Float[Array, "batch seq index_dim"]


@jax.named_scope("key selection")
def select_keys(
    index: IndexerProjections, count: int, documents: Documents | None = None, head_axes: tuple[str, ...] = ()
) -> Selected | None:
    """Each query's `count` best visible keys, or None if that is all of them. Of equal scores, the earlier key wins."""
    if count >= index.keys.shape[1]:
        return None

    def select(query_side: tuple[Array, Array], keys: Array, visible: Mask) -> Selected:
        if keys.shape[1] > count:
            return best_keys(*query_side, keys, visible, count, head_axes)
        places = jnp.where(visible, jnp.arange(keys.shape[1]), NO_KEY)
        places = jnp.broadcast_to(places, (len(keys), *places.shape[1:]))
        return jnp.pad(places, [(0, 0), (0, 0), (0, count - keys.shape[1])], constant_values=NO_KEY)

    queries, weights, keys = jax.lax.stop_gradient(index)
    return named(CHOICE, map_queries(select, (queries, weights), keys, documents))


def best_keys(
    queries: Array, weights: Array, keys: Array, visible: Mask, count: int, head_axes: tuple[str, ...] = ()
) -> Selected:
    """`select_keys` for one block of queries, among more than `count` keys."""
    score = functools.partial(score_keys, "bsd", head_axes=())
    scores = jax.lax.platform_dependent(queries, weights, keys, cpu=_score_on_cpu, default=score)
    scores = jax.lax.psum(scores, head_axes)
    scores = jnp.where(scores == 0, 0, scores)  # `top_k` ranks -0 below 0.
    best, places = jax.lax.top_k(jnp.where(visible, scores, -jnp.inf), count)
    return jnp.where(best > -jnp.inf, places, NO_KEY)


def score_keys(key_axes: str, queries: Array, weights: Array, keys: Array, head_axes: tuple[str, ...]) -> Scores:
    """`key_axes` is `bsd` for keys that all queries share, and `btsd` for each query's own."""
    matches = wide_einsum(f"bthd,{key_axes}->btsh", queries, keys)
    return jax.lax.psum(jnp.sum(weights[:, :, None] * jax.nn.relu(matches), axis=-1), head_axes)


def _score_on_cpu(queries: Array, weights: Array, keys: Array) -> Scores:
    """A CPU sums over heads four times as fast in a product. A GPU would have to store that product's operand."""
    return jnp.einsum("bth,bths->bts", weights, jax.nn.relu(wide_einsum("bthd,bsd->bths", queries, keys)))


def indexer_loss(scores: Scores, attention: Scores, is_selected: Bool[Array, "#batch query key"]) -> Losses:
    """KL(attention ‖ softmax(scores)) on the selected keys, with attention held constant."""
    target = jax.lax.stop_gradient(attention)
    log_estimate = jnp.where(is_selected, jax.nn.log_softmax(jnp.where(is_selected, scores, -jnp.inf)), 0)
    return jnp.sum(jax.scipy.special.xlogy(target, target) - target * log_estimate, axis=-1)
