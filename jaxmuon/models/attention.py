"""Multi-head latent attention over the keys that a learned indexer selects (DeepSeek sparse attention)."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxmuon.models.config import Glm5Config
from jaxmuon.models.parts import Hidden, Init, RMSNorm
from jaxmuon.models.rotary import attention_gain, rotate

Scores = Float[Array, "batch query key"]
KeyMask = Bool[Array, "batch query key"]

_LATENT_EPS = 1e-6  # transformers fixes this, whatever rms_norm_eps says.


class Indexer(nnx.Module):
    """Scores each key for each query, cheaply, and for all heads at once."""

    def __init__(self, config: Glm5Config, init: Init) -> None:
        self.config = config
        self.wq_b = init.linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim)
        self.wk = init.linear(config.hidden_size, config.index_head_dim)
        self.k_norm = nnx.LayerNorm(config.index_head_dim, epsilon=_LATENT_EPS, use_fast_variance=False, rngs=init.rngs)
        self.weights_proj = init.linear(config.hidden_size, config.index_n_heads)

    def __call__(self, x: Hidden, query_latent: Float[Array, "batch seq q_rank"]) -> Scores:
        heads, dim = self.config.index_n_heads, self.config.index_head_dim
        x, query_latent = jax.lax.stop_gradient((x, query_latent))  # The indexer's loss trains the indexer alone.
        queries = self._rotate_front(self.wq_b(query_latent).reshape(*x.shape[:2], heads, dim))
        keys = self._rotate_front(self.k_norm(self.wk(x)).astype(x.dtype)[:, :, None])[:, :, 0]
        matches = jnp.einsum("bthd,bsd->bths", queries, keys, preferred_element_type=jnp.float32)
        weights = self.weights_proj(x).astype(jnp.float32) / math.sqrt(heads * dim)
        return jnp.einsum("bth,bths->bts", weights, jax.nn.relu(matches))

    def _rotate_front(self, x: Float[Array, "batch seq heads dim"]) -> Float[Array, "batch seq heads dim"]:
        front, rest = jnp.split(x, [self.config.qk_rope_head_dim], axis=-1)
        return jnp.concatenate([rotate(front, self.config.rope_parameters), rest], axis=-1)


class LatentAttention(nnx.Module):
    def __init__(self, config: Glm5Config, init: Init) -> None:
        heads, nope, rope = config.num_attention_heads, config.qk_nope_head_dim, config.qk_rope_head_dim
        self.config = config
        self.q_a_proj = init.linear(config.hidden_size, config.q_lora_rank)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_EPS)
        self.q_b_proj = init.linear(config.q_lora_rank, heads * (nope + rope))
        self.kv_a_proj_with_mqa = init.linear(config.hidden_size, config.kv_lora_rank + rope)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, _LATENT_EPS)
        self.kv_b_proj = init.linear(config.kv_lora_rank, heads * (nope + config.v_head_dim))
        self.o_proj = init.linear(heads * config.v_head_dim, config.hidden_size)
        self.indexer = Indexer(config, init)

    @jax.named_scope("attention")
    def __call__(self, x: Hidden) -> tuple[Hidden, Float[Array, ""]]:
        """Returns the output and the indexer's loss."""
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        index_scores = self.indexer(x, query_latent)
        selected = select_keys(index_scores, self.config.index_topk)
        queries, (keys, values) = self._queries(query_latent), self._keys_and_values(x)
        scale = attention_gain(self.config.rope_parameters) / math.sqrt(queries.shape[-1])
        logits = scale * jnp.einsum("bthd,bshd->bhts", queries, keys, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(selected[:, None], logits, -jnp.inf))
        mixed = jnp.einsum("bhts,bshd->bthd", weights.astype(values.dtype), values)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), indexer_loss(index_scores, weights.mean(1), selected)

    def _queries(self, latent: Float[Array, "batch seq q_rank"]) -> Float[Array, "batch seq heads qk_dim"]:
        nope, rope = self.config.qk_nope_head_dim, self.config.qk_rope_head_dim
        plain, rotary = jnp.split(self.q_b_proj(latent).reshape(*latent.shape[:2], -1, nope + rope), [nope], axis=-1)
        return jnp.concatenate([plain, rotate(rotary, self.config.rope_parameters)], axis=-1)

    def _keys_and_values(
        self, x: Hidden
    ) -> tuple[Float[Array, "batch seq heads qk_dim"], Float[Array, "batch seq heads v_dim"]]:
        nope = self.config.qk_nope_head_dim
        latent, rotary = jnp.split(self.kv_a_proj_with_mqa(x), [self.config.kv_lora_rank], axis=-1)
        per_head = self.kv_b_proj(self.kv_a_layernorm(latent)).reshape(*x.shape[:2], -1, nope + self.config.v_head_dim)
        plain, values = jnp.split(per_head, [nope], axis=-1)
        rotary = rotate(rotary[:, :, None], self.config.rope_parameters)  # One rotary key serves all heads.
        return jnp.concatenate([plain, jnp.repeat(rotary, plain.shape[2], axis=2)], axis=-1), values


def select_keys(scores: Scores, count: int) -> KeyMask:
    """Marks, for each query, the `count` best keys that do not lie ahead of it."""
    causal = jnp.broadcast_to(jnp.tri(scores.shape[-1], dtype=bool), scores.shape)
    if count >= scores.shape[-1]:
        return causal
    # By index, since a threshold would let in every key that ties at a score of 0.
    _, best = jax.lax.top_k(jnp.where(causal, jax.lax.stop_gradient(scores), -jnp.inf), count)
    return causal & jnp.put_along_axis(jnp.zeros_like(scores, bool), best, True, axis=-1, inplace=False)


def indexer_loss(scores: Scores, attention: Scores, selected: KeyMask) -> Float[Array, ""]:
    """The mean over queries of KL(attention ‖ softmax(scores)) on the selected keys, with attention held constant."""
    target = jax.lax.stop_gradient(attention)
    log_estimate = jnp.where(selected, jax.nn.log_softmax(jnp.where(selected, scores, -jnp.inf)), 0)
    return jnp.mean(jnp.sum(jax.scipy.special.xlogy(target, target) - target * log_estimate, axis=-1))
