"""One device's part of a step, inside `shard_map`: what the executors for one stage and for several have in common."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from pipeline.layers import Layer
from pipeline.programs import LayerArguments, LossFn, Policy, trace_programs, vary
from pipeline.schedule import Schedule
from pipeline.stats import Reducer
from pipeline.storage import STAGE, FsdpAxis, Stacked, Storage

ScalarInt = Int[Array, ""]
LayerVariables = tuple[Stacked, Stacked]
"""One layer's parameters and state, by the names of their stacks."""
StepResults = tuple[Float[Array, ""], dict[str, PyTree], Stacked]
"""The loss, the statistics by path, and the gradients."""


class PipelinePlan(NamedTuple):
    """All that is fixed before a batch is seen.

    Attributes:
        chunks: Each layer's chunk.
        gathered_by_layer: The stacks that an executor holds as shards, as it does their gradients (FSDP).
    """

    layers: Sequence[Layer]
    chunks: Sequence[int]
    storage: Storage
    schedule: Schedule
    loss_fn: LossFn
    reducer: Reducer
    batch_axes: tuple[str, ...]
    policy: Policy | None
    is_unrolled: bool
    gathered_by_layer: Mapping[str, FsdpAxis]


class WorkingBytes(NamedTuple):
    """The bytes that one device holds throughout a step.

    Attributes:
        stacks: Each stack of parameters and of state, after any gather of the whole of it.
        gradients: The accumulated gradients.
        activations: The inputs and residuals that are saved for the backward pass.
    """

    stacks: dict[str, int]
    gradients: int
    activations: int


class Executor(abc.ABC):
    """Runs a plan on one device's shards.

    Attributes:
        axes: The stage and batch axes.
        tied: The stacks that are one tied variable, without axes for stage and slot.
        programs: The traced layers, in order of first use.
        types: The distinct types that pass between layers.
    """

    def __init__(
        self,
        plan: PipelinePlan,
        params: Stacked,
        state: Stacked,
        inputs: PyTree,
        targets: PyTree,
        key: PRNGKeyArray | None,
    ) -> None:
        self.plan = plan
        self.axes = (STAGE, *plan.batch_axes)
        # Were a weight typed as replicated, its gradient would hold a psum, which hangs when one stage reaches it.
        self.params, self.state, self.inputs, self.targets = vary((params, state, inputs, targets), self.axes)
        self.key = None if key is None else jax.random.fold_in(key, jax.lax.axis_index(plan.batch_axes))
        self.tied = {place.stack for place in plan.storage.places.values() if place.stage is None}
        self.programs, self.types = trace_programs(
            plan.layers,
            plan.storage,
            plan.loss_fn,
            plan.reducer,
            plan.policy,
            self.axes,
            self._example(),
            plan.is_unrolled,
        )

    @abc.abstractmethod
    def run(self, weight: Float[Array, ""], *, backward: bool) -> StepResults:
        """Returns `weight` times the sum of all losses, the statistics by path, and this device's gradients."""

    @abc.abstractmethod
    def _saved_bytes(self) -> int:
        """The peak size of the activations that are saved for the backward pass."""

    def working_bytes(self) -> WorkingBytes:
        variables = {stack: count_bytes(array) for stack, array in (self.params | self.state).items()}
        return WorkingBytes(variables, count_bytes(self._zero_gradients()), self._saved_bytes())

    def _example(self) -> LayerArguments:
        """Arguments to trace the layers with."""
        zero = vary(jnp.int32(0), [STAGE])
        params, state = (self._all_gather(self._in_slot(stacked, 0)) for stacked in (self.params, self.state))
        return LayerArguments(params, state, self._microbatch(self.inputs, zero), *self._targets_and_key(zero, zero))

    def _in_slot(self, stacked: Stacked, slot: int) -> Stacked:
        """One variable from each stack. A device sees only its own stage, at index 0."""
        return {stack: array if stack in self.tied else array[0, slot] for stack, array in stacked.items()}

    def _all_gather(self, shards: Stacked) -> Stacked:
        """One layer's variables, whole."""
        fsdp = self.plan.gathered_by_layer
        return {stack: fsdp[stack].all_gather(x) if stack in fsdp else x for stack, x in shards.items()}

    def _reduce_scatter(self, grads: Stacked) -> Stacked:
        """One layer's gradients, as this device accumulates them. Replicas are summed in float32 too."""
        fsdp = self.plan.gathered_by_layer
        wide = {stack: grad.astype(jnp.promote_types(grad.dtype, "float32")) for stack, grad in grads.items()}
        return {stack: fsdp[stack].reduce_scatter(x) if stack in fsdp else x for stack, x in wide.items()}

    def _zero_gradients(self) -> Stacked:
        return {stack: jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")) for stack, x in self.params.items()}

    def _targets_and_key(self, layer: ScalarInt | int, microbatch: ScalarInt) -> tuple[PyTree, PRNGKeyArray | None]:
        key = None if self.key is None else jax.random.fold_in(jax.random.fold_in(self.key, layer), microbatch)
        return self._microbatch(self.targets, microbatch), key

    def _microbatch(self, batch: PyTree, index: ScalarInt) -> PyTree:
        def rows(leaf: Array) -> Array:
            size = len(leaf) // self.plan.schedule.microbatches
            return jax.lax.dynamic_slice_in_dim(leaf, index * size, size)

        return jax.tree.map(rows, batch)


def is_on_cpu(mesh: Mesh | AbstractMesh) -> bool:
    device = mesh.abstract_mesh.abstract_device
    return device is not None and device.platform == "cpu"


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def zeros_of(types: PyTree, *leading: int) -> PyTree:
    """Zeros of the given types, varying over the same mesh axes, with `leading` axes added."""

    def zeros(leaf: jax.ShapeDtypeStruct) -> Array:
        return vary(jnp.zeros((*leading, *leaf.shape), leaf.dtype), leaf.manual_axis_type.varying)

    return jax.tree.map(zeros, types)
