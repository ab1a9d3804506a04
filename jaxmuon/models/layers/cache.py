"""The key-value cache of one layer."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.cached_attention import write_in_place
from jaxmuon.models.ops.causal import Mask

Arrays = dict[str, Array]


@dataclasses.dataclass
class LayerCache:
    """What a layer keeps of earlier tokens, and where the tokens that it is given now belong. `extend` changes it.

    Attributes:
        arrays: By name, each as `[batch, ..., capacity, dim]`, so that a head's keys are one matrix. The first call of
            a layer makes them.
        capacity: The positions that they have room for.
        positions: Those of the new tokens, which are consecutive and the same in every row.
        length: That of the whole sequence, without padding. Only dynamic RoPE depends on it.
    """

    arrays: Arrays
    capacity: int
    positions: Int[Array, " new"]
    length: Int[Array, ""]

    def extend(self, name: str, new: Float[Array, "batch new *rest"]) -> Float[Array, "batch capacity *rest"]:
        """Stores the new tokens' entries, and returns those of all positions. Mask the later ones with `visible`."""
        new = jnp.moveaxis(new, 1, -2)
        if name not in self.arrays:
            self.arrays[name] = jnp.zeros_like(new, shape=(*new.shape[:-2], self.capacity, new.shape[-1]))
        self.arrays[name] = write_in_place(self.arrays[name], new, self.positions)
        return jnp.moveaxis(self.arrays[name], -2, 1)

    def visible(self, window: int | None = None) -> Mask:
        """A new token sees itself and those before it, up to a sliding `window` in all."""
        distance = self.positions[None, :, None] - jnp.arange(self.capacity)
        return (distance >= 0) & (distance < (window or self.capacity))


def with_capacity(arrays: Arrays, capacity: int) -> Arrays:
    """A cache's arrays, with room for more positions."""
    return {
        name: jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, capacity - x.shape[-2]), (0, 0)]) for name, x in arrays.items()
    }
