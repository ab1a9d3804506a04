"""DeepSeek-V3 (arXiv 2412.19437), whose architecture Moonlight and Kimi K2 share."""

from typing import Any, Literal

from jaxmuon.models.decoder.attention import LatentAttentionConfig
from jaxmuon.models.decoder.config import MtpConfig
from jaxmuon.models.decoder.experts import SigmoidExpertsConfig
from jaxmuon.models.family import register
from jaxmuon.models.limits import ExpertCount, Length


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
