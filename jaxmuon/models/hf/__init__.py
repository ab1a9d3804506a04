"""Hugging Face folders: `config.json` and safetensors. These names serve the trainer, and are not public."""

from jaxmuon.models.hf.folders import (
    SHARD_BYTES,
    PretrainedWeights,
    companion_files,
    model_with,
    pretrained_config,
    write_model,
)
from jaxmuon.models.hf.generation import with_special_tokens

__all__ = [
    "SHARD_BYTES",
    "PretrainedWeights",
    "companion_files",
    "model_with",
    "pretrained_config",
    "with_special_tokens",
    "write_model",
]
