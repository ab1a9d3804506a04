"""The FP8 grouped matmul's products in Mosaic GPU, for Hopper. A block of threads computes one square of the result.

Hopper's `wgmma` knows no scales, and adds FP8 products with only 14 bits. So after each block of 128 the partial sum
is scaled and added to a float32 total. It takes FP8 operands only with the summed axis last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmuon.models.ops.experts.tiles import Counts, InLayer, LayerIndex, Stack, Tiles, by_layer, expert_of_tile
from jaxmuon.models.ops.float8 import BLOCK, Rounded
from jaxmuon.models.ops.mosaic import Ref, load_by_column, load_by_row, store_tile, swizzled
from jaxmuon.models.ops.varying import unvarying

_HALF = BLOCK // 2, BLOCK  # The total and a partial sum of the whole square would take all of a thread's registers.
_STAGES = 3  # 99 KiB of shared memory, so that two blocks share a core, and one multiplies while the other scales.
_OUTER_GRID = "matrix", "row", "column"

Halves = tuple[jax.Array, ...]


class _Operand(NamedTuple):
    """`values` are `[rows, depth]`, and `scales` `[depth / 128, rows]`, flat. `place` maps a step to its block."""

    values: Ref
    scales: Ref
    place: Callable[[Any], tuple[Any, Any]]

    def specs(self) -> list[plgpu.BlockSpec]:
        def scales_place(step: Any) -> tuple[Any]:
            row, depth = self.place(step)
            return (depth * (self.values.shape[0] // BLOCK) + row,)

        return [
            plgpu.BlockSpec((BLOCK, BLOCK), self.place, transforms=swizzled(self.values.dtype)),
            plgpu.BlockSpec((BLOCK,), scales_place),
        ]


def times(tiles: Sequence[Rounded], weights: Sequence[InLayer], counts: Counts, dtype: Any) -> Tiles:
    count, _, depth = tiles[0].bits.shape
    stacks, layers = zip(*weights, strict=True)
    width = stacks[0].bits.shape[-2]

    def kernel(experts: Ref, layers: Ref, operands: Any, out: Ref) -> None:
        tile = jax.lax.axis_index("tile")
        column = jax.lax.axis_index("column")
        expert = experts[tile]

        def add_terms() -> Halves:
            total = _zeros()
            for term, (rows, stack, scales) in enumerate(operands):
                left = _Operand(*rows, place=lambda step: (tile, step))
                right = _Operand(stack.at[layers[term], expert], scales.at[expert], lambda step: (column, step))
                total = _add_product(total, left, right, depth // BLOCK)
            return total

        total = jax.lax.cond(expert < len(counts), add_terms, _zeros)
        _store(total, out.at[tile, :, pl.ds(column * BLOCK, BLOCK)])

    operands = []
    for rows, (stack, layer) in zip(tiles, weights, strict=True):
        by_column = jnp.repeat(stack.scales[layer].mT, BLOCK, axis=2)
        operands.append((_flat(rows), stack.values, jax.lax.collapse(by_column, 1)))
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((count, BLOCK, width), dtype),
        grid=(count, width // BLOCK),
        grid_names=("tile", "column"),
    )(expert_of_tile(counts, count), jnp.stack(layers), operands)


def add_outer(total: Stack, layer: LayerIndex, left: Rounded, right: Rounded, counts: Counts) -> Stack:
    rows, columns = (size // BLOCK for size in total.shape[-2:])

    def kernel(layer: Ref, first_tiles: Ref, counts: Ref, lefts: Any, rights: Any, sums: Ref) -> None:
        expert, row, column = (jax.lax.axis_index(name) for name in _OUTER_GRID)
        first = first_tiles[expert]
        count = counts[expert]

        @pl.when(count > 0)
        def add() -> None:
            left = _Operand(*lefts, place=lambda step: ((first + step) * rows + row, 0))
            right = _Operand(*rights, place=lambda step: ((first + step) * columns + column, 0))
            out = sums.at[layer[0], expert, pl.ds(row * BLOCK, BLOCK), pl.ds(column * BLOCK, BLOCK)]
            _store(_add_product(_zeros(), left, right, count), out, add=True)

    counts = counts.astype(jnp.int32)
    operands = layer[None], jnp.cumsum(counts) - counts, counts, _flat(left.transposed()), _flat(right.transposed())
    mesh = plgpu.Mesh(grid=(len(counts), rows, columns), grid_names=_OUTER_GRID)
    sums = jax.new_ref(unvarying(by_layer(total)))
    launch: Any = pl.kernel(kernel, out_type=(), mesh=mesh)
    launch(*unvarying(operands), sums)
    return jax.freeze(sums).reshape(total.shape)


def _flat(x: Rounded) -> tuple[jax.Array, jax.Array]:
    """The values and scales of an `_Operand`, from tiles that lie one below the other."""
    return jax.lax.collapse(x.values, 0, 2), jax.lax.collapse(x.scales, 0, 2).T.ravel()


def _zeros() -> Halves:
    return (plgpu.layout_cast(jnp.zeros(_HALF, jnp.float32), plgpu.Layout.WGMMA),) * 2


def _half(number: int) -> Any:
    return pl.ds(number * _HALF[0], _HALF[0])


def _add_product(total: Halves, left: _Operand, right: _Operand, steps: Any) -> Halves:
    def step(_: Any, rows: Ref, row_scales: Ref, columns: Ref, column_scales: Ref, total: Halves) -> Halves:
        def product(number: int) -> jax.Array:
            def multiply(partial: Ref) -> jax.Array:
                plgpu.wgmma(partial, rows.at[_half(number)], columns.transpose((1, 0)))
                return partial[...]

            partial = pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef(_HALF, jnp.float32))
            return partial * load_by_row(row_scales.at[_half(number)], _HALF) * load_by_column(column_scales, _HALF)

        return tuple(half + product(number) for number, half in enumerate(total))

    specs = [*left.specs(), *right.specs()]
    pipeline = plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES, init_carry=total)
    result: Any = pipeline(left.values, left.scales, right.values, right.scales)
    return result


def _store(total: Halves, out: Ref, *, add: bool = False) -> None:
    for number, half in enumerate(total):
        store_tile(half, out.at[_half(number)], add=add)
