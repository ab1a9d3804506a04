"""Causal attention in cuDNN: whole, under a mask, or in packed documents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmuon.models.ops.attention import cudnn_calls
from jaxmuon.models.ops.attention.causal import Documents, Heads, Keys, MaxLogits, Mixed, Values, visible_keys
from jaxmuon.models.ops.attention.cudnn_calls import Bias, Packing, Statistics
from jaxmuon.models.ops.recompute import PRODUCT, named
from jaxmuon.models.ops.varying import vary, varying_axes

Visible = Bool[Array, "batch seq key"]

MOST_DOCUMENTS = 32
"""In an average row of a microbatch. cuDNN's scratch space grows with this, so one with more takes the mask."""
_HIDDEN = -(2.0**41)  # cuDNN subtracts such entries from one another, so they must be far from overflowing.


def masked(
    queries: Heads, keys: Keys, values: Values, visible: Visible | None, scale: float
) -> tuple[Mixed, MaxLogits]:
    """The mixed values and the logsumexp. A mask is a dense bias to cuDNN, so it skips no work."""
    bias = None if visible is None else _as_bias(visible, queries.dtype)
    return _attend(scale, False, *_alike(queries, keys, values, bias))


def packed(queries: Heads, keys: Keys, values: Values, documents: Documents, scale: float) -> tuple[Mixed, MaxLogits]:
    """Like `masked`, with no work for pairs of two documents. Keys and values must be equally wide."""
    return _attend(scale, True, *_alike(queries, keys, values, documents))


def _alike(*arrays: Any) -> tuple[Any, ...]:
    return vary(arrays, varying_axes(arrays))


def _as_bias(visible: Visible, dtype: Any) -> Bias:
    return jnp.where(visible, 0, _HIDDEN).astype(dtype)[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    scale: float, is_packed: bool, queries: Heads, keys: Keys, values: Values, mask: Any
) -> tuple[Mixed, MaxLogits]:
    results, _ = _forward(scale, is_packed, queries, keys, values, mask)
    return results


def _forward(scale: float, is_packed: bool, *arguments: Any) -> tuple[tuple[Mixed, MaxLogits], Any]:
    queries, keys, values, mask = arguments

    def run(mask: Bias | None) -> tuple[Mixed, MaxLogits]:
        mixed, statistics = cudnn_calls.forward(queries, keys, values, mask, scale)
        return mixed, statistics.swapaxes(1, 2)

    def run_packed(documents: "_Documents") -> tuple[Mixed, MaxLogits]:
        mixed, statistics = cudnn_calls.forward(queries, keys, values, documents.packing(queries, keys), scale)
        return mixed, documents.by_token(statistics)

    results = named(PRODUCT, _packed_if_few(run_packed, run, mask, queries.dtype) if is_packed else run(mask))
    return results, (arguments, results)


def _backward(scale: float, is_packed: bool, saved: Any, cotangents: tuple[Mixed, MaxLogits]) -> tuple[Any, ...]:
    (queries, keys, values, mask), (mixed, logsumexp) = saved
    d_mixed, _ = cotangents

    def run(mask: Bias | None) -> tuple[Heads, Keys, Values]:
        return cudnn_calls.backward(queries, keys, values, mask, scale, mixed, logsumexp.swapaxes(1, 2), d_mixed)

    def run_packed(documents: "_Documents") -> tuple[Heads, Keys, Values]:
        packing = documents.packing(queries, keys)
        statistics = documents.by_document(logsumexp)
        return cudnn_calls.backward(queries, keys, values, packing, scale, mixed, statistics, d_mixed)

    return *(_packed_if_few(run_packed, run, mask, mixed.dtype) if is_packed else run(mask)), None


_attend.defvjp(_forward, _backward)


def _packed_if_few(run_packed: Any, run_masked: Any, documents: Documents, dtype: Any) -> Any:
    def with_mask() -> Any:
        return run_masked(_as_bias(visible_keys(documents, documents.segment_ids.shape[1]), dtype))

    numbered = _Documents(documents.segment_ids)
    return jax.lax.cond(numbered.fit, lambda: run_packed(numbered), with_mask)


class _Documents:
    """A microbatch's documents, numbered through all its rows. Those after the last are empty."""

    def __init__(self, segment_ids: Int[Array, "batch seq"]) -> None:
        self._rows, self._length = segment_ids.shape
        self._most = self._rows * MOST_DOCUMENTS
        is_first = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (jnp.arange(self._length) == 0)
        self._number = jnp.cumsum(is_first) - 1
        self.fit = self._number[-1] < self._most
        documents = jnp.arange(self._most + self._rows)  # JAX's call has an offset more for each row.
        self._starts = jnp.sum(self._number < documents[:, None], axis=1, dtype=jnp.int32)

    def packing(self, queries: Heads, keys: Keys) -> Packing:
        lengths = jnp.diff(self._starts)[: self._most]
        offsets = (self._starts * x[0, 0].size for x in (queries, keys))
        return Packing(*(x.reshape(self._rows, -1) for x in (lengths, *offsets)))

    def by_token(self, statistics: Statistics) -> MaxLogits:
        positions = jnp.arange(len(self._number)) - self._starts[self._number]
        return statistics[self._number, :, positions].reshape(self._rows, self._length, -1)

    def by_document(self, logsumexp: MaxLogits) -> Statistics:
        tokens = self._starts[: self._most, None] + jnp.arange(self._length)
        return jax.lax.collapse(logsumexp, 0, 2).at[tokens].get(mode="clip").swapaxes(1, 2)
