"""From logits to the next token: the likeliest, or a sample from the nucleus (Holtzman et al., arXiv 1904.09751)."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

NextLogits = Float[Array, "batch vocab"]
NextTokens = Int[Array, " batch"]
Scalar = Float[Array, ""] | float


def check_sampling(max_tokens: Any, temperature: Any, top_p: Any) -> None:
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, numbers.Integral) or max_tokens < 0:
        raise ValueError(f"max_tokens is {max_tokens!r}, but must be an integer, 0 or more.")
    if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
        raise ValueError(f"temperature is {temperature!r}, but must be 0, which is greedy, or a finite number above.")
    if not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
        raise ValueError(f"top_p is {top_p!r}, but must be above 0 and at most 1, which keeps every token.")


def check_key(key: Any) -> None:
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0
    is_raw = getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise ValueError(f"key is {key!r}, but a temperature above 0 needs one random key, such as jax.random.key(0).")


def choose(logits: NextLogits, temperature: float, top_p: float, key: Any, step: int) -> NextTokens:
    if temperature == 0:
        return jnp.argmax(logits, axis=-1)
    return _sample(logits, float(temperature), None if top_p == 1 else float(top_p), key, step)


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
def _sample(logits: NextLogits, temperature: Scalar, top_p: Scalar | None, key: Array, step: Array | int) -> NextTokens:
    gaps = logits - logits.max(-1, keepdims=True)
    scaled = jnp.where(gaps == 0, 0, gaps / temperature)  # A tiny temperature is 0 in float32.
    return jax.random.categorical(jax.random.fold_in(key, step), scaled if top_p is None else nucleus(scaled, top_p))
