"""What an attention layer gives QK-Clip (Kimi K2, arXiv 2507.20534): its largest logits, and the way to shrink them."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxmuon.models.axes import MeshAxes
from jaxmuon.models.ops.attention.causal import Documents, Heads, Keys, MaxLogits, Mixed, Values
from jaxmuon.models.ops.attention.dense import attention, attention_with_peaks

__all__ = ["LARGEST_LOGITS", "ClippableAttention"]

LARGEST_LOGITS = "largest_logits"
PerHead = Float[Array, " all_heads"]


class ClippableAttention(nnx.Module):
    """Once `sows_logits` is set, each call sows every head's largest logit as `LARGEST_LOGITS`."""

    axes: MeshAxes
    sows_logits: bool = False

    def clip_factors(self, gamma: PerHead) -> dict[str, Array]:
        """By path, factors on the last axis of weights that multiply each head's logits by at most its `gamma`."""
        raise NotImplementedError

    def attention_options(self, scale: float) -> dict[str, Any]:
        """For sparse attention."""
        axes = self.axes
        return {"scale": scale, "head_axes": axes.tensor, "context": axes.context, "with_peaks": self.sows_logits}

    def attend_to_all(
        self,
        queries: Heads,
        keys: Keys,
        values: Values,
        documents: Documents | None,
        scale: float,
        window: int | None = None,
    ) -> tuple[Mixed, MaxLogits | None]:
        if self.sows_logits:
            return attention_with_peaks(queries, keys, values, documents, scale=scale, window=window)
        return attention(queries, keys, values, documents, scale=scale, window=window), None

    def sow_logits(self, peaks: MaxLogits | None) -> None:
        if peaks is not None:
            own_heads = peaks.max((0, 1))
            all_heads = jax.lax.all_gather(own_heads, self.axes.tensor, tiled=True, to="invarying")
            self.sow(nnx.Intermediate, LARGEST_LOGITS, all_heads)
