"""The key-value cache of one layer."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.attention.cached import write_in_place
from jaxmuon.models.ops.attention.causal import Mask

Arrays = dict[str, Array]


class PrefixTree(NamedTuple):
    """Sequences that share their beginnings, laid out depth first. A token sees its ancestors.

    Attributes:
        depths: Each slot's position in its sequences.
        ends: The slot after its last descendant.
    """

    depths: Int[Array, "batch capacity"]
    ends: Int[Array, "batch capacity"]


@dataclasses.dataclass
class LayerCache:
    """What a layer keeps of earlier tokens, and where the tokens that it is given now belong. `extend` changes it.

    Attributes:
        arrays: By name, each as `[batch, ..., capacity, dim]`, so that a head's keys are one matrix. The first call of
            a layer makes them.
        capacity: The positions that they have room for.
        slots: Those of the new tokens, which are consecutive and the same in every row.
        length: That of the whole sequence, without what fills its last chunk. Only dynamic RoPE depends on it.
        padding: The slots before each row's first token.
        tree: For rows that are not one sequence each. They have no padding.
    """

    arrays: Arrays
    capacity: int
    slots: Int[Array, " new"]
    length: Int[Array, ""]
    padding: Int[Array, " batch"]
    tree: PrefixTree | None = None

    @property
    def positions(self) -> Int[Array, "batch new"]:
        return self.tree.depths[:, self.slots] if self.tree else self.slots - self.padding[:, None]

    def extend(self, name: str, new: Float[Array, "batch new *rest"]) -> Float[Array, "batch capacity *rest"]:
        """Stores the new tokens' entries, and returns those of all positions. Mask the later ones with `visible`."""
        new = jnp.moveaxis(new, 1, -2)
        if name not in self.arrays:
            self.arrays[name] = jnp.zeros_like(new, shape=(*new.shape[:-2], self.capacity, new.shape[-1]))
        self.arrays[name] = write_in_place(self.arrays[name], new, self.slots)
        return jnp.moveaxis(self.arrays[name], -2, 1)

    def visible(self, window: int | None = None) -> Mask:
        """A new token sees itself and the tokens before it, up to a sliding `window` in all."""
        distance = self.slots[None, :, None] - jnp.arange(self.capacity)
        if self.tree:
            is_ancestor = (distance >= 0) & (self.slots[:, None] < self.tree.ends[:, None])
            is_near = self.positions[..., None] - self.tree.depths[:, None] < (window or self.capacity)
            return is_ancestor & is_near
        is_token = jnp.arange(self.capacity) >= self.padding[:, None, None]
        return (distance == 0) | (is_token & (distance > 0) & (distance < (window or self.capacity)))


def with_capacity(arrays: Arrays, capacity: int) -> Arrays:
    """A cache's arrays, with room for more positions."""
    return {
        name: jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, capacity - x.shape[-2]), (0, 0)]) for name, x in arrays.items()
    }
