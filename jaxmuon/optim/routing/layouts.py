"""Whether a matrix is `[in, out]`, as in Flax, Haiku and Paddle, or `[out, in]`, as in PyTorch and Equinox."""

import functools
import re
from collections.abc import Collection
from typing import Literal

from jaxmuon.optim.routing.weight import Model, Weight

Layout = Literal["in_out", "out_in"]

# The projections of transformers, Meta's Llama and nanoGPT that read the residual stream, and those that write it.
_READS = re.compile(r"([qkv]|qkv|gate|up|gate_up)_proj|w[qkv1]|c_attn|c_fc")
_WRITES = re.compile(r"(o|down|c)_proj|wo")


class Layouts:
    """Reads each matrix's layout from its own module, or else from the other matrices called `weight`.

    Args:
        model: All leaves.
        given: The layout of them all, if the user has named one.
        widths: Those of the model's embeddings.
    """

    def __init__(self, model: Model, given: Layout | None, widths: Collection[int]) -> None:
        self._model = model
        self._given: Layout | None = given
        self._widths = widths or {x.shape[-1] for x in model.weights.values() if x.is_gain and x.shape}

    def of(self, weight: Weight) -> Layout | None:
        """None if nothing tells."""
        layout = self._given or self._own(weight)
        if layout:
            return layout
        if "weight" in weight.name.split("_") and len(self._of_others) == 1:
            return next(iter(self._of_others))
        # A leaf with any other name is read as JAX code usually has it, unless the model is from another tradition.
        return None if weight.name == "weight" or "out_in" in self._of_others else "in_out"

    def _own(self, weight: Weight) -> Layout | None:
        if weight.equinox_class:
            return "out_in"
        if weight.name == "kernel":
            return "in_out"
        *stack, rows, columns = weight.shape
        if rows == columns:
            return None
        bias = self._model.bias(weight)
        if bias:
            by_bias: dict[tuple[int, ...], Layout] = {(*stack, rows): "out_in", (*stack, columns): "in_out"}
            return by_bias.get(bias)
        if not self._has_weights or weight.is_adapter or (rows in self._widths) == (columns in self._widths):
            return None
        if _READS.fullmatch(weight.layer):
            return "in_out" if rows in self._widths else "out_in"
        if _WRITES.fullmatch(weight.layer):
            return "out_in" if rows in self._widths else "in_out"
        return None

    @functools.cached_property
    def _has_weights(self) -> bool:
        return any(x.name == "weight" for x in self._model.matrices)

    @functools.cached_property
    def _of_others(self) -> set[Layout]:
        # Convolutions are `[out, in, *window]` even where matrices are `[in, out]`.
        weights = [x for x in self._model.matrices if x.name == "weight" and (len(x.shape) == 2 or x.equinox_class)]
        told: list[Layout | None] = [self._own(weight) for weight in weights]
        return {layout for layout in told if layout is not None}
