"""The indexer's score of every earlier key: the sum over heads of weight * relu(query · key)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmuon.models.ops.attention.causal import Mask, map_queries, wide_einsum
from jaxmuon.models.ops.kernels import Kernel, Op, normal_like
from jaxmuon.models.ops.varying import vary, varying_axes

Scores = Float[Array, "batch query key"]

SQUARE_TILE = 128
LONGEST_SQUARE = 2**14  # A float32 for each pair then takes 1 GiB a sequence.


class IndexerProjections(NamedTuple):
    """The indexer's projections. A key's score is the sum over heads of weight * relu(query · key)."""

    queries: Float[Array, "batch seq index_heads index_dim"]
    weights: Float[Array, "batch seq index_heads"]
    keys: Float[Array, "batch _keys index_dim"]


def score_keys(key_axes: str, queries: Array, weights: Array, keys: Array, head_axes: tuple[str, ...]) -> Scores:
    """`key_axes` is `bsd` for keys that all queries share, and `btsd` for each query's own."""
    matches = wide_einsum(f"bthd,{key_axes}->btsh", queries, keys)
    return jax.lax.psum(jnp.sum(weights[:, :, None] * jax.nn.relu(matches), axis=-1), head_axes)


def _reference(index: IndexerProjections) -> Scores:
    """For this device's heads. A later key gets 0."""
    length = index.keys.shape[1]

    def score(query_side: tuple[Array, Array], keys: Array, visible: Mask) -> Array:
        scores = jnp.where(visible, score_keys("bsd", *query_side, keys, head_axes=()), 0)
        return jnp.pad(scores, [(0, 0), (0, 0), (0, length - keys.shape[1])])

    return map_queries(score, (index.queries, index.weights), index.keys, None)


def mosaic_scores(index: IndexerProjections) -> Scores:
    scores = _scores_by_tile(vary(index, varying_axes(index)))
    return jnp.where(jnp.tri(index.keys.shape[1], dtype=bool), scores, 0)


@jax.custom_vjp
def _scores_by_tile(index: IndexerProjections) -> Scores:
    from jaxmuon.models.ops.attention import pairs_gpu  # Pallas takes a second to import.

    return vary(pairs_gpu.relu_scores(index.queries, index.keys[:, :, None], index.weights), varying_axes(index))


def _backward(index: IndexerProjections, d_scores: Scores) -> tuple[IndexerProjections]:
    from jaxmuon.models.ops.attention import pairs_gpu

    queries = index.queries
    weights = index.weights[..., None]
    keys = index.keys[:, :, None]
    weighted_queries = (weights * queries).astype(queries.dtype)
    mixed_keys = pairs_gpu.relu_pullback(queries, keys, keys, d_scores, left_is_later=True)
    d_keys = pairs_gpu.relu_pullback(keys, queries, weighted_queries, d_scores.mT, left_is_later=False)
    mixed_keys, d_keys = vary((mixed_keys, d_keys), varying_axes(index))
    gradients = weights * mixed_keys, jnp.sum(queries * mixed_keys, axis=-1), d_keys.sum(2)
    return (IndexerProjections(*(d.astype(x.dtype) for d, x in zip(gradients, index, strict=True))),)


_scores_by_tile.defvjp(lambda index: (_scores_by_tile(index), index), _backward)


def fits_square(queries: Any) -> bool:
    """Whether the kernels of `pairs_gpu.py` take such heads."""
    _, length, _, dim = queries.shape
    is_aligned = length % SQUARE_TILE == 0 and dim in (64, 128, 192, 256)
    return is_aligned and length <= LONGEST_SQUARE and queries.dtype == jnp.bfloat16


def fits_mosaic(index: Any) -> bool:
    return fits_square(index.queries) and index.keys.shape[-1] <= 128 and index.keys.dtype == index.queries.dtype


def sample_index(key: Array, index: Any) -> IndexerProjections:
    """On a coarse grid, products are exact, so that rounding cannot move one across the relu's kink."""
    queries, weights, keys = normal_like(key, index)
    gain = 1 / math.sqrt(math.prod(queries.shape[2:]))
    return IndexerProjections(jnp.round(8 * queries) / 8, gain * weights, jnp.round(8 * keys) / 8)


index_scores = Op(
    "indexer scores",
    _reference,
    lambda key, index: (sample_index(key, index),),
    (Kernel("Mosaic indexer scores", ("hopper",), mosaic_scores, fits_mosaic),),
    tolerance=0.03,  # The gradients round two of their factors.
)
