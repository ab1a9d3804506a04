"""The mesh axes that a model is sharded over inside `shard_map`. Without them, its collectives do nothing."""

import dataclasses

import jax
from jaxtyping import Array, PyTree, Shaped

from jaxmuon.models.ops.groups import Group
from jaxmuon.models.ops.stripes import gather_stripes, own_stripe

__all__ = ["Group", "MeshAxes"]


@dataclasses.dataclass(frozen=True)
class MeshAxes:
    """Names of mesh axes.

    Attributes:
        tensor: They split heads, feed-forward widths and the vocabulary (tensor parallelism), and between layers, the
            sequence (sequence parallelism).
        experts: They split the routed experts.
        experts_per_host: How many neighbours along `experts` share fast links, if the network lies between some.
        context: The devices that share each sequence (context parallelism). Each is given the whole rows of a batch,
            and computes its own stripe of them, which is what `tensor` then splits.
    """

    tensor: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()
    experts_per_host: int | None = None
    context: Group | None = None

    def own_stripe(self, whole: PyTree) -> PyTree:
        """This device's tokens of a batch's rows."""
        return own_stripe(whole, self.context)

    def gather_context(self, stripe: PyTree) -> PyTree:
        """Joins the stripes, as of keys that every query may read."""
        return gather_stripes(stripe, self.context)

    def all_gather(self, x: PyTree) -> PyTree:
        """Joins the devices' shards of the stripe, which is axis 1."""
        return jax.lax.all_gather(x, self.tensor, axis=1, tiled=True)

    def own_shard(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "batch shard ..."]:
        """This device's part of a sequence that all have whole."""
        x = self.own_stripe(x)
        if not self.tensor:
            return x
        length = x.shape[1] // jax.lax.axis_size(self.tensor)
        return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(self.tensor) * length, length, axis=1)

    def reduce_scatter(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "batch shard ..."]:
        """Adds up the devices' partial results, and leaves each its shard of the sequence."""
        return jax.lax.psum_scatter(x, self.tensor, scatter_dimension=1, tiled=True)


UNSHARDED = MeshAxes()
