"""What becomes of the last layer's result for each microbatch: losses are summed, and outputs are joined."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from pipeline.execution.programs import vary
from pipeline.stacks.storage import STAGE


class SumOfLosses(NamedTuple):
    """Over the microbatches, and over `axes`, which are the stage and batch axes."""

    axes: tuple[str, ...]

    def initial(self) -> Float[Array, ""]:
        return vary(jnp.float32(0), self.axes)

    def add(self, total: Float[Array, ""], loss: Float[Array, ""], microbatch: Int[Array, ""]) -> Float[Array, ""]:
        return total + loss

    def across_devices(self, total: Float[Array, ""]) -> Float[Array, ""]:
        return jax.lax.psum(total, self.axes)


class JoinedOutputs:
    """The outputs for a device's shard of the batch, in the order of its rows."""

    def __init__(self, types: PyTree, rows: int, microbatches: int, axes: Collection[str]) -> None:
        """`types` are those of the output for one microbatch of so many `rows`."""
        for keys, leaf in jax.tree.leaves_with_path(types):
            name = f"output{jax.tree_util.keystr(keys)}"
            others = sorted(leaf.manual_axis_type.varying - set(axes))
            if others:
                raise ValueError(
                    f"The last layer's {name} varies over {others}. For forward, make it whole there, with psum or "
                    "all_gather(..., to='invarying')."
                )
            if leaf.shape[:1] != (rows,):
                raise ValueError(
                    f"forward joins microbatches along the first axis, but for one of {rows} rows the last layer's "
                    f"{name} has shape {leaf.shape}. Sow what has no batch axis."
                )
        self._types = types
        self._rows = rows
        self._microbatches = microbatches
        self._axes = axes

    def initial(self) -> PyTree:
        size = self._microbatches * self._rows
        return vary(jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), self._types), self._axes)

    def add(self, outputs: PyTree, y: PyTree, microbatch: Int[Array, ""]) -> PyTree:
        start = microbatch * self._rows
        return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), outputs, y)

    def across_devices(self, outputs: PyTree) -> PyTree:
        """Only the last layer's stage has anything but zeros, so a sum hands them to all. It would widen booleans."""
        return jax.tree.map(lambda leaf: jax.lax.psum(leaf, STAGE).astype(leaf.dtype), outputs)
