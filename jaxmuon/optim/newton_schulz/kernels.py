"""The symmetric product in Mosaic GPU and in Pallas for TPU.

Each computes one square tile of the lower triangle at a time, scales and adds while the tile is still on the chip, and
writes it twice: in place, and transposed across the diagonal.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxmuon.optim.base.arrays import MatrixBatch
from jaxmuon.optim.newton_schulz.symmetric import Product, Symmetric

Ref = Any  # Pallas has no public type for its references.
_Tile = Float32[Array, "tile tile"]
_GridIndex = Int[Array, ""]

GPU_TILE = 128
TPU_TILE = 512
_GPU_DEPTH = 64  # Of a step of the contraction: 128 bytes, the widest swizzle.
_STAGES = 3  # 96 KiB of shared memory, so that two blocks share a core and one's store hides behind the other's work.
_SWIZZLED = plgpu.TilingTransform((8, _GPU_DEPTH)), plgpu.SwizzleTransform(128)


class _TiledProduct(NamedTuple):
    """A `Product` whose operands are padded to whole tiles, and have one batch axis.

    Attributes:
        arrays: The distinct operands. One array is often two or all three of them.
        operand_indices: The index in `arrays` of the left operand, the right one and, if there is one, the addend.
        rows, columns: The position of each tile of the lower triangle.
    """

    product: Product
    arrays: list[Array]
    operand_indices: list[int]
    rows: Int[np.ndarray, " tiles"]
    columns: Int[np.ndarray, " tiles"]

    @property
    def is_gram(self) -> bool:
        """Whether this is `left @ leftᵀ`. The right operand is then the left one, read transposed."""
        return self.product.right is None

    @property
    def result_shape(self) -> tuple[int, int, int]:
        count, side, _ = self.arrays[0].shape
        return count, side, side

    def epilogue(
        self, total: _Tile, addend: Ref | None, is_on_diagonal: Bool[Array, ""], iota: Callable[[int], Array]
    ) -> _Tile:
        """Scales and adds to one tile of `left @ right`. `iota(axis)` numbers the tile's rows or its columns."""
        result = self.product.alpha * total
        if addend is not None:
            result += self.product.beta * addend[...].astype(jnp.float32)
        if self.product.diagonal:
            result = jnp.where(iota(0) == iota(1), result + jnp.where(is_on_diagonal, self.product.diagonal, 0), result)
        return result


def on_hopper(product: Product) -> Symmetric:
    return _on_whole_tiles(_hopper, product, GPU_TILE)


def on_tpu(product: Product) -> Symmetric:
    return _on_whole_tiles(_tpu, product, TPU_TILE)


@jax.named_scope("symmetric product")
def _on_whole_tiles(kernel: Callable[[_TiledProduct], Symmetric], product: Product, tile: int) -> Symmetric:
    *batch, side, _ = product.left.shape
    right = product.left if product.right is None else product.right
    operands = [x for x in (product.left, right, product.addend) if x is not None]
    distinct = {id(x): x for x in operands}
    operand_indices = [list(distinct).index(id(x)) for x in operands]
    arrays = [_pad_to_tiles(x, tile) for x in distinct.values()]
    rows, columns = (indices.astype(np.int32) for indices in np.tril_indices(pl.cdiv(side, tile)))
    result = kernel(_TiledProduct(product, arrays, operand_indices, rows, columns))
    return result[:, :side, :side].reshape(*batch, side, side)


def _pad_to_tiles(x: MatrixBatch, tile: int) -> Float[Array, "count padded_rows padded_cols"]:
    *_, rows, cols = x.shape
    padding = [(0, pl.cdiv(size, tile) * tile - size) for size in (rows, cols)]
    return jnp.pad(x.reshape(-1, rows, cols), [(0, 0), *padding])


