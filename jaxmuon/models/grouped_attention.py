"""Llama's grouped-query attention."""

import jax
from flax import nnx

from jaxmuon.models.axes import Axes
from jaxmuon.models.causal import Heads, Mask, attend, map_queries
from jaxmuon.models.config import LlamaConfig
from jaxmuon.models.parts import Hidden, Init
from jaxmuon.models.rotary import rotate_halves


class GroupedAttention(nnx.Module):
    def __init__(self, config: LlamaConfig, init: Init, axes: Axes) -> None:
        self.config, self.axes = config, axes
        self.q_proj = init.linear(config.hidden_size, config.num_attention_heads * config.head_size)
        self.k_proj = init.linear(config.hidden_size, config.key_value_heads * config.head_size)
        self.v_proj = init.linear(config.hidden_size, config.key_value_heads * config.head_size)
        self.o_proj = init.linear(config.num_attention_heads * config.head_size, config.hidden_size)

    @jax.named_scope("attention")
    def __call__(self, x: Hidden) -> tuple[Hidden, None]:
        """Returns the output, and no indexer's loss."""
        x = self.axes.gather(x)
        shape = *x.shape[:2], -1, self.config.head_size
        queries, keys = (rotate_halves(proj(x).reshape(shape), self.config) for proj in (self.q_proj, self.k_proj))
        mixed = map_queries(self._attend, queries, (keys, self.v_proj(x).reshape(shape)))
        return self.axes.scatter(self.o_proj(jax.lax.collapse(mixed, 2))), None

    def _attend(self, queries: Heads, key_side: tuple[Heads, Heads], causal: Mask) -> Heads:
        return attend(queries, *key_side, causal, self.config.head_size**-0.5)[0]
