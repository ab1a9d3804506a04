"""The executor for several stages: a scan over the schedule's ticks, with an explicit backward pass.

All stages run the same code, but different layers. Each layer program sits in a loop whose bounds come from a table, so
a stage runs it zero or more times. Unlike the branches of a `switch`, such loops update gradients and buffers in place.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int, PyTree

from pipeline.execution import tables
from pipeline.execution.executor import (
    DeviceResults,
    Executor,
    LayerVariables,
    PipelinePlan,
    ScalarInt,
    StepArguments,
    count_bytes,
    is_on_cpu,
    is_on_gpu,
    is_slow_to_slice,
    zeros_of,
)
from pipeline.execution.programs import (
    LayerArguments,
    LayerProgram,
    differentiate,
    floats,
    naming_errors,
    residuals_of,
    select,
    vary,
    with_residuals,
)
from pipeline.stacks.storage import STAGE, Stacked


class _Prefetched(NamedTuple):
    """The whole weights of the layer that a program will run next, which is its `turn`-th on this stage."""

    turn: ScalarInt
    weights: Stacked


class _Carry(NamedTuple):
    """What a stage holds from one tick to the next.

    Attributes:
        activations: The latest output of each type, by the type's index.
        cotangents: Likewise for the backward pass.
        saved_inputs: For each type, a buffer of the inputs that wait for their backward pass.
        residuals: For each program that saves more than its input, a buffer of that, by the program's index.
        grads: The gradients so far.
        stats: For each program, the statistics so far, with a row for each of its layers.
        result: The sum of the losses so far, or the outputs so far.
        prefetched: Under FSDP, for each program that serves several layers.
    """

    activations: dict[int, PyTree]
    cotangents: dict[int, PyTree]
    saved_inputs: dict[int, PyTree]
    residuals: dict[int, PyTree]
    grads: Stacked
    stats: dict[int, PyTree]
    result: PyTree
    prefetched: dict[int, _Prefetched]


class ScheduledExecutor(Executor):
    def __init__(self, plan: PipelinePlan, arguments: StepArguments) -> None:
        super().__init__(plan, arguments)
        self.param_bits = jax.tree.map(_to_bits, self.params)
        self.loop_order = tables.loop_order(self.programs, plan.chunks)
        in_order = [self.programs[number] for number in self.loop_order]
        self.loop_bounds = tables.loop_bounds(in_order, plan.chunks, len(plan.schedule.forward_tick))
        self.readers: dict[int, list[int]] = {index: [] for index in range(len(self.types))}  # Layers, by input type.
        for program in self.programs:
            if program.input_type is not None:
                self.readers[program.input_type] += program.layers
        self.input_slots = tables.buffer_slots(plan, self.readers.values())

    @functools.cached_property
    def residual_slots(self) -> Int[np.ndarray, "layers microbatches"]:
        return tables.buffer_slots(self.plan, [program.layers for program in self.programs if program.residuals])

    def run(self, weight: Float[Array, ""] | None) -> DeviceResults:
        backward = weight is not None

        def tick(carry: _Carry, work: Int[Array, "2 2"]) -> tuple[_Carry, None]:
            carry = self._run_chunk(functools.partial(self._forward, backward), work[0], carry, reverse=False)
            if weight is not None:
                carry = self._run_chunk(functools.partial(self._backward, weight), work[1], carry, reverse=True)
                carry = carry._replace(cotangents=self._send(carry.cotangents, by=-1))
            return carry._replace(activations=self._send(carry.activations, by=1)), None

        work = jnp.asarray(self.plan.schedule.work(backward=backward))[:, jax.lax.axis_index(STAGE)]
        carry, _ = jax.lax.scan(tick, self._first_carry(backward), work)
        result = self.result.across_devices(carry.result)
        totals = [self.plan.reducer.across_devices(rows, self.axes) for rows in carry.stats.values()]
        stats = {
            layer: jax.tree.map(operator.itemgetter(row), rows)
            for program, rows in zip(self.programs, totals, strict=True)
            for row, layer in enumerate(program.layers)
        }
        return result, [stats[layer] for layer in sorted(stats)], carry.grads

    def _send(self, by_type: dict[int, PyTree], by: int) -> dict[int, PyTree]:
        """Passes values `by` stages round the ring, but only those of a type that crosses between chunks."""
        chunks = self.plan.chunks
        stages = self.plan.schedule.stages
        ring = [(stage, (stage + by) % stages) for stage in range(stages)]
        received = dict(by_type)
        for index, layers in self.readers.items():
            if any(chunks[layer] != chunks[layer - 1] for layer in layers):
                received[index] = jax.lax.ppermute(by_type[index], STAGE, ring)
        return received

    def _saved_bytes(self) -> int:
        carry = self._first_carry(backward=True)
        return count_bytes((carry.saved_inputs, carry.residuals))

    def _first_carry(self, backward: bool) -> _Carry:
        activations = {index: zeros_of(tree) for index, tree in enumerate(self.types)}
        stats = {
            number: self.plan.reducer.initial(zeros_of(program.stats, len(program.layers)))
            for number, program in enumerate(self.programs)
        }
        result = self.result.initial()
        first_turn = vary(jnp.int32(0), [STAGE])
        prefetched = {
            number: self._prefetch(program, first_turn, backward)
            for number, program in enumerate(self.programs)
            if self._prefetched_stacks(program)
        }
        carry = _Carry(activations, {}, {}, {}, {}, stats, result, prefetched)
        if not backward:
            return carry
        saved_inputs = {
            index: _buffer(self.types[index], self.input_slots[layers]) for index, layers in self.readers.items()
        }
        residuals = {
            number: _buffer(program.residuals, self.residual_slots[program.layers])
            for number, program in enumerate(self.programs)
            if program.residuals
        }
        return carry._replace(
            cotangents=floats(activations), saved_inputs=saved_inputs, residuals=residuals, grads=self._zero_gradients()
        )

    def _run_chunk(self, step: Callable[..., _Carry], work: Int[Array, " 2"], carry: _Carry, reverse: bool) -> _Carry:
        """Calls `step(program's number, layer, microbatch, carry)` for each layer of a chunk, in order or reversed."""
        chunk, microbatch = work

        def run_layers(number: int, bounds: Int[Array, " 2"], carry: _Carry) -> _Carry:
            start, stop = bounds
            mirror = start + stop - 1

            def body(i: ScalarInt, carry: _Carry) -> _Carry:
                return step(number, mirror - i if reverse else i, microbatch, carry)

            first = self.plan.layers[self.programs[number].layers[0]]
            with naming_errors(first), jax.named_scope(f"{'backward' if reverse else 'forward'} like {first.name}"):
                return jax.lax.fori_loop(start, stop, body, carry)

        def run_round(carry: _Carry, bounds: Int[Array, "programs 2"]) -> tuple[_Carry, None]:
            loops = list(enumerate(self.loop_order))
            for position, number in reversed(loops) if reverse else loops:
                carry = run_layers(number, bounds[position], carry)
            return carry, None

        carry, _ = jax.lax.scan(run_round, carry, jnp.asarray(self.loop_bounds)[chunk], reverse=reverse)
        return carry

    def _forward(self, save: bool, number: int, layer: ScalarInt, microbatch: ScalarInt, carry: _Carry) -> _Carry:
        """Runs one layer, and if a backward pass will follow, saves its input and its residuals."""
        program = self.programs[number]
        if program.input_type is None:
            x = self._microbatch(self.inputs, microbatch)
        else:
            x = carry.activations[program.input_type]
            if save:
                slot = jnp.asarray(self.input_slots)[layer, microbatch]
                buffer = _write(carry.saved_inputs[program.input_type], slot, x)
                carry = carry._replace(saved_inputs=carry.saved_inputs | {program.input_type: buffer})
        if save and program.output_type is None:
            return carry  # The backward pass runs the last layer anyway, so logits are never stored or sent.

        variables, carry = self._variables(number, layer, carry, backward=save)
        arguments = LayerArguments(*variables, x, *self._side_inputs(layer, microbatch))
        if save and program.residuals:
            y, stats, pullback = differentiate(program.apply, arguments)
            slot = jnp.asarray(self.residual_slots)[layer, microbatch]
            buffer = _write(carry.residuals[number], slot, residuals_of(program, pullback))
            carry = carry._replace(residuals=carry.residuals | {number: buffer})
        else:
            y, stats, _ = program.apply(*arguments)
        return self._record(number, layer, microbatch, carry, y, stats)

    def _backward(self, weight: Array, number: int, layer: ScalarInt, microbatch: ScalarInt, carry: _Carry) -> _Carry:
        """Recomputes one layer from its saved input, adds its gradients up, and passes the cotangent on."""
        program = self.programs[number]
        is_last = program.output_type is None
        if program.input_type is None:
            x = self._microbatch(self.inputs, microbatch)
        else:
            slot = jnp.asarray(self.input_slots)[layer, microbatch]
            x = _read(carry.saved_inputs[program.input_type], slot, self.types[program.input_type])

        variables, carry = self._variables(number, layer, carry, backward=True)
        arguments = LayerArguments(*variables, x, *self._side_inputs(layer, microbatch))
        y, stats, pullback = differentiate(program.apply, arguments)
        if program.residuals:
            slot = jnp.asarray(self.residual_slots)[layer, microbatch]
            pullback = with_residuals(pullback, _read(carry.residuals[number], slot, program.residuals))

        y_cotangent = vary(weight, self.axes) if program.output_type is None else carry.cotangents[program.output_type]
        grads, x_cotangent = pullback((y_cotangent, select(carry.grads, program.sinks)))
        carry = carry._replace(grads=carry.grads | self._accumulate(carry.grads, grads, layer))
        if program.input_type is not None:
            carry = carry._replace(cotangents=carry.cotangents | {program.input_type: x_cotangent})
        return self._record(number, layer, microbatch, carry, y, stats) if is_last else carry

    def _accumulate(self, totals: Stacked, grads: Stacked, layer: ScalarInt) -> Stacked:
        """The totals of the stacks in `grads`, with one layer's gradients added."""
        slot = self._slot(layer)

        def add(stack: str, total: Array, grad: Array) -> Array:
            if stack in self.in_place:
                return grad  # The layer has added to the total.
            if stack in self.tied:
                return total + grad
            if is_on_cpu(jax.sharding.get_abstract_mesh()):  # This compiles sooner than the scatter below.
                return _set(total, slot, _get(total, slot, axis=1) + grad, axis=1)
            # For a GPU, XLA makes one in-place add of this form alone: not of the above, nor with unchecked indices.
            return total.at[0, slot].add(grad)

        return {stack: add(stack, totals[stack], grad) for stack, grad in self._reduce_scatter(grads).items()}

    def _record(
        self, number: int, layer: ScalarInt, microbatch: ScalarInt, carry: _Carry, y: PyTree, stats: PyTree
    ) -> _Carry:
        """Takes in a layer's statistics, and leaves its output for the next layer, or adds it to the result."""
        program = self.programs[number]
        row = jnp.sum(jnp.asarray(program.layers) < layer)  # Its index among the program's layers.

        def take_in(combine: Callable[[Array, Array], Array], rows: Array, value: Array) -> Array:
            return _set(rows, row, combine(_get(rows, row), value))

        totals = jax.tree.map(take_in, self.plan.reducer.operators(stats), carry.stats[number], stats)
        carry = carry._replace(stats=carry.stats | {number: totals})
        if program.output_type is None:
            return carry._replace(result=self.result.add(carry.result, y, microbatch))
        return carry._replace(activations=carry.activations | {program.output_type: y})

    def _variables(self, number: int, layer: ScalarInt, carry: _Carry, backward: bool) -> tuple[LayerVariables, _Carry]:
        """A layer's parameters and state. It starts the gather of the next layer's, to overlap this one's work."""
        program = self.programs[number]
        whole = {}
        if number in carry.prefetched:
            turn, whole = carry.prefetched[number]
            carry = carry._replace(prefetched=carry.prefetched | {number: self._prefetch(program, turn + 1, backward)})
        copied = [stack for stack in program.stacks if stack not in self.in_place]
        whole = whole | self._fetch([stack for stack in copied if stack not in whole], layer)
        params = {stack: _from_bits(whole[stack], x.dtype) for stack, x in select(self.params, copied).items()}
        state = {stack: whole[stack] for stack in select(self.state, copied)}
        sinks, in_stacks = self._read_in_place(program.stacks, self._slot(layer))
        return (params | sinks, state | in_stacks), carry

    def _fetch(self, stacks: Sequence[str], layer: ScalarInt) -> Stacked:
        slot = self._slot(layer)
        held = self.param_bits | self.state

        def of_layer(stack: str) -> Array:
            if stack not in self.tied:
                return _get(held[stack], slot, axis=1)[0]
            # Without the barrier, the compiler would hoist whatever a layer makes of a tied weight out of the loops,
            # and hold it throughout the step.
            weight, _ = jax.lax.optimization_barrier((held[stack], layer))
            return weight

        return self._all_gather({stack: of_layer(stack) for stack in stacks})

    def _prefetch(self, program: LayerProgram, turn: ScalarInt, backward: bool) -> _Prefetched:
        layer = jnp.asarray(tables.turns(self.plan, program.layers, backward))[jax.lax.axis_index(STAGE), turn]
        return _Prefetched(turn, self._fetch(self._prefetched_stacks(program), layer))

    def _prefetched_stacks(self, program: LayerProgram) -> list[str]:
        """A tied weight, or a lone layer's, would be whole throughout the step."""
        stacks = [stack for stack in program.stacks if stack in self.plan.gathered_by_layer and stack not in self.tied]
        return stacks if len(program.layers) > 1 else []

    def _slot(self, layer: ScalarInt) -> ScalarInt:
        return jnp.asarray(self.plan.storage.slots)[layer]


