"""The grouped matmul in FP8, with DeepSeek-V3's blocks: 128 entries along each sum, and squares for the weights.

All three products have rounded operands, and add in float32. The reference widens those again, which is exact.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmuon.models.ops.experts import grouped_matmul
from jaxmuon.models.ops.experts.grouped_matmul import IN_A_LOOP, RAGGED, Matrices, Products, Results
from jaxmuon.models.ops.experts.tiles import (
    Counts,
    ExpertMatrices,
    InLayer,
    LayerIndex,
    Stack,
    Tiles,
    by_layer,
    round_stack,
)
from jaxmuon.models.ops.float8 import ALONG_COLUMNS, ALONG_ROWS, SQUARES, Activations, Rounded
from jaxmuon.models.ops.kernels import Kernel, Op
from jaxmuon.models.ops.varying import vary, varying_axes


class _RoundedProducts(NamedTuple):
    """As `Products`, but `times` gets one side of a `RoundedStack` with its layer, and the result's dtype."""

    times: Callable[[Sequence[Rounded], Sequence[InLayer], Counts, Any], Tiles]
    add_outer: Callable[[Stack, LayerIndex, Rounded, Rounded, Counts], Stack]


def _multiply(products: _RoundedProducts, tiles: Activations, matrices: Matrices, counts: Counts) -> Results:
    arguments = tiles, matrices, counts
    return _differentiable(products, *vary(arguments, varying_axes(arguments)))


def _forward(products: _RoundedProducts, tiles: Any, matrices: Matrices, counts: Counts) -> tuple[Results, Any]:
    results = tuple(
        products.times([tiles.rounded], [_rounded(x, "forward")], counts, tiles.exact.dtype) for x in matrices
    )
    saved = tiles.rounded, [x._replace(sink=None) for x in matrices], counts
    return (vary(results, varying_axes(counts)), tuple(x.sink for x in matrices)), saved


def _backward(products: _RoundedProducts, saved: Any, cotangents: Results) -> tuple[Any, ...]:
    tiles, matrices, counts = saved
    d_results, totals = cotangents
    dtype = d_results[0].dtype
    left = Rounded.of(tiles.widened(ALONG_ROWS, dtype), ALONG_COLUMNS)
    d_matrices = []
    for x, d_result, total in zip(matrices, d_results, totals, strict=True):
        if total is not None:
            total = products.add_outer(total, x.layer, left, Rounded.of(d_result, ALONG_COLUMNS), counts)
        d_matrices.append(ExpertMatrices(None, None, total))  # pyright: ignore[reportArgumentType]
    d_rows = [Rounded.of(d_result, ALONG_ROWS) for d_result in d_results]
    d_tiles = products.times(d_rows, [_rounded(x, "backward") for x in matrices], counts, dtype)
    d_tiles, d_matrices = vary((d_tiles, tuple(d_matrices)), varying_axes(counts))
    return Activations(d_tiles), d_matrices, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(products: _RoundedProducts, tiles: Activations, matrices: Matrices, counts: Counts) -> Results:
    return _forward(products, tiles, matrices, counts)[0]


_differentiable.defvjp(_forward, _backward)


def _rounded(matrices: ExpertMatrices, side: Literal["forward", "backward"]) -> InLayer:
    if matrices.rounded:
        return getattr(matrices.rounded, side), matrices.layer
    return getattr(round_stack(by_layer(matrices.stack)[matrices.layer]), side), jnp.int32(0)


def _widening(products: Products) -> Callable[..., Results]:
    def times(tiles: Sequence[Rounded], weights: Sequence[InLayer], counts: Counts, dtype: Any) -> Tiles:
        layers = [Rounded(x.bits[layer], x.exponents[layer]) for x, layer in weights]
        matrices = [ExpertMatrices(x.widened(SQUARES, dtype), jnp.int32(0), None) for x in layers]
        return products.times([x.widened(ALONG_ROWS, dtype) for x in tiles], matrices, counts, True)

    def add_outer(total: Stack, layer: LayerIndex, left: Rounded, right: Rounded, counts: Counts) -> Stack:
        wide_left, wide_right = (x.widened(ALONG_COLUMNS, jnp.bfloat16) for x in (left, right))
        return products.add_outer(total, layer, wide_left, wide_right, counts)

    return functools.partial(_multiply, _RoundedProducts(times, add_outer))


def _mosaic(tiles: Activations, matrices: Matrices, counts: Counts) -> Results:
    from jaxmuon.models.ops.experts import float8_matmul_gpu  # Pallas takes a second to import.

    return _multiply(_RoundedProducts(float8_matmul_gpu.times, float8_matmul_gpu.add_outer), tiles, matrices, counts)


def _fits_mosaic(tiles: Any, matrices: Any, counts: Any) -> bool:
    return grouped_matmul.fits_mosaic(tiles.exact, matrices, counts)


def _sample(key: Array, tiles: Any, matrices: Any, counts: Any) -> tuple[Any, ...]:
    """Blocks of unlike size, or a scale that goes to the wrong one would not show."""
    rows, stacks, counts = grouped_matmul.sample(key, tiles.exact, matrices, counts)

    def uneven(x: Array) -> Array:
        *_, height, width = x.shape
        return x * (2 ** ((jnp.arange(height)[:, None] // 100 + jnp.arange(width) // 128) % 3)).astype(x.dtype)

    stacks = [x._replace(stack=uneven(x.stack)) for x in stacks]
    stacks = [
        x._replace(rounded=like.rounded and round_stack(x.stack)) for x, like in zip(stacks, matrices, strict=True)
    ]
    return Activations.of(uneven(rows), in_float8=True), tuple(stacks), counts


float8_matmul = Op(
    "float8 grouped matmul",
    _widening(IN_A_LOOP),
    _sample,
    (
        Kernel("Mosaic float8 matmul", ("hopper",), _mosaic, _fits_mosaic),
        Kernel("ragged_dot", ("tpu",), _widening(RAGGED), lambda *_: True),
    ),
    tolerance=0.01,  # A result is rounded once.
)
