"""What `KEY=VALUE` may set where a model only writes or scores text. The keys are those of a run's config."""

from collections.abc import Sequence
from typing import Annotated, Literal

import pydantic
from pydantic import Field

from jaxmuon.models.settings import Settings
from jaxmuon.training.config.files import read_overrides, validated
from jaxmuon.training.config.settings import MeshConfig, Name

_KEYS = ("dtype", "mesh", "batch.size", "data.chat_template_kwargs", "model.revision")


class _Batch(Settings):
    size: Annotated[int, Field(gt=0, le=2**16)] = 16


class _Data(Settings):
    chat_template_kwargs: dict[str, pydantic.JsonValue] = Field(default_factory=dict)


class _Model(Settings):
    revision: Name | None = None


class InferenceSettings(Settings):
    dtype: Literal["float32", "bfloat16"] = "float32"
    mesh: MeshConfig = MeshConfig()
    batch: _Batch = _Batch()
    data: _Data = _Data()
    model: _Model = _Model()


def inference_settings(overrides: Sequence[str]) -> InferenceSettings:
    for key in (override.partition("=")[0] for override in overrides if "=" in override):
        if not f"{key}.".startswith(tuple(f"{known}." for known in _KEYS)):
            raise ValueError(f"{key} is not a setting of this command. It takes {', '.join(_KEYS)}.")
    return validated(InferenceSettings, read_overrides(overrides))
