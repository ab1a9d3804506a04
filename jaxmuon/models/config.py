"""GLM-5's sizes, under their Hugging Face names."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt


class Settings(pydantic.BaseModel):
    """Frozen settings that refuse unknown keys, and `true` or `"3"` for a number."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class RopeConfig(Settings):
    """Rotary frequencies. All but the first two settings are YaRN's."""

    rope_type: Literal["default", "yarn"] = "default"
    rope_theta: Annotated[float, pydantic.Field(gt=1)]
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.rope_type == "yarn" and not (self.factor and self.original_max_position_embeddings):
            raise ValueError("rope_type yarn needs factor and original_max_position_embeddings, such as 4 and 4096.")
        for name in ("factor", "attention_factor"):
            if self.rope_type == "default" and getattr(self, name):
                raise ValueError(f"{name} is a setting of YaRN. Set rope_type to yarn, or {name} to null.")
        return self


class Glm5Config(Settings):
    """The architecture that transformers calls `glm_moe_dsa`."""

    model_type: Literal["glm_moe_dsa"] = "glm_moe_dsa"
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    first_k_dense_replace: NonNegativeInt
    intermediate_size: PositiveInt

    num_attention_heads: PositiveInt
    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_parameters: RopeConfig

    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt

    n_routed_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    n_shared_experts: PositiveInt = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5

    num_nextn_predict_layers: Literal[0, 1] = 0
    tie_word_embeddings: bool = False
    rms_norm_eps: PositiveFloat = 1e-5
    initializer_range: PositiveFloat = 0.02
    pad_token_id: NonNegativeInt | None = None

    # Only carried through to an exported config.json.
    max_position_embeddings: PositiveInt = 202752
    bos_token_id: int | None = None
    eos_token_id: int | Annotated[tuple[int, ...], pydantic.Field(strict=False)] | None = None

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        rope, experts, groups = self.qk_rope_head_dim, self.n_routed_experts, self.n_group
        if rope % 2:
            raise ValueError(f"qk_rope_head_dim is {rope}, but rotation needs pairs. Set it to {rope + 1}.")
        if self.index_head_dim < rope:
            raise ValueError(f"index_head_dim is {self.index_head_dim}, below qk_rope_head_dim. Set it to {rope}.")
        if experts % groups or (groups > 1 and experts < 2 * groups):
            raise ValueError(
                f"n_routed_experts is {experts}, which does not divide into n_group = {groups} groups of two or more. "
                f"Set it to {max(experts + -experts % groups, 2 * groups)}."
            )
        if self.topk_group > groups:
            raise ValueError(f"topk_group is {self.topk_group}, more than n_group. Set it to {groups}.")
        if self.num_experts_per_tok > (eligible := experts // groups * self.topk_group):
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}, but a token has {eligible} experts to choose "
                f"from. Set it to {eligible} or fewer."
            )
        if self.pad_token_id is not None and self.pad_token_id >= self.vocab_size:
            raise ValueError(f"pad_token_id is {self.pad_token_id}, outside the vocabulary. Set it to null.")
        return self
