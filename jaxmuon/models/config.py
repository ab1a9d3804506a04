"""The models' sizes, under their Hugging Face names."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt


class Settings(pydantic.BaseModel):
    """Frozen settings that refuse unknown keys, and `true` or `"3"` for a number."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_YARN_OPTIONS = "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"


class RopeConfig(Settings):
    """Rotary frequencies."""

    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3"] = "default"
    rope_theta: Annotated[float, pydantic.Field(gt=1)]
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: PositiveFloat | None = None

    def used(self) -> dict[str, Any]:
        """The settings of this type. transformers warns of any others."""
        names = {"rope_type", "rope_theta", *_ROPE_NEEDS[self.rope_type]}
        names |= {"original_max_position_embeddings"} if self.rope_type in ("yarn", "llama3") else set()
        return self.model_dump(
            include=names.union(_YARN_OPTIONS if self.rope_type == "yarn" else ()), exclude_none=True
        )

    @pydantic.model_validator(mode="after")
    def _check_type(self) -> Self:
        for name in _ROPE_NEEDS[self.rope_type]:
            if getattr(self, name) is None:
                raise ValueError(f"{name} is missing, which rope_type {self.rope_type} needs.")
        for name in ("factor", "attention_factor", "mscale_all_dim"):
            if getattr(self, name) and name not in self.used():
                raise ValueError(f"{name} is no setting of rope_type {self.rope_type}. Change that, or set it to null.")
        if self.rope_type == "llama3" and (self.low_freq_factor or 0) > (self.high_freq_factor or 0):
            raise ValueError("low_freq_factor is above high_freq_factor. Swap them.")
        return self


class DecoderConfig(Settings):
    """What the architectures share. `pretrained` is the folder or hub name that a run takes its first weights from."""

    pretrained: Annotated[str, pydantic.Field(min_length=1)] | None = None
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1e4)
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    rms_norm_eps: PositiveFloat = 1e-6
    initializer_range: PositiveFloat = 0.02
    pad_token_id: int | None = None

    # Only carried through to an exported config.json.
    bos_token_id: int | None = None
    eos_token_id: int | Annotated[tuple[int, ...], pydantic.Field(strict=False)] | None = None

    @pydantic.model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id is {self.pad_token_id}, outside the vocabulary. Set it to null.")
        return self


class LlamaConfig(DecoderConfig):
    model_type: Literal["llama"] = "llama"
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    num_nextn_predict_layers: ClassVar[int] = 0

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def is_dense(self, layer: int) -> bool:
        return True

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        heads = self.num_attention_heads
        if self.hidden_size % heads:  # transformers would refuse the exported model.
            raise ValueError(f"hidden_size is {self.hidden_size}, not a multiple of num_attention_heads = {heads}.")
        if heads % self.key_value_heads:
            raise ValueError(f"num_key_value_heads is {self.key_value_heads}, which does not divide {heads} heads.")
        if self.head_size % 2:
            raise ValueError(f"head_dim is {self.head_size}, but rotation needs pairs. Set it to {self.head_size + 1}.")
        return self


class Glm5Config(DecoderConfig):
    """The architecture that transformers calls `glm_moe_dsa`."""

    model_type: Literal["glm_moe_dsa"] = "glm_moe_dsa"
    first_k_dense_replace: NonNegativeInt
    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    num_nextn_predict_layers: Literal[0, 1] = 0

    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt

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

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace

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
        return self


ModelConfig = Glm5Config | LlamaConfig


def model_class(settings: dict[str, Any]) -> type[ModelConfig]:
    if (name := settings.get("model_type", "glm_moe_dsa")) not in ("glm_moe_dsa", "llama"):
        raise ValueError(f"model_type is {name!r}, but only glm_moe_dsa and llama are implemented.")
    return LlamaConfig if name == "llama" else Glm5Config
