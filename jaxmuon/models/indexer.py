"""The indexer of DeepSeek sparse attention (arXiv 2512.02556), which learns to choose the keys that a query reads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxmuon.models.axes import Axes
from jaxmuon.models.config import Glm5Config
from jaxmuon.models.parts import Hidden, Init
from jaxmuon.models.rotary import rotate_neighbours

Scores = Float[Array, "batch query key"]
KeyMask = Bool[Array, "batch query key"]
IndexKeys = Float[Array, "batch key dim"]

_NORM_EPS = 1e-6  # transformers fixes this, whatever rms_norm_eps says.
_MIDDLE = np.uint32(2**31)


class IndexQueries(NamedTuple):
    vectors: Float[Array, "batch query heads dim"]
    weights: Float[Array, "batch query heads"]


class Indexer(nnx.Module):
    def __init__(self, config: Glm5Config, init: Init, axes: Axes) -> None:
        self.config, self.axes = config, axes
        self.wq_b = init.linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim)
        self.wk = init.linear(config.hidden_size, config.index_head_dim)
        self.k_norm = nnx.LayerNorm(config.index_head_dim, epsilon=_NORM_EPS, use_fast_variance=False, rngs=init.rngs)
        self.weights_proj = init.linear(config.hidden_size, config.index_n_heads)

    def __call__(self, x: Hidden, query_latent: Float[Array, "batch seq q_rank"]) -> tuple[IndexQueries, IndexKeys]:
        """This device's heads over the whole sequence. `query_latent` covers all of it, and `x` this device's share."""
        heads, dim = self.config.index_n_heads, self.config.index_head_dim
        x, query_latent = jax.lax.stop_gradient((x, query_latent))  # The indexer's loss trains the indexer alone.
        vectors = self._rotate_front(self.wq_b(query_latent).reshape(*query_latent.shape[:2], -1, dim))
        weights = self.weights_proj(x).astype(jnp.float32) / math.sqrt(heads * dim)
        if self.axes.tensor:
            weights = jax.lax.all_to_all(weights, self.axes.tensor, 2, 1, tiled=True)
        keys = self.axes.gather(self.k_norm(self.wk(x)).astype(x.dtype))
        return IndexQueries(vectors, weights), self._rotate_front(keys[:, :, None])[:, :, 0]

    def _rotate_front(self, x: Float[Array, "batch seq heads dim"]) -> Float[Array, "batch seq heads dim"]:
        front, rest = jnp.split(x, [self.config.qk_rope_head_dim], axis=-1)
        return jnp.concatenate([rotate_neighbours(front, self.config), rest], axis=-1)


def score_keys(queries: IndexQueries, keys: IndexKeys, axes: Axes) -> Scores:
    matches = jnp.einsum("bthd,bsd->bths", queries.vectors, keys, preferred_element_type=jnp.float32)
    return jax.lax.psum(jnp.sum(queries.weights[..., None] * jax.nn.relu(matches), axis=2), axes.tensor)


def select_keys(scores: Scores, allowed: KeyMask, count: int) -> KeyMask:
    """Marks, for each query, the `count` best of the allowed keys. Of equal scores, the earlier key wins."""
    if count >= scores.shape[-1]:
        return allowed
    # Bisection, because `top_k` sorts, which takes many times as long. It runs on integers that order as the scores do.
    bits = jax.lax.bitcast_convert_type(jnp.abs(jax.lax.stop_gradient(scores)), jnp.uint32)
    ranks = jnp.where(allowed, jnp.where(scores < 0, _MIDDLE - bits, _MIDDLE + bits), 0)
    start, places = jnp.zeros_like(ranks[..., :1]), jnp.arange(ranks.shape[-1], dtype=jnp.uint32)
    worst = _largest(lambda rank: _count(ranks >= rank) >= count, start, 32)
    room = count - _count(ranks > worst)
    end = _largest(lambda end: _count((ranks == worst) & (places < end)) <= room, start, len(places).bit_length())
    return allowed & ((ranks > worst) | ((ranks == worst) & (places < end)))


def _largest(holds: Callable[[Array], Array], zeros: Array, bits: int) -> Array:
    """The largest integers of so many bits for which a condition holds, given that it then holds for all below."""

    def try_bit(i: Array, found: Array) -> Array:
        trial = found | jnp.uint32(1 << (bits - 1)) >> i.astype(jnp.uint32)
        return jnp.where(holds(trial), trial, found)

    return jax.lax.fori_loop(0, bits, try_bit, zeros)


def _count(mask: KeyMask) -> Float[Array, "batch query 1"]:
    return mask.sum(-1, keepdims=True, dtype=jnp.float32)


def indexer_loss(scores: Scores, attention: Scores, selected: KeyMask) -> Float[Array, "batch query"]:
    """KL(attention ‖ softmax(scores)) on the selected keys, with attention held constant."""
    target = jax.lax.stop_gradient(attention)
    log_estimate = jnp.where(selected, jax.nn.log_softmax(jnp.where(selected, scores, -jnp.inf)), 0)
    return jnp.sum(jax.scipy.special.xlogy(target, target) - target * log_estimate, axis=-1)
