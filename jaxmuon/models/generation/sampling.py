"""From logits to the next token: the likeliest, or a sample from the nucleus (Holtzman et al., arXiv 1904.09751)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.generation.settings import GenerationSettings

NextLogits = Float[Array, "batch vocab"]
NextTokens = Int[Array, " batch"]
Scalar = Float[Array, ""] | float


NOT_FINITE = -1
"""In place of a token, for a row whose logits give no choice."""


def check_key(key: Any) -> None:
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0
    is_raw = getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise ValueError(f"key is {key!r}, but a temperature above 0 needs one random key, such as jax.random.key(0).")


def choose(logits: NextLogits, settings: GenerationSettings, key: Any, step: int) -> NextTokens:
    if settings.temperature == 0:
        return _likeliest(logits)
    top_p = None if settings.top_p == 1 else float(settings.top_p)
    top_k = min(settings.top_k, logits.shape[-1])
    return _sample(logits, float(settings.temperature), top_p, float(settings.min_p), key, step, top_k=top_k)


def nucleus(logits: NextLogits, top_p: Scalar) -> NextLogits:
    """Masks all but the fewest likeliest tokens whose probability reaches `top_p`, and any that tie with the last."""
    probabilities = jax.nn.softmax(logits)
    # Floats that are not negative have the order of their bits. To find the least one kept, a bit at a time, is ten
    # times as fast on a CPU as to sort the vocabulary.
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(done: Array | int, least: Array) -> Array:
        higher = least | jnp.int32(2**30 >> done)
        is_enough = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True) >= top_p
        return jnp.where(is_enough, higher, least)

    least = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(bits[:, :1]))
    return jnp.where(bits >= jnp.minimum(least, bits.max(-1, keepdims=True)), logits, -jnp.inf)


@jax.jit
def _likeliest(logits: NextLogits) -> NextTokens:
    return _unless_not_finite(logits, jnp.argmax(logits, axis=-1))


@jax.jit(static_argnames="top_k")
def _sample(
    logits: NextLogits,
    temperature: Scalar,
    top_p: Scalar | None,
    min_p: Scalar,
    key: Array,
    step: Array | int,
    *,
    top_k: int,
) -> NextTokens:
    """The filters come in transformers' order."""
    gaps = logits - logits.max(-1, keepdims=True)
    scaled = jnp.where(gaps == 0, 0, gaps / temperature)  # A tiny temperature is 0 in float32.
    if top_k:
        best, _ = jax.lax.top_k(scaled, top_k)
        scaled = jnp.where(scaled >= best[:, -1:], scaled, -jnp.inf)
    if top_p is not None:
        scaled = nucleus(scaled, top_p)
    scaled = jnp.where(scaled >= jnp.log(min_p), scaled, -jnp.inf)
    return _unless_not_finite(logits, jax.random.categorical(jax.random.fold_in(key, step), scaled))


def _unless_not_finite(logits: NextLogits, tokens: NextTokens) -> NextTokens:
    """A token may be ruled out by -inf, but not all of them."""
    is_sound = jnp.all(logits < jnp.inf, axis=-1) & jnp.any(logits > -jnp.inf, axis=-1)
    return jnp.where(is_sound, tokens, NOT_FINITE)