def _hopper(tiled: _TiledProduct) -> Symmetric:
    """One thread block computes one tile, streaming the operands through shared memory."""
    steps = tiled.arrays[0].shape[-1] // _GPU_DEPTH
    dtype = tiled.arrays[0].dtype

    def kernel(rows: Ref, columns: Ref, *refs: Ref) -> None:
        *inputs, out = refs
        left, right, *addends = (inputs[index] for index in tiled.operand_indices)
        matrix = jax.lax.axis_index("matrix")
        tile = jax.lax.axis_index("tile")
        i = rows[tile]
        j = columns[tile]
        row = pl.ds(i * GPU_TILE, GPU_TILE)
        column = pl.ds(j * GPU_TILE, GPU_TILE)

        def multiply(total: Ref) -> _Tile:
            def step(_: Any, left: Ref, right: Ref) -> None:
                plgpu.wgmma(total, left, right.transpose((1, 0)) if tiled.is_gram else right)
                plgpu.wgmma_wait(1)

            # `wgmma` returns before it has read its operands. A step waits for the one before, and refills its buffer.
            spec = functools.partial(plgpu.BlockSpec, transforms=_SWIZZLED, delay_release=1)
            wide = (GPU_TILE, _GPU_DEPTH)
            tall = (_GPU_DEPTH, GPU_TILE)
            left_spec = spec(wide, lambda k: (i, k))
            right_spec = spec(wide, lambda k: (j, k)) if tiled.is_gram else spec(tall, lambda k: (k, j))
            specs = [left_spec, right_spec]
            pipeline = plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)
            pipeline(left.at[matrix], right.at[matrix])
            return total[...]

        accumulated = pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((GPU_TILE, GPU_TILE), jnp.float32))

        def store(lower: Ref, upper: Ref, arrived: Ref) -> None:
            if addends:  # The addend borrows the buffer that the result then overwrites.
                plgpu.copy_gmem_to_smem(addends[0].at[matrix, row, column], lower, arrived)
                plgpu.barrier_wait(arrived)
            iota = functools.partial(plgpu.broadcasted_iota, jnp.int32, accumulated.shape, layout=plgpu.Layout.WGMMA)
            result = tiled.epilogue(accumulated, lower if addends else None, i == j, iota).astype(dtype)
            lower[...] = result
            upper.transpose((1, 0))[...] = plgpu.layout_cast(result, plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(lower, out.at[matrix, row, column])
            pl.when(i != j)(lambda: plgpu.copy_smem_to_gmem(upper, out.at[matrix, column, row]))
            plgpu.wait_smem_to_gmem(0)

        shared = plgpu.SMEM((GPU_TILE, GPU_TILE), dtype, transforms=_SWIZZLED)
        pl.run_scoped(store, shared, shared, plgpu.Barrier())

    count, _, _ = tiled.result_shape
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(tiled.result_shape, dtype),
        grid=(count, len(tiled.rows)),
        grid_names=("matrix", "tile"),
    )(tiled.rows, tiled.columns, *tiled.arrays)


def _tpu(tiled: _TiledProduct) -> Symmetric:
    """The grid's last axis has one step more than the contraction needs, in which the mirror image is written."""
    operands = [tiled.arrays[index] for index in tiled.operand_indices]
    steps = operands[0].shape[-1] // TPU_TILE
    dtype = operands[0].dtype

    def kernel(rows: Ref, columns: Ref, left: Ref, right: Ref, *refs: Ref) -> None:
        *addends, out, total = refs
        tile = pl.program_id(1)
        step = pl.program_id(2)

        @pl.when(step == 0)
        def start() -> None:
            total[...] = jnp.zeros_like(total)

        @pl.when(step < steps)
        def multiply() -> None:
            contracted_axes = ((1,), (1 if tiled.is_gram else 0,))
            batch_axes = ((), ())
            total[...] += jax.lax.dot_general(
                left[...], right[...], (contracted_axes, batch_axes), jax.lax.Precision.DEFAULT, jnp.float32
            )

        @pl.when(step == steps - 1)
        def store() -> None:
            iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32, total.shape)
            addend = addends[0] if addends else None
            total[...] = tiled.epilogue(total[...], addend, rows[tile] == columns[tile], iota)
            out[...] = total[...].astype(dtype)

        @pl.when(step == steps)
        def mirror() -> None:
            out[...] = total[...].T.astype(dtype)

    def spec(place: Callable[[Array, Array, Array], tuple[Array, Array]]) -> pl.BlockSpec:
        """`place` maps the tile's row, its column and the step to a tile of the array."""

        def index(matrix: _GridIndex, tile: _GridIndex, step: _GridIndex, rows: Ref, columns: Ref) -> tuple[Array, ...]:
            return matrix, *place(rows[tile], columns[tile], step)

        return pl.BlockSpec((None, TPU_TILE, TPU_TILE), index)

    def depth(step: _GridIndex) -> _GridIndex:
        return jnp.minimum(step, steps - 1)  # The mirroring step stays on the last operands, and so loads nothing.

    left_spec = spec(lambda i, j, step: (i, depth(step)))
    right_spec = spec(lambda i, j, step: (j, depth(step)) if tiled.is_gram else (depth(step), j))
    addend_spec = spec(lambda i, j, step: (i, j))
    out_spec = spec(lambda i, j, step: (jnp.where(step < steps, i, j), jnp.where(step < steps, j, i)))
    count, _, _ = tiled.result_shape
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(tiled.result_shape, dtype, manual_axis_type=jax.typeof(operands[0]).manual_axis_type),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(count, len(tiled.rows), steps + 1),
            in_specs=[left_spec, right_spec, addend_spec][: len(operands)],
            out_specs=out_spec,
            scratch_shapes=[pltpu.VMEM((TPU_TILE, TPU_TILE), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel", "parallel", "arbitrary"]),
    )(tiled.rows, tiled.columns, *operands)
