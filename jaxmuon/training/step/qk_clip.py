"""QK-Clip, from Kimi K2 (arXiv 2507.20534): Muon's updates can let attention logits grow until a run diverges.

After each update, a head whose largest logit S over the batch passed the limit has its query and key weights scaled, so
that its logits shrink by gamma = limit / S. Each kind of attention knows which weights those are.
"""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models import PipelineLayer
from jaxmuon.models.layers.clipped import LARGEST_LOGITS, ClippableAttention
from pipeline import Place

MAX_STATS = (LARGEST_LOGITS,)
"""Those that a pipeline must reduce by their maximum."""


def sow_largest_logits(model: nnx.Module) -> bool:
    """Has each attention layer do so from now on, and returns whether there is any."""
    layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, ClippableAttention)]
    for layer in layers:
        layer.sows_logits = True
    return bool(layers)


def largest_logit(stats: Mapping[str, Any]) -> Float[Array, ""]:
    return jnp.concatenate([heads for path, heads in stats.items() if path.endswith(f"/{LARGEST_LOGITS}")]).max()


class QkClip:
    """Holds the logits of the attention in these `layers` to the `limit`. The `held` weights keep their bits."""

    def __init__(
        self, limit: float, layers: Mapping[str, PipelineLayer], places: Mapping[str, Place], held: Collection[str]
    ) -> None:
        self._limit = limit
        self._places = places
        self._held = held
        # Multi-token prediction uses one module at several depths. Its weights have the path of the first use.
        self._uses: dict[ClippableAttention, list[str]] = collections.defaultdict(list)
        for name, layer in layers.items():
            for keys, module in nnx.iter_modules(layer.module):
                if isinstance(module, ClippableAttention):
                    self._uses[module].append("/".join([name, *map(str, keys)]))
        if not self._uses:
            raise ValueError("optimizer.qk_clip needs jaxmuon's own attention, which this model lacks. Set it to null.")

    def clip(self, params: dict[str, Array], stats: Mapping[str, Any]) -> dict[str, Array]:
        by_stack: dict[str, dict[Place, Array]] = collections.defaultdict(dict)
        for module, uses in self._uses.items():
            gamma = self._limit / jnp.maximum(_largest_logits(uses, stats), self._limit)
            for name, factors in module.clip_factors(gamma).items():
                path = f"{uses[0]}/{name}"
                if path not in self._held:
                    place = self._places[path]
                    by_stack[place.stack][place] = factors
        return params | {stack: _scale_columns(params[stack], factors) for stack, factors in by_stack.items()}


def _largest_logits(uses: list[str], stats: Mapping[str, Any]) -> Float[Array, " heads"]:
    return jnp.stack([stats[f"{use}/{LARGEST_LOGITS}"] for use in uses]).max(0)


def _scale_columns(stack: Array, factors: Mapping[Place, Array]) -> Array:
    """Only the factors are arranged by stage and slot, so that no weight leaves its device."""
    place, first = next(iter(factors.items()))
    if place.stage is None:
        return stack * first
    by_slot = {(place.stage, place.slot): own for place, own in factors.items()}
    rows = jnp.stack([by_slot.get(slot, jnp.ones_like(first)) for slot in np.ndindex(stack.shape[:2])])
    return stack * rows.reshape(*stack.shape[:2], *(1,) * (stack.ndim - 3), -1)
