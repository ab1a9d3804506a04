"""FlashAttention-2 (Dao, arXiv 2307.08691) in Pallas for TPU: causal, with grouped queries and segments.

JAX's own kernels for this do not say how their results vary over a mesh, so a checked `shard_map` refuses them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.attention.causal import Heads, Keys, MaxLogits, Mixed, Values
from jaxmuon.models.ops.recompute import PRODUCT, named
from jaxmuon.models.ops.varying import vary, varying_axes

HeadsFirst = Float[Array, "batch _heads seq _dim"]
Results = tuple[HeadsFirst, Float[Array, "batch _heads seq"]]
Segments = Int[Array, "batch seq"]
Ref = Any

BLOCK = 512  # A few float32 blocks of logits, and the operands twice over, stay under the default 16 MiB of VMEM.
_LANES = 128
# Finite, so that a block in which a query sees no key gives no NaN. The first key that it does see erases that block.
_MASKED = -1e30


def flash_attention(
    queries: Heads, keys: Keys, values: Values, segment_ids: Segments | None, scale: float
) -> tuple[Mixed, MaxLogits]:
    """Returns the mixed values and the logsumexp of each query's logits."""
    batch, length = queries.shape[:2]
    block = min(BLOCK, _LANES * math.ceil(length / _LANES))
    if segment_ids is None:
        segment_ids = jnp.zeros((batch, length), jnp.int32)

    def pad(x: Array) -> Array:  # No real query sees a key after the end.
        return jnp.pad(x, [(0, -length % block if axis == 1 else 0) for axis in range(x.ndim)])

    arguments = *(pad(x).swapaxes(1, 2) for x in (queries, keys, values)), pad(segment_ids.astype(jnp.int32))
    results: Any = _attention(scale, block, *vary(arguments, varying_axes(arguments)))
    mixed, logsumexp = (x.swapaxes(1, 2)[:, :length] for x in results)
    return mixed, jax.lax.stop_gradient(logsumexp)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(scale: float, block: int, q: HeadsFirst, k: HeadsFirst, v: HeadsFirst, segments: Segments) -> Results:
    return _forward(scale, block, q, k, v, segments)[0]


def _forward(
    scale: float, block: int, q: HeadsFirst, k: HeadsFirst, v: HeadsFirst, segments: Segments
) -> tuple[Results, tuple[Array, ...]]:
    results = [(v.shape[-1], v.dtype), (1, jnp.float32)]
    kernel = functools.partial(_forward_kernel, scale)
    out, logsumexp = _for_each_query_block(kernel, block, [q], k, v, segments, results, scratch=[v.shape[-1], 1, 1])
    out, logsumexp = named(PRODUCT, (out, logsumexp[..., 0]))  # An axis of 1 would be padded to 128 in memory.
    return (out, logsumexp), (q, k, v, segments, out, logsumexp)


def _backward(scale: float, block: int, residuals: tuple[Array, ...], cotangents: Results) -> tuple[Any, ...]:
    (q, k, v, segments, out, logsumexp) = residuals
    (d_out, _) = cotangents
    delta = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)
    query_side = [q, d_out, logsumexp[..., None], delta[..., None]]
    kernel = functools.partial(_query_kernel, scale)
    (dq,) = _for_each_query_block(kernel, block, query_side, k, v, segments, [(q.shape[-1], q.dtype)], [q.shape[-1]])
    dk, dv = _key_gradients(scale, block, q, d_out, logsumexp, delta, k, v, segments)
    return dq, dk, dv, None


_attention.defvjp(_forward, _backward)


