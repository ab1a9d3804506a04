"""The base of every section of a config, and the section that families read besides their own."""

from typing import Annotated, Literal

import pydantic
from pydantic import Field, NonNegativeFloat

__all__ = ["LossConfig", "Settings"]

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
