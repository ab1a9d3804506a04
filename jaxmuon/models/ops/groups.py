"""Groups of neighbouring devices, for collectives that take in only a part of some mesh axes."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Int


class Group(NamedTuple):
    """The devices along `axes` form groups of `size` neighbours. The network lies between groups, or also within them
    if a group `spans_hosts`."""

    axes: tuple[str, ...]
    size: int
    spans_hosts: bool = False

    @property
    def members(self) -> list[list[int]] | None:
        """As the collectives take them."""
        count = jax.lax.axis_size(self.axes)
        if count == self.size:
            return None
        return [list(range(first, first + self.size)) for first in range(0, count, self.size)]

    @property
    def own_index(self) -> Int[Array, ""]:
        return jax.lax.axis_index(self.axes) % self.size
