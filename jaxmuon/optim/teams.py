"""Inside `shard_map`: turns every device's blocks of many matrices into a few whole matrices each, and back."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Blocks = Float[Array, "count *block"]
Matrices = Float[Array, "share *matrix"]


@dataclasses.dataclass(frozen=True)
class Team:
    """The devices that hold the same matrices, in blocks or as copies.

    Attributes:
        cuts: For each axis of a matrix, the mesh axes that cut it.
        copies: The mesh axes along which the blocks repeat.
    """

    cuts: tuple[tuple[str, ...], ...]
    copies: tuple[str, ...]

    @property
    def axes(self) -> tuple[str, ...]:
        return sum(self.cuts, self.copies)

    @property
    def size(self) -> int:
        return _size(self.axes)

    def whole_shape(self, block: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size * _size(names) for size, names in zip(block, self.cuts, strict=True))

    def deal(self, blocks: Blocks) -> Matrices:
        """Gives every member an equal share, so the count must be a multiple of the team's size."""
        return self._join(blocks.reshape(_size(self.copies), -1, *blocks.shape[1:])[_index(self.copies)])

    def collect(self, matrices: Matrices) -> Blocks:
        """Inverts `deal`."""
        return jax.lax.all_gather(self._cut(matrices), self.copies, tiled=True)

    def deal_few(self, blocks: Blocks, first: int) -> tuple[Matrices, Bool[Array, ""]]:
        """Gives one matrix each to the members from `first` on, and zeros to the rest. Tells which this one got."""
        matrices = self._join(blocks.at[self._turns(first)].get(mode="fill", fill_value=0))
        return matrices, jnp.less((_index(sorted(self.axes)) - first) % self.size, len(blocks))

    def collect_few(self, matrices: Matrices, first: int, count: int) -> Blocks:
        """Inverts `deal_few`. It sums where `collect` gathers, so that a large team holds no array of mostly zeros."""
        own = self._cut(matrices)
        blocks = jnp.zeros_like(own, shape=(count, *own.shape[1:])).at[self._turns(first)].set(own, mode="drop")
        return jax.lax.psum(blocks, self.copies)

    def _turns(self, first: int) -> Int[Array, " members"]:
        """The place after `first` of each member that shares a copy with this one."""
        names = sorted(self.axes)  # So that teams of the same devices count alike, however they cut their matrices.
        turns = np.roll(np.arange(self.size), first).reshape([_size([name]) for name in names])
        table = turns.transpose([names.index(name) for name in self.axes]).reshape(_size(self.copies), -1)
        return jnp.asarray(table)[_index(self.copies)]

    def _join(self, x: Blocks) -> Matrices:
        for axis, names in enumerate(self.cuts, 1):
            x = jax.lax.all_to_all(x, names, 0, axis, tiled=True) if names else x
        return x

    def _cut(self, x: Matrices) -> Blocks:
        for axis, names in reversed(list(enumerate(self.cuts, 1))):
            x = jax.lax.all_to_all(x, names, axis, 0, tiled=True) if names else x
        return x


def _size(names: Sequence[str]) -> int:
    return math.prod(map(jax.lax.axis_size, names))


def _index(names: Sequence[str]) -> Int[Array, ""] | int:
    return jax.lax.axis_index(tuple(names)) if names else 0
