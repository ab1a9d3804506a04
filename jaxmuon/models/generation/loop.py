"""The loop that chooses a token, appends it, and goes on until every row has stopped."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.core
import numpy as np
from jaxtyping import Array, Int

from jaxmuon.models.decoder.model import Decoder
from jaxmuon.models.generation.cached import CachedDecoder, Sequences
from jaxmuon.models.generation.sampling import check_key, check_sampling, choose
from jaxmuon.models.generation.stopping import Stopping, stopping_of
from jaxmuon.models.generation.uncached import UncachedModel


def generate(
    model: Any, input_ids: Any, max_tokens: int = 32, temperature: float = 0.0, top_p: float = 1.0, key: Any = None
) -> Int[Array, "batch length"]:
    """Continues each row, until it writes one of the model's stop tokens or `max_tokens` others.

    It compiles what it needs, so call it outside `jax.jit`. The built-in families use a key-value cache.

    Args:
        model: As `load_pretrained` gives it, or a causal `nnx.Module` that maps tokens to logits. Its stop tokens are
            the `eos_token_id` of its `generation_config.json`, or else of `model.config`.
        input_ids: Integers `[batch, seq]`. There is no padding mask, so the prompts must be of one length.
        max_tokens: The most that are added to a row.
        temperature: Divides the logits. At 0 the likeliest token is chosen, and `top_p` and `key` have no effect.
        top_p: Samples among the fewest likeliest tokens that have this probability in all.
        key: A JAX random key, which sampling needs.

    Returns:
        The prompts and their continuations, as in transformers. A row keeps its stop token, and is then filled with
        the `pad_token_id`, or else the first stop token. The result ends where the last row stops.

    Raises:
        ValueError: If an argument is out of range, or the model does not map tokens to logits.

    Example:
        >>> import jax
        >>> from jaxmuon.models import generate, load_pretrained
        >>> model = load_pretrained("my-model")
        >>> generate(model, [[5, 6, 7]], max_tokens=4, temperature=0.8, top_p=0.9, key=jax.random.key(0)).shape
        (1, 7)
    """
    prompts = _as_sequences(input_ids)
    columns = stream_tokens(model, prompts, max_tokens, temperature, top_p, key, stopping_of(model))
    return jax.device_put(np.column_stack([prompts, *columns]).astype(np.int32))


def stream_tokens(
    model: Any, prompts: Sequences, max_tokens: int, temperature: float, top_p: float, key: Any, stopping: Stopping
) -> Iterator[Int[np.ndarray, " batch"]]:
    """Each row's next token, step by step. The arguments are checked at once, and nothing runs until the first step."""
    check_sampling(max_tokens, temperature, top_p)
    if temperature:
        check_key(key)
    longest = prompts.shape[1] + max(int(max_tokens) - 1, 0)  # The last token is never read.
    next_logits = CachedDecoder(model) if isinstance(model, Decoder) else UncachedModel(model, longest)
    if (outside := prompts[(prompts < 0) | (prompts >= next_logits.vocab_size)]).size:
        raise ValueError(f"The prompt has token {outside[0]}, but the model's are 0 to {next_logits.vocab_size - 1}.")

    def steps(sequences: Sequences) -> Iterator[np.ndarray]:
        has_stopped = np.zeros(len(sequences), bool)
        for step in range(max_tokens):
            tokens = np.asarray(choose(next_logits(sequences), temperature, top_p, key, step), np.int32)
            yield np.where(has_stopped, stopping.filler, tokens) if has_stopped.any() else tokens
            has_stopped |= np.isin(tokens, stopping.tokens)
            if has_stopped.all():
                return
            sequences = np.column_stack([sequences, tokens])  # Not the filler, which may be outside the vocabulary.

    return steps(prompts.astype(np.int32))


def _as_sequences(input_ids: Any) -> Sequences:
    if isinstance(input_ids, jax.core.Tracer):
        raise ValueError("input_ids is traced, but the tokens decide the result's length. Call generate outside jit.")
    try:
        tokens = np.asarray(input_ids)
    except ValueError:
        raise ValueError("The rows of input_ids differ in length. Call generate once for each length.") from None
    if tokens.ndim != 2 or not tokens.size or not np.issubdtype(tokens.dtype, np.integer):
        raise ValueError(
            f"input_ids must be integers [batch, seq], and not empty, but are {tokens.dtype} {list(tokens.shape)}."
        )
    return tokens.astype(np.int64)
