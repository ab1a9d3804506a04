"""Rotary position embeddings (RoPE), with the scalings of transformers. YaRN is from Peng et al., arXiv 2309.00071."""

import dataclasses
import math
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from jaxmuon.models.axes import MeshAxes
from jaxmuon.models.layers.cache import LayerCache
from jaxmuon.models.limits import Length, Scale
from jaxmuon.models.ops.attention.causal import Documents, Heads
from jaxmuon.models.settings import Settings

Pairs = Float[Array, "batch seq heads pairs"]


class StripePositions(NamedTuple):
    """Those of this device's stripe of sequences of this `length`."""

    positions: Int[Array, "batch stripe"]
    length: int


Positions = Documents | LayerCache | StripePositions | None
"""What gives tokens their positions. With None, each row counts from 0."""
_Mscale = Annotated[float, pydantic.Field(ge=0, le=1e9)]

_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_YARN_OPTIONS = "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"


class RopeConfig(Settings):
    """Rotary frequencies."""

    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3"] = "default"
    rope_theta: Annotated[float, pydantic.Field(gt=1)]
    factor: Scale | None = None
    original_max_position_embeddings: Length | None = None
    low_freq_factor: Scale | None = None
    high_freq_factor: Scale | None = None
    beta_fast: Scale = 32.0
    beta_slow: Scale = 1.0
    mscale: _Mscale | None = None
    mscale_all_dim: _Mscale | None = None
    attention_factor: Scale | None = None

    def used(self) -> dict[str, Any]:
        """The settings of this type. transformers warns of any others."""
        names = {"rope_type", "rope_theta", *_ROPE_NEEDS[self.rope_type]}
        names |= {"original_max_position_embeddings"} if self.rope_type in ("yarn", "llama3") else set()
        return self.model_dump(
            include=names.union(_YARN_OPTIONS if self.rope_type == "yarn" else ()), exclude_none=True
        )

    @pydantic.model_validator(mode="after")
    def _check_type(self) -> Self:
        for name in _ROPE_NEEDS[self.rope_type]:
            if getattr(self, name) is None:
                raise ValueError(f"{name} is missing, which rope_type {self.rope_type} needs.")
        for name in ("factor", "attention_factor", "mscale_all_dim"):
            if getattr(self, name) and name not in self.used():
                raise ValueError(f"{name} is no setting of rope_type {self.rope_type}. Change that, or set it to null.")
        if self.rope_type == "llama3" and (self.low_freq_factor or 0) > (self.high_freq_factor or 0):
            raise ValueError("low_freq_factor is above high_freq_factor. Swap them.")
        return self


@dataclasses.dataclass(frozen=True)
class Rope:
    """Turns pairs among the first `size` entries of each head, by the pair's frequency times the position.

    Attributes:
        config: The frequencies.
        max_positions: The model's context, which some scalings depend on.
        size: How many entries are turned.
        interleaved: Whether entries 2j and 2j + 1 form a pair, as in GLM-5. Llama's half-split RoPE pairs each entry
            of the first half with its like in the second.
    """

    config: RopeConfig
    max_positions: int
    size: int
    interleaved: bool

    def __call__(self, x: Heads, places: Positions) -> Heads:
        if x.shape[-1] > self.size:
            front, rest = jnp.split(x, [self.size], axis=-1)
            return jnp.concatenate([self(front, places), rest], axis=-1)
        if self.interleaved:
            u, v = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
            return jnp.stack(self._turn(u, v, places), axis=-1).reshape(x.shape).astype(x.dtype)
        u, v = jnp.split(x, 2, axis=-1)
        return jnp.concatenate(self._turn(u, v, places), axis=-1).astype(x.dtype)

    @property
    def logit_gain(self) -> float:
        """YaRN's factor on the logits of latent attention."""
        return _magnitude(self.config, self.config.mscale_all_dim or 0.0) ** 2

    def is_stretched(self, seq: int) -> bool:
        """Whether the frequencies depend on this length, so that no key of a shorter sequence is of use."""
        return self.config.rope_type == "dynamic" and seq > self.max_positions

    def _turn(self, u: Pairs, v: Pairs, places: Positions) -> tuple[Pairs, Pairs]:
        seq = places.length if isinstance(places, LayerCache | StripePositions) else u.shape[1]
        positions = jnp.arange(seq) if places is None else places.positions
        angles = positions.astype(jnp.float32)[..., None, None] * self._frequencies(seq).astype(np.float32)
        cos, sin = (_amplitude(self.config) * wave(angles) for wave in (jnp.cos, jnp.sin))
        return u * cos - v * sin, v * cos + u * sin

    def _frequencies(self, seq: int | Int[Array, ""]) -> Float[np.ndarray | Array, " pairs"]:
        rope = self.config
        count = self.size // 2
        pairs = np.arange(count)
        plain = rope.rope_theta ** (-pairs / count)
        factor = rope.factor or 1
        context = rope.original_max_position_embeddings or self.max_positions
        match rope.rope_type:
            case "default" | "linear":
                slowed = 1
            case "dynamic":
                stretch = 1 + factor * (seq / self.max_positions - 1) * (seq > self.max_positions)
                return plain * stretch ** (-pairs / max(count - 1, 1))
            case "llama3":
                turns = context * plain / (2 * math.pi)
                slowed = np.interp(turns, [rope.low_freq_factor or 0, rope.high_freq_factor or 0], [1, 0])
            case "yarn":
                # The pairs that make beta_fast and beta_slow turns over the context bound a ramp to the slowed rate.
                fast, slow = (
                    count * math.log(context / (2 * math.pi * turns), rope.rope_theta)
                    for turns in (rope.beta_fast, rope.beta_slow)
                )
                low = max(math.floor(fast), 0)
                high = min(math.ceil(slow), 2 * count - 1)
                slowed = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        return plain * (1 - slowed + slowed / factor)


def own_positions(documents: Documents | None, stripe_length: int, axes: MeshAxes) -> Positions:
    """Those of the tokens that this device computes."""
    if axes.context is None:
        return documents
    length = stripe_length * axes.context.size
    positions = jnp.arange(length)[None] if documents is None else documents.positions
    return StripePositions(axes.own_stripe(positions), length)


def _amplitude(rope: RopeConfig) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _magnitude(rope, rope.mscale) / _magnitude(rope, rope.mscale_all_dim)
    return _magnitude(rope, 1.0)


def _magnitude(rope: RopeConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(rope.factor or 1, 1))
