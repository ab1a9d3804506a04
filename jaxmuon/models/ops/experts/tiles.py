"""The operands of a grouped matmul.

Rows come in tiles of one size, sorted by expert, and no tile has rows of two experts (as in MegaBlocks, arXiv
2211.15841). `counts` says how many tiles each expert has. The tiles after those are unused.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.float8 import SQUARES, Rounded

Tiles = Float[Array, "tiles rows _width"]
Counts = Int[Array, " experts"]
Stack = Float[Array, "*layers experts n_in n_out"]
LayerIndex = Int[Array, ""]
InLayer = tuple[Rounded, LayerIndex]

KERNEL_TILE = 128


class RoundedStack(NamedTuple):
    """For each pass as `[layers, experts, width, depth]`, since FP8 products want their summed axis last."""

    forward: Rounded
    backward: Rounded


class ExpertMatrices(NamedTuple):
    """One matrix for each expert, in a stack that may hold other layers' too.

    Attributes:
        stack: It gets no gradient.
        layer: Which of its layers, counted through all leading axes.
        sink: Shaped like the stack, and never read: it gets the gradient. A product passes it on, and in the backward
            pass adds to the cotangent that comes back through it, in place. None if the matrices are frozen.
        rounded: The stack in FP8, if that has been made for the whole step.
    """

    stack: Stack
    layer: LayerIndex
    sink: Stack | None
    rounded: RoundedStack | None = None


def round_stack(stack: Stack) -> RoundedStack:
    rounded = Rounded.of(by_layer(stack), SQUARES)
    return RoundedStack(rounded.transposed(), rounded)


def by_layer(stack: Stack) -> Float[Array, "layer experts n_in n_out"]:
    return stack.reshape(-1, *stack.shape[-3:])


def expert_of_tile(counts: Counts, tiles: int) -> Int[Array, " tiles"]:
    """An unused tile gets the number after the last expert's."""
    return jnp.sum(jnp.arange(tiles)[:, None] >= jnp.cumsum(counts), axis=1, dtype=jnp.int32)
