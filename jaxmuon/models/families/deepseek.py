"""DeepSeek-V3 (arXiv 2412.19437), whose architecture Moonlight and Kimi K2 share, and V3.2 (arXiv 2512.02556)."""

import dataclasses
from typing import Any, Literal

from jaxmuon.models.decoder.attention import IndexerConfig, LatentAttentionConfig
from jaxmuon.models.decoder.config import MtpConfig
from jaxmuon.models.decoder.experts import ListedExpertsConfig, SigmoidExpertsConfig
from jaxmuon.models.family import register
from jaxmuon.models.layers.rope import Rope
from jaxmuon.models.limits import ExpertCount, Length, Width


@register
class DeepseekV3Config(MtpConfig, SigmoidExpertsConfig, LatentAttentionConfig):
    """Latent attention and sigmoid experts. Moonlight has no query latent."""

    architecture = "DeepseekV3ForCausalLM"
    other_model_types = ("kimi_k2",)

    model_type: Literal["deepseek_v3"] = "deepseek_v3"
    max_position_embeddings: Length = 4096
    n_group: ExpertCount = 8
    topk_group: ExpertCount = 4

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings.pop("auto_map", None)  # Releases name code of their own, from before transformers had this family.
        return super().from_transformers(settings)


@register
class DeepseekV32Config(MtpConfig, ListedExpertsConfig, IndexerConfig, LatentAttentionConfig):
    """V3 with sparse attention. Unlike GLM-5's, its indexer has half-split RoPE, and every layer has its own."""

    architecture = "DeepseekV32ForCausalLM"

    model_type: Literal["deepseek_v32"] = "deepseek_v32"
    q_lora_rank: Width
    max_position_embeddings: Length = 163840
    n_group: ExpertCount = 8
    topk_group: ExpertCount = 4
    indexer_types: None = None

    def indexer_rope(self) -> Rope:
        return dataclasses.replace(self.rope(), interleaved=False)
