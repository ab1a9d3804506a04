"""A call on global arrays: checks them, runs an executor on each device's shards, and reduces what they find."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from pipeline.execution.executor import Executor, PipelinePlan, StepArguments, count_bytes
from pipeline.execution.prefetching import PrefetchingExecutor
from pipeline.execution.programs import vary
from pipeline.execution.scheduled import ScheduledExecutor
from pipeline.execution.unrolled import UnrolledExecutor
from pipeline.stacks.layers import Role
from pipeline.stacks.stats import Stats
from pipeline.stacks.storage import STAGE, Stacked, axes_of

StepResults = tuple[Float[Array, ""], Stats, Stacked]
"""The loss, the statistics and metrics, and the gradients."""


class Step:
    """The compiled functions of a plan.

    Attributes:
        run: Maps `StepArguments`, `backward=` and `frozen=` to `StepResults`.
        forward: Maps `StepArguments` to the last layer's outputs.
    """

    def __init__(self, plan: PipelinePlan) -> None:
        self._plan = plan
        self._storage = plan.storage
        self._count_fn = plan.count_fn
        self._batch_parts = plan.schedule.microbatches * math.prod(plan.storage.mesh.shape[x] for x in plan.batch_axes)
        self._gathered_once = {} if plan.gathered_by_layer else plan.storage.fsdp_axes
        self.run = jax.jit(self._sharded_run, static_argnames=("backward", "frozen"))
        self.forward = jax.jit(self._sharded_forward)

    def inspect(self, measure: Callable[[Executor], Any], arguments: StepArguments, frozen: Collection[str]) -> Any:
        """Traces the executor for these arguments, and returns what `measure` makes of it."""
        results = []

        def run(shards: StepArguments) -> None:
            results.append(measure(self._executor(self._plan, shards, frozen)))

        jax.eval_shape(self._shard_map(run, None), arguments)
        return results[0]

    def _sharded_run(self, arguments: StepArguments, backward: bool, frozen: frozenset[str]) -> StepResults:
        plan = self._plan
        param_specs = self._specs().params

        def run(shards: StepArguments) -> StepResults:
            executor = self._executor(plan, shards, frozen)
            weight = self._loss_weight(shards.targets)
            loss, stats, local_grads = executor.run(weight if backward else None)
            by_path = plan.reducer.by_path([layer.name for layer in plan.layers], stats, weight)
            loss = weight * loss
            grads = {stack: jnp.zeros_like(shards.params[stack], jnp.float32) for stack in frozen}
            for stack, grad in local_grads.items():
                grads[stack] = self._reduce_gradient(stack, grad, param_specs[stack])
            return loss, by_path, grads

        out_specs = PartitionSpec(), PartitionSpec(), param_specs if backward else {}
        return self._shard_map(run, out_specs)(self._checked_and_placed(arguments))

    def _sharded_forward(self, arguments: StepArguments) -> PyTree:
        def run(shards: StepArguments) -> PyTree:
            outputs, _, _ = self._executor(self._plan._replace(loss_fn=None), shards, frozen=()).run(None)
            return outputs

        return self._shard_map(run, self._specs().inputs)(self._checked_and_placed(arguments))

    def _shard_map(self, fn: Callable[[StepArguments], Any], out_specs: Any) -> Callable[[StepArguments], Any]:
        return jax.shard_map(fn, mesh=self._storage.mesh, in_specs=(self._specs(),), out_specs=out_specs)

    def _shardings(self) -> StepArguments:
        storage = self._storage
        params, state = (storage.shardings(storage.with_role(role)) for role in (Role.PARAM, Role.STATE))
        batch: Any = NamedSharding(storage.mesh, PartitionSpec(self._plan.batch_axes))
        replicated: Any = NamedSharding(storage.mesh, PartitionSpec())
        return StepArguments(params, state, inputs=batch, targets=batch, key=replicated, broadcast=replicated)

    def _specs(self) -> StepArguments:
        return jax.tree.map(lambda sharding: sharding.spec, self._shardings())

    def _checked_and_placed(self, arguments: StepArguments) -> StepArguments:
        self._storage.check("params", arguments.params, Role.PARAM)
        self._storage.check("state", arguments.state, Role.STATE)
        self._check_batch((arguments.inputs, arguments.targets))
        return jax.device_put(arguments, self._shardings())

    def _executor(self, plan: PipelinePlan, shards: StepArguments, frozen: Collection[str]) -> Executor:
        """Frozen parameters go in as state, which is not differentiated."""
        gathered = {stack: fsdp.all_gather(shards.params[stack]) for stack, fsdp in self._gathered_once.items()}
        params = {**shards.params, **gathered}
        state = {**shards.state, **{stack: params.pop(stack) for stack in sorted(frozen)}}
        is_mostly_frozen = count_bytes(state) > count_bytes(params) and plan.in_place.isdisjoint(params)
        unrolled = PrefetchingExecutor if plan.gathered_by_layer or is_mostly_frozen else UnrolledExecutor
        executor = unrolled if plan.is_unrolled else ScheduledExecutor
        return executor(plan, shards._replace(params=params, state=state))

    def _reduce_gradient(self, stack: str, grad: Array, spec: PartitionSpec) -> Array:
        """Sums the devices' gradients: over data-parallel replicas, and for a tied weight also over stages."""
        fsdp = self._gathered_once.get(stack)
        if fsdp:
            grad = fsdp.reduce_scatter(grad)
        replicated_over = tuple(axis for axis in (STAGE, *self._plan.batch_axes) if axis not in axes_of(spec))
        return jax.lax.psum(grad, replicated_over)

    def _loss_weight(self, targets: PyTree) -> Float[Array, ""]:
        """What the sum of all microbatches' losses is multiplied by."""
        if self._count_fn is None:
            return jnp.float32(1 / self._batch_parts)
        microbatches = jax.tree.map(lambda x: x.reshape(self._plan.schedule.microbatches, -1, *x.shape[1:]), targets)
        local = jnp.sum(jax.vmap(self._count_fn)(microbatches), dtype=jnp.float32)
        count = jax.lax.psum(vary(local, self._plan.batch_axes), self._plan.batch_axes)
        return jnp.where(count > 0, 1 / count, 0)

    def _check_batch(self, batch: PyTree) -> None:
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
        if len(sizes) != 1 or () in sizes:
            raise ValueError(
                f"All inputs and targets must lead with one batch size, but lead with {sorted(sizes)}. "
                "Pass what has no batch axis in broadcast=."
            )
        ((size,),) = sizes
        parts = self._batch_parts
        if size % parts or not size:
            raise ValueError(
                f"A batch of {size} does not divide into {parts} parts ({self._plan.schedule.microbatches} "
                f"microbatches on each shard of the batch axes). A batch of {size + parts - size % parts} would."
            )
