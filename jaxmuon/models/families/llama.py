"""Llama, and Mistral, which differs only in its sliding window."""

from typing import Any, Literal, Self

import pydantic

from jaxmuon.models.decoder.attention import GroupedAttentionConfig
from jaxmuon.models.family import register
from jaxmuon.models.limits import Length
from jaxmuon.models.settings import LossConfig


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
    """Llama, for sequences that fit in the sliding window, if there is one."""

    architecture = "MistralForCausalLM"

    model_type: Literal["mistral"] = "mistral"
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096

    def attention_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}

    def for_training(self, seq_len: int, loss: LossConfig) -> Self:
        if (window := self.sliding_window) and seq_len > window:
            raise ValueError(
                f"data.seq_len is {seq_len}, but a model.sliding_window that cuts a sequence short is not implemented. "
                f"Set data.seq_len to {window}, or model.sliding_window to null to attend to all of it."
            )
        return super().for_training(seq_len, loss)

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        return super().small_sizes(unit, tensor, expert) | {"sliding_window": None}
