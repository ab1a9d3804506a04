"""GLM-4.5 (arXiv 2508.06471) and GLM-4.7-Flash."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from jaxmuon.models.decoder.attention import GroupedAttentionConfig, LatentAttentionConfig
from jaxmuon.models.decoder.config import MtpConfig
from jaxmuon.models.decoder.experts import ListedExpertsConfig, SigmoidExpertsConfig
from jaxmuon.models.family import register
from jaxmuon.models.layers.rope import Rope
from jaxmuon.models.limits import Gain, Length


@register
class Glm4MoeConfig(MtpConfig, SigmoidExpertsConfig, GroupedAttentionConfig):
    """Grouped-query attention with RoPE on a part of each head, and sigmoid experts."""

    architecture = "Glm4MoeForCausalLM"

    model_type: Literal["glm4_moe"] = "glm4_moe"
    max_position_embeddings: Length = 131072
    rms_norm_eps: Gain = 1e-5
    routed_scaling_factor: Gain = 1.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False

    def attention_options(self) -> dict[str, Any]:
        return {"bias": self.attention_bias, "qk_norm_eps": self.rms_norm_eps if self.use_qk_norm else None}

    def rope(self) -> Rope:
        return dataclasses.replace(super().rope(), size=int(self.head_size * self.partial_rotary_factor))


@register
class Glm4MoeLiteConfig(MtpConfig, ListedExpertsConfig, LatentAttentionConfig):
    """Latent attention and sigmoid experts, as in DeepSeek-V3."""

    architecture = "Glm4MoeLiteForCausalLM"

    model_type: Literal["glm4_moe_lite"] = "glm4_moe_lite"
    max_position_embeddings: Length = 202752
    rms_norm_eps: Gain = 1e-5
    routed_scaling_factor: Gain = 1.8
    first_k_dense_replace: NonNegativeInt = 1
