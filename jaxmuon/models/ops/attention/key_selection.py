"""The indexer's side of DeepSeek sparse attention (arXiv 2512.02556): the choice of keys, and the loss."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmuon.models.ops.attention.causal import Documents, Mask, map_queries, visible_keys, wide_einsum
from jaxmuon.models.ops.attention.index_scores import IndexerProjections, Scores, index_scores, score_keys
from jaxmuon.models.ops.groups import Group
from jaxmuon.models.ops.recompute import CHOICE, named

TopKIndices = Int[Array, "batch query count"]
"""The places of each query's keys, filled up with `NO_KEY`."""
Losses = Float[Array, "batch query"]

NO_KEY = -1


@jax.named_scope("key selection")
def select_keys(
    index: IndexerProjections,
    count: int,
    documents: Documents | None = None,
    head_axes: tuple[str, ...] = (),
    context: Group | None = None,
) -> TopKIndices | None:
    """Each query's `count` best visible keys, or None if that is all of them. Of equal scores, the earlier key wins."""
    if count >= index.keys.shape[1]:
        return None

    def select(query_side: tuple[Array, Array], keys: Array, visible: Mask) -> TopKIndices:
        if keys.shape[1] > count:
            return best_keys(*query_side, keys, visible, count, head_axes)
        places = jnp.where(visible, jnp.arange(keys.shape[1]), NO_KEY)
        places = jnp.broadcast_to(places, (len(keys), *places.shape[1:]))
        return jnp.pad(places, [(0, 0), (0, 0), (0, count - keys.shape[1])], constant_values=NO_KEY)

    index = jax.lax.stop_gradient(index)
    if context is None and index_scores.kernel_for(index):
        return named(CHOICE, _select_at_once(index_scores(index), count, documents, head_axes))
    return named(CHOICE, map_queries(select, (index.queries, index.weights), index.keys, documents, context=context))


def _select_at_once(scores: Scores, count: int, documents: Documents | None, head_axes: tuple[str, ...]) -> TopKIndices:
    """Of the devices that split the heads, each sums the scores of some of the queries, and sorts those."""
    scores = jnp.where(visible_keys(documents, scores.shape[1]), scores, -jnp.inf)
    own = _best(jax.lax.psum_scatter(scores, head_axes, scatter_dimension=1, tiled=True), count)
    return jax.lax.all_gather(own, head_axes, axis=1, tiled=True, to="invarying")


def best_keys(
    queries: Array, weights: Array, keys: Array, visible: Mask, count: int, head_axes: tuple[str, ...] = ()
) -> TopKIndices:
    """`select_keys` for one block of queries, among more than `count` keys."""
    score = functools.partial(score_keys, "bsd", head_axes=())
    scores = jax.lax.platform_dependent(queries, weights, keys, cpu=_score_on_cpu, default=score)
    return _best(jnp.where(visible, jax.lax.psum(scores, head_axes), -jnp.inf), count)


def _best(scores: Scores, count: int) -> TopKIndices:
    best, places = jax.lax.top_k(jnp.where(scores == 0, 0, scores), count)  # `top_k` ranks -0 below 0.
    return jnp.where(best > -jnp.inf, places, NO_KEY)


def _score_on_cpu(queries: Array, weights: Array, keys: Array) -> Scores:
    """A CPU sums over heads four times as fast in a product. A GPU would have to store that product's operand."""
    return jnp.einsum("bth,bths->bts", weights, jax.nn.relu(wide_einsum("bthd,bsd->bths", queries, keys)))


def indexer_loss(scores: Scores, attention: Scores, is_selected: Bool[Array, "#batch query key"]) -> Losses:
    """KL(attention ‖ softmax(scores)) on the selected keys, with attention held constant."""
    target = jax.lax.stop_gradient(attention)
    log_estimate = jnp.where(is_selected, jax.nn.log_softmax(jnp.where(is_selected, scores, -jnp.inf)), 0)
    return jnp.sum(jax.scipy.special.xlogy(target, target) - target * log_estimate, axis=-1)