def _buffer(types: PyTree, slots: Int[np.ndarray, "layers microbatches"]) -> PyTree:
    return jax.tree.map(_to_bits, zeros_of(types, int(slots.max()) + 1))


def _write(buffer: PyTree, index: ScalarInt, values: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, value: _set(leaf, index, _row_major(_to_bits(value)[None])), buffer, values)


def _read(buffer: PyTree, index: ScalarInt, types: PyTree) -> PyTree:
    def read(leaf: Array, wanted: jax.ShapeDtypeStruct) -> Array:
        slot = jax.lax.dynamic_index_in_dim(leaf, index, allow_negative_indices=False)
        return _from_bits(_row_major(slot)[0], wanted.dtype)

    return jax.tree.map(read, buffer, types)


def _row_major(slot: Array) -> Array:
    """Or for a GPU, XLA orders a buffer's axes as each loop's layers like, and transposes all of it between loops."""
    if not is_on_gpu(jax.sharding.get_abstract_mesh()) or jnp.issubdtype(slot.dtype, jax.dtypes.prng_key):
        return slot
    return with_layout_constraint(slot, Layout(tuple(range(slot.ndim))))


def _get(array: Array, index: ScalarInt, axis: int = 0) -> Array:
    """Indexing, without the checks for negative and stray indices, which add much to the time to compile."""
    return jax.lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def _set(array: Array, index: ScalarInt, value: Array, axis: int = 0) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, index, axis, allow_negative_indices=False)


def _to_bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if is_slow_to_slice(x) else x


def _from_bits(x: Array, dtype: Any) -> Array:
    return jax.lax.bitcast_convert_type(x, dtype) if x.dtype != dtype else x
