"""Multiplies each expert's rows by that expert's weights. `tiles.py` describes the operands. Unused tiles give zeros.

The op takes several matrices for each expert, so that the gradient of the rows is summed inside one product. It
returns a result for each, and the matrices with their sinks passed on.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmuon.models.ops.experts.tiles import (
    KERNEL_TILE,
    Counts,
    ExpertMatrices,
    LayerIndex,
    Stack,
    Tiles,
    by_layer,
    expert_of_tile,
)
from jaxmuon.models.ops.kernels import Kernel, Op, normal_like
from jaxmuon.models.ops.varying import vary, varying_axes

Matrices = tuple[ExpertMatrices, ...]
Results = tuple[tuple[Tiles, ...], tuple[Any, ...]]
"""The products, and the sinks."""

_TILE_SLACK = 1.125  # An expert's tiles have room for this multiple of an even load.
_SPARSE_LOAD = 0.5  # So few rows an expert, as in decoding, seldom share one. Each is then a tile, with no padding.
# Fetching an expert's weights takes as long as so many rows do: measured in float32 on a CPU, and bfloat16 on an H100.
_TILE_COST_FULL = 64
_TILE_COST_HALF = 768


class Products(NamedTuple):
    """`times(tiles, matrices, counts, transpose)` is the sum of each of the tiles times its matrices.
    `add_outer(total, layer, left, right, counts)` adds leftᵀ right, summed over each expert's tiles."""

    times: Callable[[Sequence[Tiles], Sequence[ExpertMatrices], Counts, bool], Tiles]
    add_outer: Callable[[Stack, LayerIndex, Tiles, Tiles, Counts], Stack]


def tile_rows(load: float, matrices: ExpertMatrices) -> int:
    """The size that suits `load` rows an expert. Small tiles read the weights often, and large ones are padded."""
    stack = matrices.stack
    if grouped_matmul.kernel_for(
        jax.ShapeDtypeStruct((1, KERNEL_TILE, stack.shape[-2]), stack.dtype), [matrices], None
    ):
        return KERNEL_TILE
    if load <= _SPARSE_LOAD:
        return 1
    overhead = _TILE_COST_FULL if stack.dtype == jnp.float32 else _TILE_COST_HALF
    tiles = max(round(math.sqrt(load / (2 * overhead))), 1)
    return 16 * math.ceil(_TILE_SLACK * load / tiles / 16)


