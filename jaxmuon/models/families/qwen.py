"""Qwen2 and Qwen2.5, and Qwen3 with and without experts."""

from typing import Any, Literal

from jaxmuon.models.decoder.attention import GroupedAttentionConfig
from jaxmuon.models.decoder.experts import SoftmaxExpertsConfig
from jaxmuon.models.family import register
from jaxmuon.models.limits import HeadWidth, Length


class QwenConfig(GroupedAttentionConfig):
    """Releases name a sliding window, which counts only under `use_sliding_window`."""

    max_position_embeddings: Length = 32768

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings.pop("sliding_window", None)
        return super().from_transformers(settings)

    def to_transformers(self) -> dict[str, Any]:
        return super().to_transformers() | {"use_sliding_window": False}


@register
class Qwen2Config(QwenConfig):
    """Llama with biases on queries, keys and values."""

    architecture = "Qwen2ForCausalLM"

    model_type: Literal["qwen2"] = "qwen2"

    def attention_options(self) -> dict[str, Any]:
        return {"bias": True}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings.pop("attention_bias", None)  # transformers ignores it.
        return super().from_transformers(settings)

    def to_transformers(self) -> dict[str, Any]:
        return super().to_transformers() | {"attention_bias": True}


@register
class Qwen3Config(QwenConfig):
    """Llama with QK-norm."""

    architecture = "Qwen3ForCausalLM"

    model_type: Literal["qwen3"] = "qwen3"
    head_dim: HeadWidth | None = 128

    def attention_options(self) -> dict[str, Any]:
        return {"qk_norm_eps": self.rms_norm_eps}


@register
class Qwen3MoeConfig(SoftmaxExpertsConfig, QwenConfig):
    """Qwen3 with softmax experts."""

    architecture = "Qwen3MoeForCausalLM"

    model_type: Literal["qwen3_moe"] = "qwen3_moe"

    def attention_options(self) -> dict[str, Any]:
        return {"qk_norm_eps": self.rms_norm_eps}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        # Qwen3-Coder spells out what is true of the whole family.
        for key, value in {"shared_expert_intermediate_size": 0, "use_qk_norm": True}.items():
            if settings.get(key) == value:
                del settings[key]
        return super().from_transformers(settings)
