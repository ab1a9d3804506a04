"""The loop that chooses a token, appends it, and goes on until every row has stopped."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmuon.models.decoder.model import Decoder
from jaxmuon.models.family import ModelConfig
from jaxmuon.models.generation.cached import CachedDecoder, Sequences
from jaxmuon.models.generation.penalties import penalized
from jaxmuon.models.generation.sampling import NOT_FINITE, check_key, choose
from jaxmuon.models.generation.settings import GenerationSettings, check_asked, choose_settings, generation_config_of
from jaxmuon.models.generation.stopping import Stopping, stopping_of
from jaxmuon.models.generation.uncached import UncachedModel
from jaxmuon.models.inputs import as_mask, as_tokens, check_vocabulary

_DEFAULT_MAX_TOKENS = 32


def generate(
    model: Any,
    input_ids: Any,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    key: Any = None,
    *,
    attention_mask: Any = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    use_generation_config: bool = True,
    past_max_positions: bool = False,
) -> Int[Array, "batch length"]:
    """Continues each row, until it writes one of the model's stop tokens or `max_tokens` others.

    It compiles what it needs, so call it outside `jax.jit`. The built-in families use a key-value cache.

    Args:
        model: As `load_pretrained` gives it, or a causal `nnx.Module` that maps tokens to logits. Its stop tokens are
            the `eos_token_id` of its `generation_config.json`, or else of `model.config`.
        input_ids: Integers `[batch, seq]`.
        max_tokens: The most that are added to a row. By default 32, or fewer if the generation config says so or the
            model has no more positions.
        temperature: Divides the logits. At 0 the likeliest token is chosen, and `top_p`, `top_k` and `key` do nothing.
            By default it is 0, unless `top_p` or `top_k` asks for sampling.
        top_p: Samples among the fewest likeliest tokens that have this probability in all.
        key: A JAX random key, which sampling needs.
        attention_mask: 1 for a token and 0 for padding, on either side. Each row goes on as it would alone.
        top_k: Samples among so many likeliest tokens, or with 0 among all.
        repetition_penalty: Divides the positive logits of the tokens that a row has, and multiplies the negative.
        use_generation_config: Whether the model's `generation_config.json` gives the settings that are None, and any
            others. Its stop tokens count either way.
        past_max_positions: Allows more positions than the model's config says that it has.

    Returns:
        The prompts and their continuations, as in transformers. A row keeps its stop token, and is then filled with
        the `pad_token_id`, or else the first stop token. The result ends where the last row stops.

    Raises:
        ValueError: If an argument is out of range, or the model does not map tokens to logits.
        FloatingPointError: If the logits are not finite.

    Example:
        >>> import jax
        >>> from jaxmuon.models import generate, load_pretrained
        >>> model = load_pretrained("my-model")
        >>> generate(model, [[5, 6, 7]], max_tokens=4, temperature=0.8, top_p=0.9, key=jax.random.key(0)).shape
        (1, 7)
    """
    prompts = as_tokens(input_ids)
    is_real = as_mask(attention_mask, prompts.shape)
    if not (isinstance(prompts, np.ndarray) and isinstance(is_real, np.ndarray)):
        raise ValueError("input_ids is traced, but the tokens decide the result's length. Call generate outside jit.")
    asked = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "repetition_penalty": repetition_penalty}
    settings = choose_settings(generation_config_of(model) if use_generation_config else {}, asked, sample=False)
    has_limit = isinstance(getattr(model, "config", None), ModelConfig) and not past_max_positions
    limit = model.config.max_positions() if has_limit else None
    count = token_budget(max_tokens, _DEFAULT_MAX_TOKENS, int(is_real.sum(1).max()), settings, limit)
    columns = stream_tokens(model, prompts, is_real, count, settings, key, stopping_of(model))
    return jax.device_put(np.column_stack([prompts, *columns]).astype(np.int32))


def token_budget(
    asked: int | None, default: int, prompt_length: int, settings: GenerationSettings, max_positions: int | None
) -> int:
    """The most tokens to write. A `default` gives way to the model's limits, and what is `asked` is held to them."""
    check_asked({"max_tokens": asked})
    room = math.inf if max_positions is None else max_positions - prompt_length + 1  # The last token is never read.
    if room < (1 if asked is None else asked):
        remedy = f"Ask for at most {room} tokens" if room > 0 else "Shorten the prompt"
        raise ValueError(
            f"The model has {max_positions} positions, and the prompt takes {prompt_length}. {remedy}, or to go beyond "
            "them, add --past-max-positions, or past_max_positions=True."
        )
    if asked is not None:
        return int(asked)
    if settings.max_new_tokens is not None:
        default = min(default, settings.max_new_tokens)
    elif settings.max_length is not None and settings.max_length > prompt_length:
        default = min(default, settings.max_length - prompt_length)
    return int(min(default, room))


def stream_tokens(
    model: Any,
    prompts: Sequences,
    is_real: Bool[np.ndarray, "batch length"],
    max_tokens: int,
    settings: GenerationSettings,
    key: Any,
    stopping: Stopping,
) -> Iterator[Int[np.ndarray, " batch"]]:
    """Each row's next token, step by step. The arguments are checked at once, and nothing runs until the first step."""
    if settings.temperature:
        check_key(key)
    lengths = is_real.sum(1)
    if not lengths.all():
        raise ValueError(f"attention_mask leaves row {lengths.argmin()} no token to go on from.")
    padding = lengths.max() - lengths
    longest = int(lengths.max()) + max(max_tokens - 1, 0)  # The last token is never read.
    next_logits = (
        CachedDecoder(model, padding) if isinstance(model, Decoder) else UncachedModel(model, longest, padding)
    )
    check_vocabulary(prompts, is_real, next_logits.vocab_size)

    def steps(sequences: Sequences) -> Iterator[np.ndarray]:
        has_stopped = np.zeros(len(sequences), bool)
        for step in range(max_tokens):
            rows = [row[start:] for row, start in zip(sequences, padding, strict=True)]
            logits = penalized(next_logits(sequences), rows, step, settings, stopping.tokens)
            tokens = np.asarray(choose(logits, settings, key, step), np.int32)
            if np.any((tokens == NOT_FINITE) & ~has_stopped):
                raise FloatingPointError(
                    f"The logits for new token {step + 1} are not finite. The model's weights may be ruined."
                )
            yield np.where(has_stopped, stopping.filler, tokens) if has_stopped.any() else tokens
            has_stopped |= np.isin(tokens, stopping.tokens)
            if has_stopped.all():
                return
            # Not the filler, which may be outside the vocabulary.
            sequences = np.column_stack([sequences, np.maximum(tokens, 0)])

    left_padded = np.zeros((len(prompts), lengths.max()), np.int32)
    left_padded[np.arange(lengths.max()) >= padding[:, None]] = prompts[is_real]
    return steps(left_padded)
