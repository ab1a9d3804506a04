"""Makes weights, and declares how each starts, is sharded and is trained."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jaxmuon.models.axes import MeshAxes
from jaxmuon.models.layers.linear import Linear
from jaxmuon.models.ops.projection import project
from jaxmuon.models.weights import declare

Hidden = Float[Array, "batch shard hidden"]
"""The residual stream: this device's shard of the sequence."""

ZEROS = jax.nn.initializers.zeros
ONES = jax.nn.initializers.ones
_normal = functools.cache(jax.nn.initializers.normal)  # Layers share a stack only if their declarations are equal.


class WeightFactory:
    """Draws matrices from a normal distribution. Column- and row-parallel are as in Megatron-LM (arXiv 1909.08053)."""

    def __init__(self, std: float, rngs: nnx.Rngs, axes: MeshAxes) -> None:
        self.normal = _normal(std)
        self.rngs = rngs
        self.axes = axes

    def param(self, *shape: int, **declared: Any) -> nnx.Param:
        return nnx.Param(
            self.normal(self.rngs.params(), shape, "float32"), **declare(initializer=self.normal, **declared)
        )

    def linear(self, n_in: int, n_out: int) -> Linear:
        """Whole on every device."""
        return self._linear(n_in, n_out, PartitionSpec())

    def column_parallel(
        self, n_in: int, n_out: int, *, bias: bool = False, muon_split: int | Sequence[int] | None = None
    ) -> Linear:
        """Each device computes some of the outputs."""
        return self._linear(n_in, n_out, PartitionSpec(None, self.axes.tensor), bias, muon_split)

    def row_parallel(self, n_in: int, n_out: int) -> Linear:
        """Each device reads some of the inputs, and its result is one term of a sum."""
        return self._linear(n_in, n_out, PartitionSpec(self.axes.tensor))

    def _linear(
        self,
        n_in: int,
        n_out: int,
        sharding: PartitionSpec,
        bias: bool = False,
        muon_split: int | Sequence[int] | None = None,
    ) -> Linear:
        linear = Linear(
            n_in,
            n_out,
            use_bias=bias,
            kernel_init=self.normal,
            kernel_metadata=declare(initializer=self.normal, sharding=sharding, rule="muon", muon_split=muon_split),
            bias_metadata=declare(initializer=ZEROS, sharding=PartitionSpec(*sharding[1:]), rule="adamw"),
            dot_general=project,
            rngs=self.rngs,
        )
        linear.is_large = bool(len(sharding))  # What is worth sharding. The others give narrow latents.
        return linear
