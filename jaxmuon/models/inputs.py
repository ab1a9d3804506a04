"""Checks the tokens and the padding mask that a caller gives a model, as far as their values are known."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np


def as_tokens(input_ids: Any) -> Any:
    """A NumPy array, unless it is traced or lies on other hosts."""
    try:
        tokens = _on_host_if_known(input_ids)
    except ValueError:
        raise ValueError("The rows of input_ids differ in length. Pad them, and give an attention_mask.") from None
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"input_ids must be integers [batch, seq], and not empty, but are {tokens.dtype} {list(tokens.shape)}."
        )
    return tokens


def as_mask(attention_mask: Any, shape: tuple[int, ...]) -> Any:
    """True for a token and False for padding, as `as_tokens` would hold it."""
    if attention_mask is None:
        return np.ones(shape, bool)
    mask = _on_host_if_known(attention_mask)
    if mask.shape != shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}, but input_ids have {list(shape)}.")
    if isinstance(mask, np.ndarray):
        if not np.isin(mask, (0, 1)).all():
            raise ValueError("attention_mask must be 1 for a token and 0 for padding.")
        if np.any(np.count_nonzero(np.diff(mask != 0, axis=1, prepend=False), axis=1) > 2):
            raise ValueError("attention_mask has padding between tokens, but may have it only before and after them.")
    return mask != 0


def check_vocabulary(tokens: Any, is_real: Any, vocab_size: int) -> None:
    """Padding may be any number."""
    if isinstance(tokens, np.ndarray) and isinstance(is_real, np.ndarray):
        outside = tokens[is_real & ((tokens < 0) | (tokens >= vocab_size))]
        if outside.size:
            raise ValueError(f"The input has token {outside[0]}, but the model's are 0 to {vocab_size - 1}.")


def _on_host_if_known(values: Any) -> Any:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    if is_traced or not getattr(values, "is_fully_addressable", True):
        return jnp.asarray(values)
    return np.asarray(values)
