"""cuDNN's two calls for causal attention. This is the one place that uses private names of JAX.

`jax.nn.dot_product_attention` will not do. It has no packed form, no values narrower than the keys, and rounds the
logsumexp to bfloat16. It asks the local GPU which heads it takes, so it cannot compile for an absent one. And jax 0.10
has cuDNN compute the gradient of a mask, and gives packed keys the offsets of the queries.
"""

import inspect
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.attention.causal import Heads, Keys, Mixed, Values

Bias = Float[Array, "batch 1 seq key"]
Statistics = Float[Array, "_sequences heads seq"]
"""The logsumexp of each query, in float32. When packed, each document has a row, which begins with its first token."""


class Packing(NamedTuple):
    """The documents of all rows, in order. Offsets count array entries from the start of the batch."""

    lengths: Int[Array, "batch most"]
    query_offsets: Int[Array, "batch most_and_one"]
    key_offsets: Int[Array, "batch most_and_one"]


def forward(
    queries: Heads, keys: Keys, values: Values, mask: Bias | Packing | None, scale: float
) -> tuple[Mixed, Statistics]:
    operands, options = _arguments(mask, scale)
    call: Any = fused._dot_product_attention_fwd_p
    mixed, statistics = call.bind(queries, keys, values, *operands, **options, is_training=True)
    return mixed, statistics


def backward(
    queries: Heads,
    keys: Keys,
    values: Values,
    mask: Bias | Packing | None,
    scale: float,
    mixed: Mixed,
    statistics: Statistics,
    d_mixed: Mixed,
) -> tuple[Heads, Keys, Values]:
    operands, options = _arguments(mask, scale)
    call: Any = fused._dot_product_attention_bwd_p
    return tuple(call.bind(queries, keys, values, *operands, statistics, mixed, d_mixed, **options))


def _arguments(mask: Bias | Packing | None, scale: float) -> tuple[list[Array], dict[str, Any]]:
    unused = jnp.zeros(0, jnp.bfloat16)
    bias = unused
    sequences = [unused] * 4
    mask_type = fused.MaskType.CAUSAL
    if isinstance(mask, Packing):
        sequences = [mask.lengths, *mask]
        mask_type = fused.MaskType.PADDING_CAUSAL
    elif mask is not None:
        bias = mask
    options = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not unused, False),  # Whether there is a bias, and whether it needs a gradient.
        "mask_type": mask_type,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # Not yet in jax 0.10.
        options |= {"score_mod_name": None, "score_mod_jaxpr": None}
    page_tables = unused, unused
    return [bias, *sequences, *page_tables], options
