"""GLM-5 (arXiv 2602.15763) and GLM-5.2."""

from typing import Literal

from jaxmuon.models.decoder.attention import IndexerConfig, LatentAttentionConfig
from jaxmuon.models.decoder.config import MtpConfig
from jaxmuon.models.decoder.experts import ListedExpertsConfig
from jaxmuon.models.family import register
from jaxmuon.models.limits import Gain, Length, Width


@register
class Glm5Config(MtpConfig, ListedExpertsConfig, IndexerConfig, LatentAttentionConfig):
    """DeepSeek-V3 with sparse attention. In GLM-5.2, most layers share an earlier layer's selection of keys."""

    architecture = "GlmMoeDsaForCausalLM"

    model_type: Literal["glm_moe_dsa"] = "glm_moe_dsa"
    q_lora_rank: Width
    max_position_embeddings: Length = 202752
    rms_norm_eps: Gain = 1e-5
