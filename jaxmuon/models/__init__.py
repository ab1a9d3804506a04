"""GLM-5 and Llama as Flax NNX modules, read from and written to Hugging Face folders."""

from jaxmuon.models.huggingface import load_pretrained, save_pretrained

__all__ = ["load_pretrained", "save_pretrained"]
