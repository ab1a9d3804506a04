"""GLM-5 as a Flax NNX module, read from and written to Hugging Face folders."""

from jaxmuon.models.huggingface import load_pretrained, save_pretrained

__all__ = ["load_pretrained", "save_pretrained"]
