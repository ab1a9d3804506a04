"""One device's part of a step, inside `shard_map`: what the executors for one stage and for several have in common."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from pipeline.execution.programs import LayerArguments, LossFn, Policy, select, trace_programs, vary
from pipeline.execution.results import JoinedOutputs, SumOfLosses
from pipeline.execution.schedule import Schedule
from pipeline.stacks.broadcast import Broadcast
from pipeline.stacks.in_stack import StackAndSlot
from pipeline.stacks.layers import Layer
from pipeline.stacks.stats import AuxLosses, Reducer, Stats, check_names
from pipeline.stacks.storage import STAGE, FsdpAxis, Stacked, Storage

CountFn = Callable[[Any], ArrayLike]
ScalarInt = Int[Array, ""]
LayerVariables = tuple[Stacked, dict[str, Any]]
"""One layer's parameters and state, by the names of their stacks."""
DeviceResults = tuple[PyTree, list[Stats], Stacked]
"""The sum of all losses or else the outputs, each layer's statistics, and this device's gradients."""


class PipelinePlan(NamedTuple):
    """All that is fixed before a batch is seen.

    Attributes:
        chunks: Each layer's chunk.
        loss_fn: None for a forward pass that returns the outputs.
        count_fn: If `loss_fn` returns a sum, what counts a microbatch's targets.
        aux_losses: The weights of the statistics that join the loss, by name.
        constants: The weights that layers may close over.
        gathered_by_layer: The stacks that an executor holds as shards, as it does their gradients (FSDP).
        in_place: The stacks whose layers can read them in place.
        prepare: For some of those, a function that is applied once a step.
    """

    layers: Sequence[Layer]
    chunks: Sequence[int]
    storage: Storage
    schedule: Schedule
    loss_fn: LossFn | None
    count_fn: CountFn | None
    aux_losses: Mapping[str, float]
    constants: Sequence[Any]
    reducer: Reducer
    batch_axes: tuple[str, ...]
    policy: Policy | None
    is_unrolled: bool
    gathered_by_layer: Mapping[str, FsdpAxis]
    in_place: frozenset[str]
    prepare: Mapping[str, Callable[[Array], PyTree]]