def _for_each_query_block(
    kernel: Callable[..., None],
    block: int,
    query_side: Sequence[HeadsFirst],
    k: HeadsFirst,
    v: HeadsFirst,
    segments: Segments,
    results: Sequence[tuple[int, Any]],
    scratch: Sequence[int],
) -> Sequence[HeadsFirst]:
    """Runs over the grid (batch, head, query block i, key block j). `results` have a width and a dtype each."""
    batch, heads, length, _ = query_side[0].shape
    group = heads // k.shape[1]

    def queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, block, width), lambda b, h, i, j: (b, h, i, 0))

    def keys(width: int) -> pl.BlockSpec:  # Past the diagonal the index stands still, so nothing is fetched.
        return pl.BlockSpec(
            (None, None, block, width), lambda b, h, i, j: (b, jax.lax.div(h, group), jnp.minimum(i, j), 0)
        )

    return pl.pallas_call(
        kernel,
        [_like(k, (batch, heads, length, width), dtype) for width, dtype in results],
        grid=(batch, heads, length // block, length // block),
        in_specs=[
            *(queries(x.shape[-1]) for x in query_side),
            *(keys(x.shape[-1]) for x in (k, v)),
            pl.BlockSpec((None, block, 1), lambda b, h, i, j: (b, i, 0)),
            pl.BlockSpec((None, 1, block), lambda b, h, i, j: (b, 0, jnp.minimum(i, j))),
        ],
        out_specs=[queries(width) for width, _ in results],
        scratch_shapes=[pltpu.VMEM((block, width), jnp.float32) for width in scratch],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",)),
    )(*query_side, k, v, segments[:, :, None], segments[:, None])


def _forward_kernel(
    scale: float, q: Ref, k: Ref, v: Ref, q_segments: Ref, k_segments: Ref, out: Ref, logsumexp: Ref, *scratch: Ref
) -> None:
    mixed, largest, total = scratch
    i = pl.program_id(2)
    j = pl.program_id(3)

    @pl.when(j == 0)
    def start() -> None:
        _fill(0, mixed, total)
        _fill(_MASKED, largest)

    @pl.when(j <= i)
    def add_keys() -> None:
        logits = _mask(scale * _times_transpose(q[...], k[...]), i - j, q_segments, k_segments, query_axis=0)
        new_largest = jnp.maximum(largest[...], logits.max(-1, keepdims=True))
        weights = jnp.exp(logits - new_largest)
        rescale = jnp.exp(largest[...] - new_largest)
        largest[...] = new_largest
        total[...] = rescale * total[...] + weights.sum(-1, keepdims=True)
        mixed[...] = rescale * mixed[...] + _times(weights, v[...])

    @pl.when(j == i)
    def finish() -> None:
        out[...] = (mixed[...] / total[...]).astype(out.dtype)
        logsumexp[...] = largest[...] + jnp.log(total[...])


def _query_kernel(scale: float, *refs: Ref) -> None:
    q, d_out, logsumexp, delta, k, v, q_segments, k_segments, dq, dq_sum = refs
    i = pl.program_id(2)
    j = pl.program_id(3)
    pl.when(j == 0)(lambda: _fill(0, dq_sum))

    @pl.when(j <= i)
    def add_keys() -> None:
        logits = _mask(scale * _times_transpose(q[...], k[...]), i - j, q_segments, k_segments, query_axis=0)
        d_logits = jnp.exp(logits - logsumexp[...]) * (_times_transpose(d_out[...], v[...]) - delta[...])
        dq_sum[...] += _times(d_logits, k[...])

    @pl.when(j == i)
    def finish() -> None:
        dq[...] = (scale * dq_sum[...]).astype(dq.dtype)


def _key_gradients(scale: float, block: int, *arrays: Array) -> Sequence[HeadsFirst]:
    """Runs over the grid (batch, key head, key block j, query head of its group, query block i)."""
    q, d_out, logsumexp, delta, k, v, segments = arrays
    batch, key_heads, length, _ = k.shape
    group = q.shape[1] // key_heads

    def queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, block, width), lambda b, h, j, g, i: (b, h * group + g, jnp.maximum(i, j), 0))

    row = pl.BlockSpec((None, None, 1, block), lambda b, h, j, g, i: (b, h * group + g, 0, jnp.maximum(i, j)))
    keys = [pl.BlockSpec((None, None, block, x.shape[-1]), lambda b, h, j, g, i: (b, h, j, 0)) for x in (k, v)]
    q_segments = pl.BlockSpec((None, 1, block), lambda b, h, j, g, i: (b, 0, jnp.maximum(i, j)))
    k_segments = pl.BlockSpec((None, block, 1), lambda b, h, j, g, i: (b, j, 0))
    return pl.pallas_call(
        functools.partial(_key_kernel, scale),
        [_like(x, x.shape, x.dtype) for x in (k, v)],
        grid=(batch, key_heads, length // block, group, length // block),
        in_specs=[queries(q.shape[-1]), queries(d_out.shape[-1]), row, row, *keys, q_segments, k_segments],
        out_specs=keys,
        scratch_shapes=[pltpu.VMEM((block, x.shape[-1]), jnp.float32) for x in (k, v)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2),
    )(q, d_out, logsumexp[:, :, None], delta[:, :, None], k, v, segments[:, None], segments[:, :, None])


def _key_kernel(scale: float, *refs: Ref) -> None:
    """Its logits are [key, query], so that no product needs its left operand transposed."""
    q, d_out, logsumexp, delta, k, v, q_segments, k_segments, dk, dv, dk_sum, dv_sum = refs
    j = pl.program_id(2)
    head = pl.program_id(3)
    i = pl.program_id(4)
    pl.when((head == 0) & (i == 0))(lambda: _fill(0, dk_sum, dv_sum))

    @pl.when(j <= i)
    def add_queries() -> None:
        logits = _mask(scale * _times_transpose(k[...], q[...]), i - j, q_segments, k_segments, query_axis=1)
        weights = jnp.exp(logits - logsumexp[...])
        dv_sum[...] += _times(weights, d_out[...])
        dk_sum[...] += _times(weights * (_times_transpose(v[...], d_out[...]) - delta[...]), q[...])

    @pl.when((head == pl.num_programs(3) - 1) & (i == pl.num_programs(4) - 1))
    def finish() -> None:
        dk[...] = (scale * dk_sum[...]).astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)


def _mask(logits: Array, blocks_ahead: Array, q_segments: Ref, k_segments: Ref, query_axis: int) -> Array:
    query, key = (jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis) for axis in (query_axis, 1 - query_axis))
    is_visible = (key <= query + blocks_ahead * len(logits)) & (q_segments[...] == k_segments[...])
    return jnp.where(is_visible, logits, _MASKED)


def _times(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _times_transpose(left: Array, right: Array) -> Array:
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _fill(value: float, *refs: Ref) -> None:
    for ref in refs:
        ref[...] = jnp.full(ref.shape, value, ref.dtype)


def _like(x: Array, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(x).manual_axis_type)
