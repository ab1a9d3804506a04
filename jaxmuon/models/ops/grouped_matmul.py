"""Multiplies each expert's rows by that expert's weights.

Rows come in tiles of one size, sorted by expert, and no tile has rows of two experts (as in MegaBlocks, arXiv
2211.15841). `counts` says how many tiles each expert has. The tiles after those are unused, and give zeros.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.kernels import Kernel, Op, normal_like
from jaxmuon.models.ops.recompute import PRODUCT, named
from jaxmuon.models.ops.varying import vary, varying_axes

Tiles = Float[Array, "tiles rows _width"]
Weights = Float[Array, "experts n_in n_out"]
Counts = Int[Array, " experts"]

KERNEL_TILE = 128
_TILE_SLACK = 1.125  # An expert's tiles have room for this multiple of an even load.
_SPARSE_LOAD = 0.5  # So few rows an expert, as in decoding, seldom share one. Each is then a tile, with no padding.
# Fetching an expert's weights takes as long as so many rows do: measured in float32 on a CPU, and bfloat16 on an H100.
_TILE_COST_FULL, _TILE_COST_HALF = 64, 768


class _Products(NamedTuple):
    """`times(tiles, weights, counts, transpose)` multiplies by the weights. `outer(left, right, counts)` is the sum of
    leftᵀ right over each expert's tiles."""

    times: Callable[[Tiles, Weights, Counts, bool], Tiles]
    outer: Callable[[Tiles, Tiles, Counts], Weights]


def tile_rows(load: float, weights: Weights) -> int:
    """The size that suits `load` rows an expert. Small tiles read the weights often, and large ones are padded."""
    if grouped_matmul.kernel_for(
        jax.ShapeDtypeStruct((1, KERNEL_TILE, weights.shape[1]), weights.dtype), weights, None
    ):
        return KERNEL_TILE
    if load <= _SPARSE_LOAD:
        return 1
    overhead = _TILE_COST_FULL if weights.dtype == jnp.float32 else _TILE_COST_HALF
    tiles = max(round(math.sqrt(load / (2 * overhead))), 1)
    return 16 * math.ceil(_TILE_SLACK * load / tiles / 16)


def expert_of_tile(counts: Counts, tiles: int) -> Int[Array, " tiles"]:
    """An unused tile gets the number after the last expert's."""
    return jnp.sum(jnp.arange(tiles)[:, None] >= jnp.cumsum(counts), axis=1, dtype=jnp.int32)


def _multiply(products: _Products, tiles: Tiles, weights: Weights, counts: Counts) -> Tiles:
    arguments = tiles, weights, counts
    return named(PRODUCT, _differentiable(products, *vary(arguments, varying_axes(arguments))))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(products: _Products, tiles: Tiles, weights: Weights, counts: Counts) -> Tiles:
    return vary(products.times(tiles, weights, counts, False), varying_axes(tiles))


def _backward(products: _Products, arguments: tuple[Tiles, Weights, Counts], cotangent: Tiles) -> tuple[Any, ...]:
    tiles, weights, counts = arguments
    gradients = products.times(cotangent, weights, counts, True), products.outer(tiles, cotangent, counts)
    return *vary(gradients, varying_axes(tiles)), None


_differentiable.defvjp(lambda products, *arguments: (_differentiable(products, *arguments), arguments), _backward)


def _loop_times(tiles: Tiles, weights: Weights, counts: Counts, transpose: bool) -> Tiles:
    experts = expert_of_tile(counts, len(tiles))

    def multiply_tile(i: Array, out: Tiles) -> Tiles:
        matrix = weights[experts[i]]
        return jax.lax.dynamic_update_index_in_dim(out, tiles[i] @ (matrix.T if transpose else matrix), i, 0)

    zeros = jnp.zeros_like(tiles, shape=(*tiles.shape[:2], weights.shape[1 if transpose else 2]))
    return jax.lax.fori_loop(0, counts.sum(), multiply_tile, zeros)


def _loop_outer(left: Tiles, right: Tiles, counts: Counts) -> Weights:
    experts = expert_of_tile(counts, len(left))

    def add_tile(i: Array, totals: Weights) -> Weights:
        total = totals[experts[i]] + jnp.matmul(left[i].T, right[i], preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(totals, total, experts[i], 0)

    zeros = jnp.zeros_like(left, jnp.float32, shape=(len(counts), left.shape[-1], right.shape[-1]))
    return jax.lax.fori_loop(0, counts.sum(), add_tile, zeros).astype(left.dtype)


def _ragged_times(tiles: Tiles, weights: Weights, counts: Counts, transpose: bool) -> Tiles:
    rows = jax.lax.collapse(tiles, 0, 2)
    out = jax.lax.ragged_dot(rows, weights.mT if transpose else weights, counts * tiles.shape[1])
    is_used = jnp.arange(len(tiles)) < counts.sum()  # What `ragged_dot` leaves in the other rows is not specified.
    return jnp.where(is_used[:, None, None], out.reshape(*tiles.shape[:2], -1), 0)


def _ragged_outer(left: Tiles, right: Tiles, counts: Counts) -> Weights:
    over_rows = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    left_rows, right_rows = jax.lax.collapse(left, 0, 2), jax.lax.collapse(right, 0, 2)
    return jax.lax.ragged_dot_general(left_rows, right_rows, counts * left.shape[1], over_rows)


def _mosaic(tiles: Tiles, weights: Weights, counts: Counts) -> Tiles:
    from jaxmuon.models.ops import grouped_matmul_gpu  # Pallas takes a second to import.

    return _multiply(_Products(grouped_matmul_gpu.times, grouped_matmul_gpu.outer), tiles, weights, counts)


def _fits_mosaic(tiles: Any, weights: Any, counts: Any) -> bool:
    is_aligned = tiles.shape[1] == KERNEL_TILE and all(size % KERNEL_TILE == 0 for size in weights.shape[1:])
    return is_aligned and tiles.dtype == weights.dtype == jnp.bfloat16


def _sample(key: Array, tiles: Any, weights: Any, counts: Any) -> tuple[Any, ...]:
    """Uneven counts, with unused tiles, and an empty expert if at least two others remain."""
    experts = counts.shape[0]
    owners = jax.random.randint(key, (max(tiles.shape[0] - 2, 1),), 0, experts)
    owners = jnp.where((owners == experts // 2) & (experts > 2), 0, owners)
    return *normal_like(key, (tiles, weights)), jnp.bincount(owners, length=experts)


grouped_matmul = Op(
    "grouped matmul",
    functools.partial(_multiply, _Products(_loop_times, _loop_outer)),
    _sample,
    (
        Kernel("Mosaic grouped matmul", ("hopper",), _mosaic, _fits_mosaic),
        # Only a TPU has it natively. Elsewhere it runs every expert on every row.
        Kernel(
            "ragged_dot",
            ("tpu",),
            functools.partial(_multiply, _Products(_ragged_times, _ragged_outer)),
            lambda *_: True,
        ),
    ),
    tolerance=0.01,  # A result is rounded once.
)
