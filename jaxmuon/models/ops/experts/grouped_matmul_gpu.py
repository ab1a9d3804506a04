"""The grouped matmul's products in Mosaic GPU, for Hopper. A block of threads computes one square of the result.

No tile has rows of two experts, so nothing is masked. Weights are read, and gradients added, where they lie in a stack.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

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
from jaxmuon.models.ops.mosaic import DEPTH, Ref, operand_spec, store_tile
from jaxmuon.models.ops.varying import unvarying

_SIDE = KERNEL_TILE
_STAGES = 3  # 96 KiB of shared memory, so that two blocks share a core and one's store hides behind the other's work.
_SQUARE = plgpu.WGMMAAccumulatorRef((_SIDE, _SIDE), jnp.float32)
# Not "expert": under the name of an axis of the devices' mesh, a kernel gets the device's index and not its block's.
_OUTER_GRID = "matrix", "row", "column"


def times(tiles: Sequence[Tiles], matrices: Sequence[ExpertMatrices], counts: Counts, transpose: bool) -> Tiles:
    count, _, depth = tiles[0].shape
    width = matrices[0].stack.shape[-2 if transpose else -1]

    def kernel(experts: Ref, layers: Ref, *refs: Ref) -> None:
        *operands, out = refs
        tile = jax.lax.axis_index("tile")
        column = jax.lax.axis_index("column")
        expert = experts[tile]
        left_spec = operand_spec((_SIDE, DEPTH), lambda k: (0, k))
        if transpose:
            right_spec = operand_spec((_SIDE, DEPTH), lambda k: (column, k))
        else:
            right_spec = operand_spec((DEPTH, _SIDE), lambda k: (k, column))

        def multiply(total: Ref) -> jax.Array:
            def step(_: Any, left: Ref, right: Ref) -> None:
                plgpu.wgmma(total, left, right.transpose((1, 0)) if transpose else right)
                plgpu.wgmma_wait(1)

            @pl.when(expert < len(counts))
            def add_terms() -> None:
                for term, (rows, stack) in enumerate(zip(operands[: len(tiles)], operands[len(tiles) :], strict=True)):
                    plgpu.emit_pipeline(
                        step, grid=(depth // DEPTH,), in_specs=[left_spec, right_spec], max_concurrent_steps=_STAGES
                    )(rows.at[tile], stack.at[layers[term], expert])
                    plgpu.wgmma_wait(0)  # The next term's loads reuse these buffers.

            return total[...]

        store_tile(pl.run_scoped(multiply, _SQUARE), out.at[tile, :, pl.ds(column * _SIDE, _SIDE)])

    layers = jnp.stack([x.layer for x in matrices])
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((count, _SIDE, width), tiles[0].dtype),
        grid=(count, width // _SIDE),
        grid_names=("tile", "column"),
    )(expert_of_tile(counts, count), layers, *tiles, *(by_layer(x.stack) for x in matrices))


def add_outer(total: Stack, layer: LayerIndex, left: Tiles, right: Tiles, counts: Counts) -> Stack:
    def kernel(layer: Ref, first_steps: Ref, steps: Ref, left: Ref, right: Ref, sums: Ref) -> None:
        expert, row, column = (jax.lax.axis_index(name) for name in _OUTER_GRID)
        first = first_steps[expert]
        count = steps[expert]

        def multiply(square: Ref) -> jax.Array:
            def step(_: Any, left: Ref, right: Ref) -> None:
                plgpu.wgmma(square, left.transpose((1, 0)), right)
                plgpu.wgmma_wait(1)

            specs = [
                operand_spec((DEPTH, _SIDE), lambda k: (first + k, row)),
                operand_spec((DEPTH, _SIDE), lambda k: (first + k, column)),
            ]
            plgpu.emit_pipeline(step, grid=(count,), in_specs=specs, max_concurrent_steps=_STAGES)(left, right)
            return square[...]

        @pl.when(count > 0)
        def add() -> None:
            out = sums.at[layer[0], expert, pl.ds(row * _SIDE, _SIDE), pl.ds(column * _SIDE, _SIDE)]
            store_tile(pl.run_scoped(multiply, _SQUARE), out, add=True)

    steps = (counts * (_SIDE // DEPTH)).astype(jnp.int32)
    operands = layer[None], jnp.cumsum(steps) - steps, steps, *(jax.lax.collapse(x, 0, 2) for x in (left, right))
    mesh = plgpu.Mesh(grid=(len(counts), left.shape[-1] // _SIDE, right.shape[-1] // _SIDE), grid_names=_OUTER_GRID)
    sums = jax.new_ref(unvarying(by_layer(total)))
    launch: Any = pl.kernel(kernel, out_type=(), mesh=mesh)
    launch(*unvarying(operands), sums)
    return jax.freeze(sums).reshape(total.shape)
