"""Continues sequences of tokens. Of these names only `generate` is public, and the others serve the command."""

from jaxmuon.models.generation.loop import generate, stream_tokens
from jaxmuon.models.generation.sampling import check_sampling
from jaxmuon.models.generation.stopping import Stopping, stopping_of

__all__ = ["Stopping", "check_sampling", "generate", "stopping_of", "stream_tokens"]