def _multiply(products: Products, tiles: Tiles, matrices: Matrices, counts: Counts) -> Results:
    arguments = tiles, matrices, counts
    return _differentiable(products, *vary(arguments, varying_axes(arguments)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(products: Products, tiles: Tiles, matrices: Matrices, counts: Counts) -> Results:
    results = tuple(products.times([tiles], [x], counts, False) for x in matrices)
    return vary(results, varying_axes(tiles)), tuple(x.sink for x in matrices)


def _forward(products: Products, tiles: Tiles, matrices: Matrices, counts: Counts) -> tuple[Results, Any]:
    without_sinks = [x._replace(sink=None) for x in matrices]
    return _differentiable(products, tiles, matrices, counts), (tiles, without_sinks, counts)


def _backward(products: Products, saved: Any, cotangents: Results) -> tuple[Any, ...]:
    tiles, matrices, counts = saved
    d_results, totals = cotangents
    d_matrices = []
    for x, d_result, total in zip(matrices, d_results, totals, strict=True):
        if total is not None:
            total = products.add_outer(total, x.layer, tiles, d_result, counts)
        d_matrices.append(ExpertMatrices(None, None, total))  # pyright: ignore[reportArgumentType]
    d_tiles = products.times(d_results, matrices, counts, True)
    return *vary((d_tiles, tuple(d_matrices)), varying_axes(tiles)), None


_differentiable.defvjp(_forward, _backward)


def _loop_times(tiles: Sequence[Tiles], matrices: Sequence[ExpertMatrices], counts: Counts, transpose: bool) -> Tiles:
    first = tiles[0]
    experts = expert_of_tile(counts, len(first))

    def multiply_tile(i: Array, out: Tiles) -> Tiles:
        total = 0
        for rows, x in zip(tiles, matrices, strict=True):
            matrix = by_layer(x.stack)[x.layer, experts[i]]
            total += rows[i] @ (matrix.T if transpose else matrix)
        return jax.lax.dynamic_update_index_in_dim(out, total, i, 0)

    width = matrices[0].stack.shape[-2 if transpose else -1]
    return jax.lax.fori_loop(0, counts.sum(), multiply_tile, jnp.zeros_like(first, shape=(*first.shape[:2], width)))


def _loop_add_outer(total: Stack, layer: LayerIndex, left: Tiles, right: Tiles, counts: Counts) -> Stack:
    places = layer * len(counts) + expert_of_tile(counts, len(left))

    def add_tile(i: Array, sums: Array) -> Array:
        added = sums[places[i]] + jnp.matmul(left[i].T, right[i], preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(sums, added, places[i], 0)

    sums = total.reshape(-1, *total.shape[-2:]).astype(jnp.float32)
    return jax.lax.fori_loop(0, counts.sum(), add_tile, sums).reshape(total.shape).astype(total.dtype)


def _ragged_times(tiles: Sequence[Tiles], matrices: Sequence[ExpertMatrices], counts: Counts, transpose: bool) -> Tiles:
    count, size, _ = tiles[0].shape
    out = 0
    for rows, x in zip(tiles, matrices, strict=True):
        weights = by_layer(x.stack)[x.layer]
        out += jax.lax.ragged_dot(jax.lax.collapse(rows, 0, 2), weights.mT if transpose else weights, counts * size)
    is_used = jnp.arange(count) < counts.sum()  # What `ragged_dot` leaves in the other rows is not specified.
    return jnp.where(is_used[:, None, None], jnp.reshape(out, (count, size, -1)), 0)


def _ragged_add_outer(total: Stack, layer: LayerIndex, left: Tiles, right: Tiles, counts: Counts) -> Stack:
    over_rows = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    group_sizes = counts * left.shape[1]
    left_rows, right_rows = (jax.lax.collapse(x, 0, 2) for x in (left, right))
    outer = jax.lax.ragged_dot_general(
        left_rows, right_rows, group_sizes, over_rows, preferred_element_type=total.dtype
    )
    return by_layer(total).at[layer].add(outer).reshape(total.shape)


IN_A_LOOP = Products(_loop_times, _loop_add_outer)
RAGGED = Products(_ragged_times, _ragged_add_outer)


def _mosaic(tiles: Tiles, matrices: Matrices, counts: Counts) -> Results:
    from jaxmuon.models.ops.experts import grouped_matmul_gpu  # Pallas takes a second to import.

    return _multiply(Products(grouped_matmul_gpu.times, grouped_matmul_gpu.add_outer), tiles, matrices, counts)


def fits_mosaic(tiles: Any, matrices: Any, counts: Any) -> bool:
    stack = matrices[0].stack
    is_aligned = tiles.shape[1] == KERNEL_TILE and all(size % KERNEL_TILE == 0 for size in stack.shape[-2:])
    return is_aligned and tiles.dtype == stack.dtype == jnp.bfloat16


def sample(key: Array, tiles: Any, matrices: Any, counts: Any) -> tuple[Any, ...]:
    """Uneven counts, with unused tiles, and an empty expert if at least two others remain."""

    def cut_down(x: ExpertMatrices) -> Any:  # Two layers show a wrong index as well as a whole stack, in less memory.
        layers = min(math.prod(x.stack.shape[:-3]), 2)
        stack = normal_like(next(keys), jax.ShapeDtypeStruct((layers, *x.stack.shape[-3:]), x.stack.dtype))
        return ExpertMatrices(stack, jnp.int32(layers - 1), None if x.sink is None else jnp.zeros_like(stack))

    keys = iter(jax.random.split(key, len(matrices)))
    experts = counts.shape[0]
    owners = jax.random.randint(key, (max(tiles.shape[0] - 2, 1),), 0, experts)
    owners = jnp.where((owners == experts // 2) & (experts > 2), 0, owners)
    return (
        normal_like(jax.random.fold_in(key, 1), tiles),
        tuple(map(cut_down, matrices)),
        jnp.bincount(owners, length=experts),
    )


grouped_matmul = Op(
    "grouped matmul",
    functools.partial(_multiply, IN_A_LOOP),
    sample,
    (
        Kernel("Mosaic grouped matmul", ("hopper",), _mosaic, fits_mosaic),
        # Only a TPU has it natively. Elsewhere it runs every expert on every row.
        Kernel("ragged_dot", ("tpu",), functools.partial(_multiply, RAGGED), lambda *_: True),
    ),
    tolerance=0.01,  # A result is rounded once.
)
