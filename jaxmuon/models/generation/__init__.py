"""Continues sequences of tokens. Of these names only `generate` is public, and the others serve the commands."""

from jaxmuon.models.generation.likelihoods import Continuation, Likelihood, likelihoods
from jaxmuon.models.generation.loop import generate, stream_tokens, token_budget
from jaxmuon.models.generation.settings import GenerationSettings, check_asked, choose_settings, parse_generation_config
from jaxmuon.models.generation.stopping import Stopping, stopping_of

__all__ = [
    "Continuation",
    "GenerationSettings",
    "Likelihood",
    "Stopping",
    "check_asked",
    "choose_settings",
    "generate",
    "likelihoods",
    "parse_generation_config",
    "stopping_of",
    "stream_tokens",
    "token_budget",
]
