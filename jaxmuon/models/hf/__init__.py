"""Hugging Face folders: `config.json` and safetensors. These names serve the trainer, and are not public."""

from jaxmuon.models.hf.folders import (
    SHARD_BYTES,
    companion_files,
    model_with,
    pretrained_config,
    write_model,
)
from jaxmuon.models.hf.generation import with_special_tokens
from jaxmuon.models.hf.peft import ADAPTER_CONFIG, Base, write_adapter
from jaxmuon.models.hf.pretrained_weights import PretrainedWeights, adapters_base, as_digest

__all__ = [
    "ADAPTER_CONFIG",
    "SHARD_BYTES",
    "Base",
    "PretrainedWeights",
    "adapters_base",
    "as_digest",
    "companion_files",
    "model_with",
    "pretrained_config",
    "with_special_tokens",
    "write_adapter",
    "write_model",
]
