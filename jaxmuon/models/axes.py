"""The mesh axes that a model is spread over inside `shard_map`. Without them, its collectives do nothing."""

import dataclasses

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree, Shaped


@dataclasses.dataclass(frozen=True)
class Axes:
    """Names of mesh axes.

    Attributes:
        tensor: They split heads, feed-forward widths and the vocabulary, and between layers, the sequence.
        experts: They split the routed experts.
    """

    tensor: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()

    def gather(self, x: PyTree) -> PyTree:
        """Joins the devices' shares of the sequence, which is axis 1."""
        return jax.lax.all_gather(x, self.tensor, axis=1, tiled=True)

    def scatter(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "batch share ..."]:
        """Adds up the devices' partial results, and leaves each its share of the sequence."""
        return jax.lax.psum_scatter(x, self.tensor, scatter_dimension=1, tiled=True)

    def weight_specs(self) -> dict[str, PartitionSpec]:
        """The shards that the layers expect, by globs over paths. All other weights are whole."""
        rows, columns = PartitionSpec(self.tensor), PartitionSpec(None, self.tensor)
        by_column = "q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "wq_b", "gate_proj", "up_proj"
        return {
            "embed/embedding": rows,
            "head/kernel": columns,
            **{f"*/{name}/kernel": columns for name in by_column},
            **{f"*/{name}/kernel": rows for name in ("o_proj", "down_proj")},
            "*/experts/*": PartitionSpec(self.experts),
        }


WHOLE = Axes()
