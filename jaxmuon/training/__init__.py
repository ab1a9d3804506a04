"""Training from Python, as the `jaxmuon` command does it."""

from jaxmuon.training.checkpoint.export import export
from jaxmuon.training.trainer import train

__all__ = ["export", "train"]
