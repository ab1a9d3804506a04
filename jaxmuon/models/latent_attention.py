"""Multi-head latent attention over the keys that the indexer selects."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models.axes import Axes
from jaxmuon.models.causal import Heads, Mask, attend, map_queries
from jaxmuon.models.config import Glm5Config
from jaxmuon.models.indexer import Indexer, IndexKeys, IndexQueries, indexer_loss, score_keys, select_keys
from jaxmuon.models.parts import Hidden, Init, RMSNorm
from jaxmuon.models.rotary import attention_gain, rotate_neighbours

_LATENT_EPS = 1e-6  # transformers fixes this, whatever rms_norm_eps says.


class LatentAttention(nnx.Module):
    """Devices that split the heads exchange the narrow latents, and not the input."""

    def __init__(self, config: Glm5Config, init: Init, axes: Axes) -> None:
        heads, nope, rope = config.num_attention_heads, config.qk_nope_head_dim, config.qk_rope_head_dim
        self.config, self.axes = config, axes
        self.q_a_proj = init.linear(config.hidden_size, config.q_lora_rank)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_EPS)
        self.q_b_proj = init.linear(config.q_lora_rank, heads * (nope + rope))
        self.kv_a_proj_with_mqa = init.linear(config.hidden_size, config.kv_lora_rank + rope)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, _LATENT_EPS)
        self.kv_b_proj = init.linear(config.kv_lora_rank, heads * (nope + config.v_head_dim))
        self.o_proj = init.linear(heads * config.v_head_dim, config.hidden_size)
        self.indexer = Indexer(config, init, axes)

    @jax.named_scope("attention")
    def __call__(self, x: Hidden) -> tuple[Hidden, Float[Array, ""]]:
        """Returns the output and the indexer's loss."""
        query_latent = self.axes.gather(self.q_a_layernorm(self.q_a_proj(x)))
        index_queries, index_keys = self.indexer(x, query_latent)
        queries, keys = (self._queries(query_latent), index_queries), (*self._keys_and_values(x), index_keys)
        mixed, losses = map_queries(self._attend, queries, keys)
        return self.axes.scatter(self.o_proj(jax.lax.collapse(mixed, 2))), losses.mean()

    def _attend(
        self, query_side: tuple[Heads, IndexQueries], key_side: tuple[Heads, Heads, IndexKeys], causal: Mask
    ) -> tuple[Heads, Float[Array, "batch query"]]:
        (queries, index_queries), (keys, values, index_keys) = query_side, key_side
        scores = score_keys(index_queries, index_keys, self.axes)
        selected = select_keys(scores, causal, self.config.index_topk)
        scale = attention_gain(self.config.rope_parameters) / math.sqrt(queries.shape[-1])
        mixed, weights = attend(queries, keys, values, selected, scale)
        return mixed, indexer_loss(scores, jax.lax.pmean(weights.mean(1), self.axes.tensor), selected)

    def _queries(self, latent: Float[Array, "batch seq q_rank"]) -> Heads:
        nope, rope = self.config.qk_nope_head_dim, self.config.qk_rope_head_dim
        plain, rotary = jnp.split(self.q_b_proj(latent).reshape(*latent.shape[:2], -1, nope + rope), [nope], axis=-1)
        return jnp.concatenate([plain, rotate_neighbours(rotary, self.config)], axis=-1)

    def _keys_and_values(self, x: Hidden) -> tuple[Heads, Heads]:
        nope = self.config.qk_nope_head_dim
        latent, rotary = jnp.split(self.kv_a_proj_with_mqa(x), [self.config.kv_lora_rank], axis=-1)
        latent, rotary = self.axes.gather((self.kv_a_layernorm(latent), rotary))
        per_head = self.kv_b_proj(latent).reshape(*latent.shape[:2], -1, nope + self.config.v_head_dim)
        plain, values = jnp.split(per_head, [nope], axis=-1)
        rotary = rotate_neighbours(rotary[:, :, None], self.config)  # One rotary key serves all heads.
        return jnp.concatenate([plain, jnp.repeat(rotary, plain.shape[2], axis=2)], axis=-1), values
