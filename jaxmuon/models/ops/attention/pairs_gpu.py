"""Sums over heads for every causal pair of a query and a key, in Mosaic GPU for Hopper.

Sparse attention needs two: the indexer's scores, and attention's own weights, which the indexer learns from. In plain
JAX each head's square would pass through memory. Here a block of threads owns a tile and loops over the heads.

Each kernel's named scope says how many products it takes over the causal tiles, so that a profile can count its FLOPs.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from jaxmuon.models.ops.mosaic import Ref, load_by_row, store_tile, swizzled

PerHead = Float[Array, "batch seq heads"]
Vectors = Float[Array, "batch seq _heads _dim"]
Square = Float[Array, "batch seq seq"]

_ROWS, _COLUMNS = 64, 128  # A product and its running sum then take half of a thread's registers.
_TILE = _ROWS, _COLUMNS
_STAGES = 2  # With heads of 256, they fill the shared memory.


@jax.jit  # The selection and the loss both need them. Only calls that are lowered as one are merged by XLA.
def relu_scores(queries: Vectors, keys: Vectors, weights: PerHead) -> Square:
    """Σ weight · relu(query · key), for keys of one head. Tiles above the diagonal are zeros."""

    def kernel(queries: Ref, keys: Ref, weights: Ref, out: Ref) -> None:
        def term(_: Any, products: jax.Array, weight: jax.Array) -> jax.Array:
            return weight * jnp.maximum(products, 0.0)

        _sum_heads(term, queries, keys, weights, out)

    return _over_tiles(kernel, [], queries, keys, weights)[0]


def summed_weights(
    queries: Vectors, keys: Vectors, logsumexp: PerHead, visible: Bool[Array, "batch seq seq"], scale: float
) -> tuple[Square, PerHead]:
    """Attention's weights, summed over the heads, and each head's largest logit."""
    batch, length, heads, _ = queries.shape

    def kernel(queries: Ref, keys: Ref, logsumexp: Ref, bias: Ref, out: Ref, peaks: Ref) -> None:
        row, i, j = _place()

        def run(bias_tile: Ref, arrived: Ref) -> None:
            plgpu.copy_gmem_to_smem(bias.at[row, _rows(i), _columns(j)], bias_tile, arrived)
            plgpu.barrier_wait(arrived)

            def term(head: Any, products: jax.Array, logsumexp: jax.Array) -> jax.Array:
                logits = scale * products + bias_tile[...].astype(jnp.float32)
                peaks[row, j, head, _rows(i)] = logits.max(axis=1)
                return jnp.exp2((logits - logsumexp) * math.log2(math.e))

            _sum_heads(term, queries, keys, logsumexp, out)

        bias_tile = plgpu.SMEM(_TILE, bias.dtype, transforms=swizzled())
        pl.run_scoped(run, bias_tile, plgpu.Barrier())

    bias = jnp.where(visible, 0, -jnp.inf).astype(jnp.bfloat16)
    peak_type = jax.ShapeDtypeStruct((batch, length // _COLUMNS, heads, length), jnp.float32)
    weights, peaks = _over_tiles(kernel, [peak_type], queries, keys, logsumexp, bias)
    was_written = jnp.arange(0, length, _COLUMNS)[:, None, None] <= jnp.arange(length)
    return weights, jnp.where(was_written, peaks, -jnp.inf).max(1).swapaxes(1, 2)


def relu_pullback(left: Vectors, right: Vectors, values: Vectors, factors: Square, *, left_is_later: bool) -> Vectors:
    """For each of `left` and each head, the sum of factor · value over those of `right` with a positive product.

    That is the gradient of `relu_scores` for either side. An operand with one head serves all. `factors` must be zero
    where the side that should be later is not.
    """
    batch, length, _, dim = left.shape
    heads = max(left.shape[2], right.shape[2])
    # A position and a head to the place of their vector.
    at_left, at_right, at_values = (_head_place(x.shape[2]) for x in (left, right, values))

    def kernel(left: Ref, right: Ref, values: Ref, factors: Ref, out: Ref) -> None:
        row, i, head = _place()
        diagonal = jax.lax.div(i * _ROWS, jnp.int32(_COLUMNS))
        first = 0 if left_is_later else diagonal
        steps = diagonal + 1 if left_is_later else length // _COLUMNS - diagonal

        def run(total: Ref, own: Ref, arrived: Ref) -> jax.Array:
            plgpu.copy_gmem_to_smem(left.at[row, _rows(i), pl.ds(at_left(head) * dim, dim)], own, arrived)
            plgpu.barrier_wait(arrived)

            def step(_: Any, right: Ref, values: Ref, factors: Ref) -> None:
                is_positive = _products(own, right) > 0
                kept = jnp.where(is_positive, factors[...].astype(jnp.float32), 0.0)
                plgpu.wgmma(total, kept.astype(values.dtype), values)
                plgpu.wgmma_wait(0)

            specs = [
                _spec((_COLUMNS, dim), lambda k: (first + k, at_right(head))),
                _spec((_COLUMNS, dim), lambda k: (first + k, at_values(head))),
                _spec(_TILE, lambda k: (i, first + k)),
            ]
            pipeline = plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)
            pipeline(right.at[row], values.at[row], factors.at[row])
            return total[...]

        own = plgpu.SMEM((_ROWS, dim), left.dtype, transforms=swizzled())
        total = pl.run_scoped(
            lambda own, arrived: pl.run_scoped(
                lambda total: run(total, own, arrived), plgpu.WGMMAAccumulatorRef((_ROWS, dim), jnp.float32)
            ),
            own,
            plgpu.Barrier(),
        )
        store_tile(total, out.at[row, _rows(i), pl.ds(head * dim, dim)])

    with jax.named_scope("2 x causal tiles"):
        sums = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((batch, length, heads * dim), jnp.float32),
            grid=(batch, length // _ROWS, heads),
            grid_names=_GRID,
        )(*(jax.lax.collapse(x, 2) for x in (left, right, values)), factors.astype(values.dtype))
    return sums.reshape(batch, length, heads, dim)


_GRID = "row", "major", "minor"


def _place() -> list[Any]:
    return [jax.lax.axis_index(name) for name in _GRID]


def _rows(i: Any) -> Any:
    return pl.ds(i * _ROWS, _ROWS)


def _columns(j: Any) -> Any:
    return pl.ds(j * _COLUMNS, _COLUMNS)


def _head_place(heads: int) -> Callable[[Any], Any]:
    return lambda head: head if heads > 1 else 0


def _spec(shape: tuple[int, int], index: Callable[..., Any]) -> plgpu.BlockSpec:
    return plgpu.BlockSpec(shape, index, transforms=swizzled())


def _products(left: Ref, right: Ref) -> jax.Array:
    def multiply(products: Ref) -> jax.Array:
        plgpu.wgmma(products, left, right.transpose((1, 0)))
        return products[...]

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef(_TILE, jnp.float32))


def _over_tiles(
    kernel: Callable[..., None],
    more_results: list[Any],
    queries: Vectors,
    keys: Vectors,
    per_head: PerHead,
    *more: Array,
) -> Any:
    batch, length, _, _ = queries.shape
    with jax.named_scope("1 x causal tiles"):
        return plgpu.kernel(
            kernel,
            out_type=[jax.ShapeDtypeStruct((batch, length, length), jnp.float32), *more_results],
            grid=(batch, length // _ROWS, length // _COLUMNS),
            grid_names=_GRID,
        )(jax.lax.collapse(queries, 2), jax.lax.collapse(keys, 2), per_head.astype(jnp.float32).swapaxes(1, 2), *more)


def _sum_heads(term: Callable[..., jax.Array], queries: Ref, keys: Ref, per_head: Ref, out: Ref) -> None:
    """Stores this block's tile of Σ `term(head, query · key, per_head)`."""
    row, i, j = _place()
    heads = per_head.shape[1]
    dim = queries.shape[-1] // heads
    at_keys = _head_place(keys.shape[-1] // dim)
    tile = out.at[row, _rows(i), _columns(j)]

    def zeros() -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(_TILE, jnp.float32), plgpu.Layout.WGMMA)

    def step(indices: Any, queries: Ref, keys: Ref, per_head: Ref, total: jax.Array) -> jax.Array:
        (head,) = indices
        return total + term(head, _products(queries, keys), load_by_row(per_head, _TILE))

    is_causal = j * _COLUMNS <= i * _ROWS
    pl.when(~is_causal)(lambda: store_tile(zeros(), tile))

    @pl.when(is_causal)
    def add_up() -> None:
        specs = [
            _spec((_ROWS, dim), lambda head: (i, head)),
            _spec((_COLUMNS, dim), lambda head: (j, at_keys(head))),
            plgpu.BlockSpec((None, _ROWS), lambda head: (head, i)),
        ]
        pipeline = plgpu.emit_pipeline(
            step, grid=(heads,), in_specs=specs, max_concurrent_steps=_STAGES, init_carry=zeros()
        )
        store_tile(pipeline(queries.at[row], keys.at[row], per_head.at[row]), tile)
