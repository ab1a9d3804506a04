"""Llama, and Mistral, which differs only in its sliding window."""

from typing import Any, Literal, Self

import pydantic

from jaxmuon.models.decoder.attention import GroupedAttentionConfig
from jaxmuon.models.family import register
from jaxmuon.models.limits import Length


@register
class LlamaConfig(GroupedAttentionConfig):
    """Grouped-query attention and dense feed-forward networks."""

    architecture = "LlamaForCausalLM"

    model_type: Literal["llama"] = "llama"

    @pydantic.model_validator(mode="after")
    def _check_width(self) -> Self:
        heads = self.num_attention_heads
        if self.hidden_size % heads:  # transformers would refuse the exported model.
            raise ValueError(f"hidden_size is {self.hidden_size}, not a multiple of num_attention_heads = {heads}.")
        return self


@register
class MistralConfig(GroupedAttentionConfig):
    """Llama, with a sliding window in every layer, if there is one."""

    architecture = "MistralForCausalLM"

    model_type: Literal["mistral"] = "mistral"
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {"sliding_window": None}
