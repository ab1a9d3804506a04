"""The executor for one stage: gradient accumulation over the layers in sequence, as one would write it by hand.

The only loop is over microbatches. A loop over layers would copy each one's weights out of their stack and its
residuals into a buffer, so the layers are unrolled, and compile time grows with their number.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float, PyTree

from pipeline.execution.executor import (
    DeviceResults,
    Executor,
    LayerVariables,
    ScalarInt,
    count_bytes,
    is_on_cpu,
    is_on_gpu,
    zeros_of,
)
from pipeline.execution.programs import LayerArguments, LayerProgram, Policy, differentiate, naming_errors, vary
from pipeline.stacks.storage import STAGE, Stacked, axes_of

Totals = dict[tuple[str, int], Array]
"""The gradients so far, by stack and slot. A GPU would copy a whole stack to add to one slot that is known beforehand.

A stack that is tied, or read in place, is whole in slot 0.
"""


def suits_unrolling(mesh: Mesh | AbstractMesh, policy: Policy | None) -> bool:
    """Whether to use this executor: for one stage, unless it recomputes on a CPU.

    XLA's CPU compiler would run all layers' recomputation at once, and so save no memory. Loops keep the order.
    """
    recomputes = policy is not jax.checkpoint_policies.everything_saveable
    return mesh.shape[STAGE] == 1 and not (recomputes and is_on_cpu(mesh))


class UnrolledExecutor(Executor):
    def run(self, weight: Float[Array, ""] | None) -> DeviceResults:
        variables = [self._variables(layer, program) for layer, program in enumerate(self._program_of_layer)]
        reducer = self.plan.reducer
        backward = weight is not None

        def add_microbatch(totals: Any, microbatch: ScalarInt) -> tuple[Any, None]:
            result, stats, grads = totals
            y, sown, pullbacks = self._forward(variables, microbatch, backward)
            if backward:
                grads = self._backward(pullbacks, vary(weight, self.axes), grads)
            return (self.result.add(result, y, microbatch), list(map(reducer.combine, stats, sown)), grads), None

        result = self.result.initial()
        stats = [reducer.initial(zeros_of(program.stats)) for program in self._program_of_layer]
        microbatches = vary(jnp.arange(self.plan.schedule.microbatches), [STAGE])
        grads = self._zero_totals() if backward else {}
        (result, stats, grads), _ = jax.lax.scan(add_microbatch, (result, stats, grads), microbatches)
        stats = [reducer.across_devices(own, self.axes) for own in stats]
        return self.result.across_devices(result), stats, self._stacked(grads)

    def _saved_bytes(self) -> int:
        inputs = [
            self.types[program.input_type] for program in self._program_of_layer if program.input_type is not None
        ]
        residuals = [program.residuals for program in self._program_of_layer]
        return count_bytes(inputs) + count_bytes(residuals)

    @functools.cached_property
    def _program_of_layer(self) -> list[LayerProgram]:
        programs = {layer: program for program in self.programs for layer in program.layers}
        return [programs[layer] for layer in range(len(programs))]

    def _variables(self, layer: int, program: LayerProgram) -> LayerVariables:
        return self._variables_in_slot(program.stacks, self.plan.storage.slots[layer])

    def _forward(
        self, variables: list[LayerVariables], microbatch: ScalarInt, save: bool
    ) -> tuple[PyTree, list[PyTree], list[Any]]:
        """The last layer's result, each layer's statistics, and if asked to `save` them, each layer's pullback."""
        x = self._microbatch(self.inputs, microbatch)
        stats = []
        pullbacks = []
        for layer, program in enumerate(self._program_of_layer):
            arguments = LayerArguments(*variables[layer], x, *self._side_inputs(layer, microbatch))
            with naming_errors(self.plan.layers[layer]):
                if save:
                    x, sown, pullback = differentiate(program.apply, arguments)
                    pullbacks.append(pullback)
                else:
                    x, sown, _ = program.apply(*arguments)
            stats.append(sown)
        return x, stats, pullbacks

    def _backward(self, pullbacks: list[Any], cotangent: PyTree, totals: Totals) -> Totals:
        """Adds one microbatch's gradients to `totals`."""
        for layer, pullback in reversed(list(enumerate(pullbacks))):
            sinks = {stack: totals[stack, 0] for stack in self._program_of_layer[layer].sinks}
            with naming_errors(self.plan.layers[layer]):
                grads, cotangent = pullback((cotangent, sinks))
            sums = self._accumulate(totals, grads, layer)
            if self._needs_barriers:
                cotangent, sums = barrier((cotangent, sums))
            totals = totals | sums
        return totals

    @functools.cached_property
    def _needs_barriers(self) -> bool:
        """Without them, the compiler puts the weights' gradients off, and holds many layers' arrays meanwhile.

        For a GPU it does so only among the collectives of sharded layers. There a barrier has a price: cuBLAS adds to a
        total within the product only if nothing in the loop reads that sum.
        """
        has_sharded_layers = any(axes_of(spec) for spec in self.plan.storage.specs.values())
        return has_sharded_layers or not is_on_gpu(jax.sharding.get_abstract_mesh())

    def _accumulate(self, totals: Totals, grads: Stacked, layer: int) -> Totals:
        """Those of the totals that one layer's `grads` add to."""
        sums = {}
        for stack, grad in self._reduce_scatter(grads).items():
            key = stack, 0 if self._is_whole(stack) else self.plan.storage.slots[layer]
            sums[key] = grad if stack in self.in_place else totals[key] + grad  # In place, the layer has added it.
        return sums

    def _zero_totals(self) -> Totals:
        totals = {}
        for stack, zeros in self._zero_gradients().items():
            if self._is_whole(stack):
                totals[stack, 0] = zeros
            else:
                in_slot = jnp.zeros_like(zeros, shape=zeros.shape[2:])
                totals |= {(stack, slot): in_slot for slot in range(zeros.shape[1])}
        return totals

    def _stacked(self, totals: Totals) -> Stacked:
        slots = collections.defaultdict(list)
        for stack, slot in sorted(totals):
            slots[stack].append(totals[stack, slot])
        return {stack: parts[0] if self._is_whole(stack) else jnp.stack(parts)[None] for stack, parts in slots.items()}

    def _is_whole(self, stack: str) -> bool:
        return stack in self.tied or stack in self.in_place


def barrier(tree: PyTree) -> PyTree:
    """An optimization barrier that preserves the mesh axes that each leaf varies over.

    JAX's types every leaf as varying wherever any leaf does, so there is one for each set of axes.
    """
    leaves, structure = jax.tree.flatten(tree)
    groups = collections.defaultdict(dict)
    for index, leaf in enumerate(leaves):
        groups[jax.typeof(leaf).manual_axis_type.varying][index] = leaf
    passed = {}
    for group in groups.values():
        passed |= jax.lax.optimization_barrier(group)
    return structure.unflatten(passed[index] for index in range(len(leaves)))
