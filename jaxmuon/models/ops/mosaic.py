"""What the Mosaic GPU kernels share: the layout of shared memory that Hopper's `wgmma` reads, and a tile's way out."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any

DEPTH = 64  # Of a step of a contraction in bfloat16: 128 bytes, the widest swizzle.


def swizzled(dtype: Any = jnp.bfloat16) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def operand_spec(shape: tuple[int, int], index: Callable[..., Any]) -> plgpu.BlockSpec:
    # `wgmma` returns before it has read its operands. A step waits for the one before, and refills that one's buffer.
    return plgpu.BlockSpec(shape, index, transforms=swizzled(), delay_release=1)


def load_by_row(ref: Ref, shape: tuple[int, int]) -> jax.Array:
    """A vector in shared memory, repeated along the rows of a tile that is laid out as `wgmma` leaves its results."""
    return _repeated(ref, shape, axis=0)


def load_by_column(ref: Ref, shape: tuple[int, int]) -> jax.Array:
    """The same with an entry for each column."""
    return _repeated(ref, shape, axis=1)


def _repeated(ref: Ref, shape: tuple[int, int], axis: int) -> jax.Array:
    index = [()] if "idx" in inspect.signature(plgpu.load).parameters else []  # jax 0.10 asks for one.
    vector = plgpu.load(ref, *index, layout=plgpu.Layout.WGMMA.reduce(1 - axis))
    return jax.lax.broadcast_in_dim(vector, shape, [axis])


def store_tile(tile: jax.Array, out: Ref, *, add: bool = False) -> None:
    """From registers to global memory, by way of shared memory. With `add`, onto what is there."""

    def store(shared: Ref, arrived: Ref) -> None:
        result = tile
        if add:
            plgpu.copy_gmem_to_smem(out, shared, arrived)
            plgpu.barrier_wait(arrived)
            result += shared[...].astype(tile.dtype)
        shared[...] = result.astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared, out)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, plgpu.SMEM(tile.shape, out.dtype, transforms=swizzled(out.dtype)), plgpu.Barrier())
