"""Causal attention, in which a run of query heads may share each key and value head."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmuon.models.ops.attention import attention_cudnn
from jaxmuon.models.ops.attention.causal import (
    Documents,
    Heads,
    Keys,
    Mask,
    MaxLogits,
    Mixed,
    Values,
    attend,
    map_queries,
    peaks_of,
    visible_keys,
)
from jaxmuon.models.ops.kernels import NVIDIA, Architecture, Kernel, Op, normal_like
from jaxmuon.models.ops.recompute import PRODUCT, named

TOLERANCE = 0.06  # Attention rounds its weights and their gradients on the way, and not only its results.


def _reference(
    queries: Heads, keys: Keys, values: Values, documents: Documents | None, *, scale: float, window: int | None = None
) -> Mixed:
    def attend_block(queries: Heads, key_side: tuple[Keys, Values], visible: Mask) -> Mixed:
        mixed, *_ = attend(queries, *key_side, visible, scale)
        return mixed

    return named(PRODUCT, map_queries(attend_block, queries, (keys, values), documents, window))


def _reference_with_peaks(
    reduce: Callable[..., Array],
    queries: Heads,
    keys: Keys,
    values: Values,
    documents: Documents | None,
    *,
    scale: float,
    window: int | None = None,
) -> tuple[Mixed, MaxLogits]:
    def attend_block(queries: Heads, key_side: tuple[Keys, Values], visible: Mask) -> tuple[Mixed, MaxLogits]:
        mixed, _, logits = attend(queries, *key_side, visible, scale)
        return mixed, peaks_of(logits, reduce)

    return named(PRODUCT, map_queries(attend_block, queries, (keys, values), documents, window))


def _cudnn(
    queries: Heads, keys: Keys, values: Values, documents: Documents | None, *, scale: float, window: int | None = None
) -> tuple[Mixed, MaxLogits]:
    visible = None
    if documents or window:
        batch, length, *_ = queries.shape
        visible = jnp.broadcast_to(visible_keys(documents, length, window), (batch, length, length))
    return attention_cudnn.masked(queries, keys, values, visible, scale)


def _cudnn_packed(
    queries: Heads, keys: Keys, values: Values, documents: Documents, *, scale: float, window: None = None
) -> tuple[Mixed, MaxLogits]:
    return attention_cudnn.packed(queries, keys, values, documents, scale)


def cudnn_takes(architecture: Architecture, queries: Any, value_dim: int, has_mask: bool) -> bool:
    """Whether cuDNN can train such heads. Only DeepSeek's may have values that are narrower than the keys."""
    _, length, _, dim = queries.shape
    is_deepseek = (dim, value_dim) == (192, 128) and architecture != "ampere"
    is_plain = dim == value_dim <= (256 if architecture == "hopper" else 128) and dim % 8 == 0
    return (is_plain or is_deepseek) and queries.dtype == jnp.bfloat16 and not (has_mask and length % 2)


def _cudnn_kernels(architecture: Architecture) -> list[Kernel]:
    def fits(queries: Any, keys: Any, values: Any, documents: Any, window: int | None = None, **_: Any) -> bool:
        return cudnn_takes(architecture, queries, values.shape[-1], has_mask=bool(documents or window))

    def fits_packed(queries: Any, keys: Any, values: Any, documents: Any, window: int | None = None, **_: Any) -> bool:
        # One array of int32 offsets serves the queries and the output, and one the keys and the values.
        has_offsets = keys.shape == values.shape and math.prod(queries.shape) < 2**31
        return documents is not None and not window and has_offsets and fits(queries, keys, values, documents)

    whole = Kernel("cuDNN attention", (architecture,), _cudnn, fits)
    if architecture == "ampere":
        return [whole]
    return [
        Kernel("cuDNN packed attention", (architecture,), _cudnn_packed, fits_packed, _sample_many_documents),
        whole,
    ]


def _pallas(
    queries: Heads, keys: Keys, values: Values, documents: Documents | None, *, scale: float, window: None = None
) -> tuple[Mixed, MaxLogits]:
    from jaxmuon.models.ops.attention.attention_tpu import flash_attention  # Pallas takes a second to import.

    return flash_attention(queries, keys, values, documents and documents.segment_ids, scale)


def _fits_pallas(queries: Any, keys: Any, values: Any, *_: Any, window: int | None = None, **__: Any) -> bool:
    return not window and queries.dtype == jnp.bfloat16 and max(queries.shape[-1], values.shape[-1]) <= 256


def sample_documents(key: Array, documents: Documents | None) -> Documents | None:
    """About four documents a sequence."""
    if documents is None:
        return None
    shape = documents.positions.shape
    is_first = jax.random.bernoulli(key, min(3 / shape[1], 1), shape)
    places = jnp.arange(shape[1])
    starts = jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)
    return Documents(places - starts, starts)


def _sample(
    key: Array, queries: Any, keys: Any, values: Any, documents: Any, *, scale: float, **_: Any
) -> tuple[Any, ...]:
    queries, keys, values = normal_like(key, (queries, keys, values))
    gain = 1 / (scale * math.sqrt(queries.shape[-1]))  # Logits of unit variance.
    return gain * queries, keys, values, sample_documents(key, documents)


def _sample_many_documents(key: Array, *types: Any, scale: float, **_: Any) -> tuple[Any, ...]:
    """Of two tokens each. So many are not packed, but masked."""
    *heads, documents = _sample(key, *types, scale=scale)
    places = jnp.broadcast_to(jnp.arange(documents.positions.shape[1]), documents.positions.shape)
    return *heads, Documents(places % 2, places // 2)


def _with_constant_logsumexp(run: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Mixed, MaxLogits]:
    mixed, logsumexp = run(*arguments, **options)
    return mixed, jax.lax.stop_gradient(logsumexp)


def _without_logsumexp(run: Callable[..., Any], *arguments: Any, **options: Any) -> Mixed:
    mixed, _ = run(*arguments, **options)
    return mixed


_KERNELS = (
    *(kernel for architecture in NVIDIA for kernel in _cudnn_kernels(architecture)),
    Kernel("Pallas attention", ("tpu",), _pallas, _fits_pallas),
)
attention = Op(
    "attention",
    _reference,
    _sample,
    tuple(kernel._replace(run=functools.partial(_without_logsumexp, kernel.run)) for kernel in _KERNELS),
    tolerance=TOLERANCE,
)
attention_with_logsumexp = Op(
    "attention",
    functools.partial(_reference_with_peaks, jax.nn.logsumexp),
    _sample,
    tuple(kernel._replace(run=functools.partial(_with_constant_logsumexp, kernel.run)) for kernel in _KERNELS),
    tolerance=TOLERANCE,
)


def attention_with_peaks(*arguments: Any, **options: Any) -> tuple[Mixed, MaxLogits]:
    """Takes what `attention` does. A kernel gives the logsumexp, which is above the peak by at most log(keys)."""
    if attention_with_logsumexp.kernel_for(*arguments, **options):
        return attention_with_logsumexp(*arguments, **options)
    return _reference_with_peaks(jnp.max, *arguments, **options)
