"""Language models as Flax NNX modules, to and from Hugging Face folders, and the way to add a family of your own."""

from jaxmuon.models import families  # noqa: F401  Importing them registers them.
from jaxmuon.models.batch import Batch
from jaxmuon.models.family import ModelConfig, PipelineLayer, register
from jaxmuon.models.generation import generate
from jaxmuon.models.hf.folders import load_pretrained, save_pretrained
from jaxmuon.models.weights import declare

__all__ = [
    "Batch",
    "ModelConfig",
    "PipelineLayer",
    "declare",
    "generate",
    "load_pretrained",
    "register",
    "save_pretrained",
]
