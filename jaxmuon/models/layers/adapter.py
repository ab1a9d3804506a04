"""A low-rank adapter (LoRA, Hu et al., arXiv 2106.09685)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jaxmuon.models.ops.projection import project_up
from jaxmuon.models.weights import declaration_of, declare

_UNIFORM = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # Within 1 / sqrt(n_in), as in PEFT.
_UNIFORM_BY_EXPERT = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", batch_axis=0)


class Adapter(nnx.Module):
    """Adds `scale * lora_a @ lora_b` to a frozen matrix, or to each of a stack of experts.

    Each factor is sharded like the axis that it shares with that `weight`, so an adapter adds no collective to the
    forward pass. The factors are abstract: the trainer draws them with their declared initializers.
    """

    def __init__(self, weight: nnx.Param, rank: int, scale: float) -> None:
        *experts, n_in, n_out = weight.shape
        declared = declaration_of(weight)
        *leading, rows, columns = *declared.sharding, *[None] * (weight.ndim - len(declared.sharding))

        def factor(shape: tuple[int, int], axes: tuple[object, object], initializer: nnx.Initializer) -> nnx.Param:
            sharding = PartitionSpec(*leading, *axes)
            metadata = declare(
                initializer=initializer, sharding=sharding, rule="muon", active_share=declared.active_share
            )
            return nnx.Param(jax.ShapeDtypeStruct((*experts, *shape), jnp.float32), **metadata)

        self.scale = scale
        self.lora_a = factor((n_in, rank), (rows, None), _UNIFORM_BY_EXPERT if experts else _UNIFORM)
        self.lora_b = factor((rank, n_out), (None, columns), jax.nn.initializers.zeros)

    def __call__(self, x: Float[Array, "*batch n_in"]) -> Float[Array, "*batch n_out"]:
        return project_up(self.scale * (x @ self.lora_a[...]), self.lora_b[...])

    def added_to(self, weight: Float[Array, "*experts n_in n_out"]) -> Float[Array, "*experts n_in n_out"]:
        """For a layer that needs the matrix itself. The sum is rounded once, as a fully tuned weight would be."""
        change = jnp.matmul(self.lora_a[...], self.lora_b[...], preferred_element_type=jnp.float32)
        return (weight + self.scale * change).astype(weight.dtype)
