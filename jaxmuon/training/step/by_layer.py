"""The metrics that a step gives for each layer, by which a run that diverges can say where."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmuon.models.decoder.objective import EXPERT_LOAD, MEAN_SQUARE, load_over_mean
from jaxmuon.models.layers.clipped import LARGEST_LOGITS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLayer:
    """One vector, so that the host fetches one array and not one for each layer."""

    values: Any
    layers: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def tolist(self) -> list[float]:
        return self.values.tolist()


def sown_by_layer(stats: Mapping[str, Any], layers: Sequence[str], microbatches: int) -> dict[str, ByLayer]:
    """From the `stats` that are there."""
    summaries: dict[str, tuple[str, Callable[[Array], Array]]] = {
        "activation_rms": (MEAN_SQUARE, lambda total: jnp.sqrt(total[0] / microbatches)),
        "max_attention_logit": (LARGEST_LOGITS, jnp.max),
        "max_expert_load": (EXPERT_LOAD, load_over_mean),
    }
    metrics = {}
    for metric, (name, summarize) in summaries.items():
        found = {_layer_of(path, layers): value for path, value in stats.items() if path.endswith(f"/{name}")}
        in_order = tuple(layer for layer in layers if layer in found)
        if in_order:
            values = jnp.stack([summarize(found[layer]) for layer in in_order])
            metrics[f"{metric}/by_layer"] = ByLayer(values, in_order)
    return metrics


def _layer_of(path: str, layers: Sequence[str]) -> str:
    return max((layer for layer in layers if path.startswith(f"{layer}/")), key=len, default="")
