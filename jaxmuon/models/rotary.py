"""Rotary position embeddings over adjacent pairs, with YaRN (Peng et al., arXiv 2309.00071)."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmuon.models.config import RopeConfig


def rotate(x: Float[Array, "batch seq heads dim"], rope: RopeConfig) -> Float[Array, "batch seq heads dim"]:
    """Turns each pair (2j, 2j + 1) by its frequency times the position, which counts from 0."""
    _, seq, _, dim = x.shape
    angles = jnp.arange(seq, dtype=jnp.float32)[:, None, None] * _frequencies(dim, rope).astype(np.float32)
    cos, sin = _amplitude(rope) * jnp.cos(angles), _amplitude(rope) * jnp.sin(angles)
    u, v = jnp.unstack(x.reshape(*x.shape[:-1], dim // 2, 2), axis=-1)
    return jnp.stack([u * cos - v * sin, v * cos + u * sin], axis=-1).reshape(x.shape).astype(x.dtype)


def attention_gain(rope: RopeConfig) -> float:
    """YaRN's factor on the attention logits."""
    return _magnitude(rope, rope.mscale_all_dim or 0) ** 2


def _frequencies(dim: int, rope: RopeConfig) -> Float[np.ndarray, " pairs"]:
    pairs = np.arange(dim // 2)
    frequencies = rope.rope_theta ** (-2 * pairs / dim)
    if rope.factor is None or rope.original_max_position_embeddings is None:
        return frequencies
    # The pairs that make beta_fast and beta_slow turns over the original context bound a ramp to the slowed rate.
    fast, slow = (
        dim * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns)) / (2 * math.log(rope.rope_theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), dim - 1)
    ramp = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
    return frequencies * (1 - ramp + ramp / rope.factor)


def _amplitude(rope: RopeConfig) -> float:
    if rope.rope_type == "yarn" and rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _magnitude(rope, rope.mscale) / _magnitude(rope, rope.mscale_all_dim)
    return _magnitude(rope, 1)


def _magnitude(rope: RopeConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(rope.factor or 1, 1))
