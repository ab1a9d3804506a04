"""Causal attention, in which a run of query heads may share each key and value head."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmuon.models.ops.causal import Documents, Heads, Keys, Mask, Mixed, Peaks, Values, attend, map_queries, peaks_of
from jaxmuon.models.ops.kernels import Kernel, Op, normal_like
from jaxmuon.models.ops.recompute import PRODUCT, named

TOLERANCE = 0.06  # Attention rounds its weights and their gradients on the way, and not only its results.


def _reference(queries: Heads, keys: Keys, values: Values, documents: Documents | None, *, scale: float) -> Mixed:
    def attend_block(queries: Heads, key_side: tuple[Keys, Values], visible: Mask) -> Mixed:
        mixed, *_ = attend(queries, *key_side, visible, scale)
        return mixed

    return named(PRODUCT, map_queries(attend_block, queries, (keys, values), documents))


def _reference_with_peaks(
    reduce: Callable[..., Array],
    queries: Heads,
    keys: Keys,
    values: Values,
    documents: Documents | None,
    *,
    scale: float,
) -> tuple[Mixed, Peaks]:
    def attend_block(queries: Heads, key_side: tuple[Keys, Values], visible: Mask) -> tuple[Mixed, Peaks]:
        mixed, _, logits = attend(queries, *key_side, visible, scale)
        return mixed, peaks_of(logits, reduce)

    return named(PRODUCT, map_queries(attend_block, queries, (keys, values), documents))


def _cudnn(queries: Heads, keys: Keys, values: Values, documents: Documents | None, **options: Any) -> Any:
    # cuDNN reads a mask as a dense bias, so packed documents cost memory that grows with the square.
    mask = documents and documents.segment_ids[:, None, :, None] == documents.segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=mask, is_causal=True, implementation="cudnn", **options
    )


def _cudnn_with_logsumexp(*arguments: Any, scale: float) -> tuple[Mixed, Peaks]:
    mixed, logsumexp = _cudnn(*arguments, scale=scale, return_residual=True)
    return mixed, jax.lax.stop_gradient(logsumexp).astype(jnp.float32)


def _fits_cudnn(queries: Any, keys: Any, values: Any, documents: Any, **_: Any) -> bool:
    length, dim = queries.shape[1], queries.shape[-1]
    is_supported = dim == values.shape[-1] <= 128 and dim % 8 == 0 and (documents is None or length % 2 == 0)
    return is_supported and queries.dtype == jnp.bfloat16


def _pallas(*arguments: Any, scale: float) -> Mixed:
    mixed, _ = _pallas_with_logsumexp(*arguments, scale=scale)
    return mixed


def _pallas_with_logsumexp(
    queries: Heads, keys: Keys, values: Values, documents: Documents | None, *, scale: float
) -> tuple[Mixed, Peaks]:
    from jaxmuon.models.ops.attention_tpu import flash_attention  # Pallas takes a second to import.

    return flash_attention(queries, keys, values, documents and documents.segment_ids, scale)


def _fits_pallas(queries: Any, keys: Any, values: Any, *_: Any, **__: Any) -> bool:
    return queries.dtype == jnp.bfloat16 and max(queries.shape[-1], values.shape[-1]) <= 256


def sample_documents(key: Array, documents: Documents | None) -> Documents | None:
    """About four documents a sequence."""
    if documents is None:
        return None
    shape = documents.positions.shape
    is_first, places = jax.random.bernoulli(key, min(3 / shape[1], 1), shape), jnp.arange(shape[1])
    starts = jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)
    return Documents(places - starts, starts)


def _sample(key: Array, queries: Any, keys: Any, values: Any, documents: Any, *, scale: float) -> tuple[Any, ...]:
    queries, keys, values = normal_like(key, (queries, keys, values))
    gain = 1 / (scale * math.sqrt(queries.shape[-1]))  # Logits of unit variance.
    return gain * queries, keys, values, sample_documents(key, documents)


attention = Op(
    "attention",
    _reference,
    _sample,
    (
        Kernel("cuDNN attention", ("ampere", "hopper"), _cudnn, _fits_cudnn),
        Kernel("Pallas attention", ("tpu",), _pallas, _fits_pallas),
    ),
    tolerance=TOLERANCE,
)
attention_with_logsumexp = Op(
    "attention",
    functools.partial(_reference_with_peaks, jax.nn.logsumexp),
    _sample,
    tuple(
        kernel._replace(run=run)
        for kernel, run in zip(attention.kernels, (_cudnn_with_logsumexp, _pallas_with_logsumexp), strict=True)
    ),
    tolerance=TOLERANCE,
)


def attention_with_peaks(*arguments: Any, scale: float) -> tuple[Mixed, Peaks]:
    """Takes what `attention` does. A kernel gives the logsumexp, which is above the peak by at most log(keys)."""
    if attention_with_logsumexp.kernel_for(*arguments, scale=scale):
        return attention_with_logsumexp(*arguments, scale=scale)
    return _reference_with_peaks(jnp.max, *arguments, scale=scale)
