"""The base of every section of a config, and the sections that models read besides their own."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat

__all__ = ["LoraConfig", "LossConfig", "PreferenceLoss", "Settings"]

MtpInput = Literal["before_norm", "after_norm"]


class Settings(pydantic.BaseModel):
    """Frozen settings that refuse unknown keys, and `true` or `"3"` for a number."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class LossConfig(Settings):
    """The section `loss`. The defaults are those of MindSpeed-LLM's pretraining script for GLM-5."""

    mtp_weight: NonNegativeFloat = 0.3
    mtp_depths: Annotated[int, Field(ge=1, le=16)] = 1
    mtp_input: MtpInput = "before_norm"
    balance_weight: NonNegativeFloat = 1e-4
    indexer_weight: NonNegativeFloat = 1.0
    z_weight: NonNegativeFloat = 0.0
    expert_bias_rate: NonNegativeFloat = 1e-3
    dense_attention: bool = False
    dpo_beta: PositiveFloat = 0.1
    reference: Annotated[str, Field(min_length=1)] | None = None


class PreferenceLoss(LossConfig):
    """That section in a run on pairs, whose loss is DPO's. No further token is predicted."""

    mtp_depths: int = 0

    @classmethod
    def of(cls, loss: LossConfig) -> Self:
        return cls(**loss.model_dump(exclude={"mtp_depths"}))


class LoraConfig(Settings):
    """The section `lora`. Without a `rank` there are no adapters."""

    rank: Annotated[int, Field(gt=0, le=2**14)] | None = None
    alpha: PositiveFloat | None = None
    targets: Annotated[list[str], Field(min_length=1)] | None = None

    @property
    def scale(self) -> float:
        """The factor on an adapter's product. `alpha` is by default twice the rank."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    def is_like(self, other: Self) -> bool:
        return (self.rank, self.scale, self.targets) == (other.rank, other.scale, other.targets)

    @pydantic.field_validator("targets", mode="before")
    @classmethod
    def _take_one_glob(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check_has_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.targets):
            key = "alpha" if self.alpha else "targets"
            raise ValueError(f"{key} is set, but there is no rank. Set lora.rank, or for no adapters, lora={{}}.")
        return self