class StepArguments(NamedTuple):
    """The arrays of one call, or their shapes or shardings."""

    params: Mapping[str, Any]
    state: Mapping[str, Any]
    inputs: PyTree
    targets: PyTree
    key: Any
    broadcast: Any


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
        in_place: The stacks that layers are given whole.
        programs: The traced layers, in order of first use.
        types: The distinct types that pass between layers.
        result: Collects what the last layer gives for each microbatch.
    """

    def __init__(self, plan: PipelinePlan, arguments: StepArguments) -> None:
        params, state, inputs, targets, key, broadcast = arguments
        self.plan = plan
        self.axes = (STAGE, *plan.batch_axes)
        # Were a weight typed as replicated, its gradient would hold a psum, which hangs when one stage reaches it.
        self.params, self.state, self.inputs, self.targets = vary((params, state, inputs, targets), self.axes)
        self.broadcast = vary(broadcast, self.axes)
        self.key = None if key is None else jax.random.fold_in(key, jax.lax.axis_index(plan.batch_axes))
        self.tied = {place.stack for place in plan.storage.places.values() if place.stage is None}
        held = select(self.params | self.state, plan.in_place)
        self.in_place = {stack for stack, array in held.items() if not is_slow_to_slice(array)}
        self._prepared = {stack: prepare(held[stack]) for stack, prepare in select(plan.prepare, self.in_place).items()}
        self.programs, self.types = trace_programs(
            plan.layers,
            plan.storage,
            plan.loss_fn,
            AuxLosses(plan.aux_losses, plan.count_fn) if plan.aux_losses and plan.loss_fn else None,
            plan.constants,
            plan.reducer,
            plan.policy,
            self.axes,
            self._example(),
            plan.is_unrolled,
        )
        if plan.loss_fn is None:
            rows = len(jax.tree.leaves(inputs)[0]) // plan.schedule.microbatches
            self.result = JoinedOutputs(self.programs[-1].output, rows, plan.schedule.microbatches, self.axes)
        else:
            self.result = SumOfLosses(self.axes)
            paths = [path for program in self.programs for path in program.stats]
            check_names("max_stats", plan.reducer.max_stats, paths)
            check_names("aux_losses", plan.aux_losses, paths)

    @abc.abstractmethod
    def run(self, weight: Float[Array, ""] | None) -> DeviceResults:
        """Runs all microbatches. The gradients are those of `weight` times the losses. None skips them."""

    @abc.abstractmethod
    def _saved_bytes(self) -> int:
        """The peak size of the activations that are saved for the backward pass."""

    def working_bytes(self) -> WorkingBytes:
        variables = {stack: count_bytes(array) for stack, array in (self.params | self.state).items()}
        return WorkingBytes(variables, count_bytes(self._zero_gradients()), self._saved_bytes())

    def _example(self) -> LayerArguments:
        """Arguments to trace the layers with."""
        zero = vary(jnp.int32(0), [STAGE])
        params, state = map(self._all_gather, self._variables_in_slot([*self.params, *self.state], 0))
        return LayerArguments(params, state, self._microbatch(self.inputs, zero), *self._side_inputs(zero, zero))

    def _variables_in_slot(self, stacks: Sequence[str], slot: int) -> LayerVariables:
        """One variable from each stack. A device sees only its own stage, at index 0."""

        def in_slot(stacked: Stacked) -> Stacked:
            copied = select(stacked, [stack for stack in stacks if stack not in self.in_place])
            return {stack: array if stack in self.tied else array[0, slot] for stack, array in copied.items()}

        sinks, whole = self._read_in_place(stacks, slot)
        return in_slot(self.params) | sinks, in_slot(self.state) | whole

    def _read_in_place(self, stacks: Sequence[str], slot: ScalarInt | int) -> LayerVariables:
        """Those of `stacks` that are not sliced, as `LayerArguments` holds them."""
        held = select(self.params | self.state, [stack for stack in stacks if stack in self.in_place])
        slots = {stack: vary(jnp.int32(0 if stack in self.tied else slot), self.axes) for stack in held}
        whole = {stack: StackAndSlot(held[stack], slots[stack], self._prepared.get(stack)) for stack in held}
        return select(self._zero_gradients(), held), whole

    def _all_gather(self, shards: dict[str, Any]) -> dict[str, Any]:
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

    def _side_inputs(
        self, layer: ScalarInt | int, microbatch: ScalarInt
    ) -> tuple[PyTree, PRNGKeyArray | None, Broadcast]:
        """The fields of `LayerArguments` after `x`."""
        key = None if self.key is None else jax.random.fold_in(jax.random.fold_in(self.key, layer), microbatch)
        return self._microbatch(self.targets, microbatch), key, self.broadcast

    def _microbatch(self, batch: PyTree, index: ScalarInt) -> PyTree:
        def rows(leaf: Array) -> Array:
            size = len(leaf) // self.plan.schedule.microbatches
            return jax.lax.dynamic_slice_in_dim(leaf, index * size, size)

        return jax.tree.map(rows, batch)


def is_on_cpu(mesh: Mesh | AbstractMesh) -> bool:
    device = mesh.abstract_mesh.abstract_device
    return device is not None and device.platform == "cpu"


def is_on_gpu(mesh: Mesh | AbstractMesh) -> bool:
    device = mesh.abstract_mesh.abstract_device
    return device is not None and device.platform in ("gpu", "cuda")


def is_slow_to_slice(x: Array) -> bool:
    """A CPU would copy a whole bfloat16 array to float32 to read or write one slot of it."""
    return x.dtype == jnp.bfloat16 and is_on_cpu(jax.sharding.get_abstract_mesh())


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def zeros_of(types: PyTree, *leading: int) -> PyTree:
    """Zeros of the given types, varying over the same mesh axes, with `leading` axes added."""

    def zeros(leaf: jax.ShapeDtypeStruct) -> Array:
        return vary(jnp.zeros((*leading, *leaf.shape), leaf.dtype), leaf.manual_axis_type.varying)

    return jax.tree.map(zeros, types)
