"""The static tables from which a stage looks up what to run in a tick, and where to save it."""

import graphlib
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from pipeline.execution.executor import PipelinePlan
from pipeline.execution.programs import LayerProgram


def loop_order(programs: Sequence[LayerProgram], chunks: Sequence[int]) -> list[int]:
    """An order of the programs in which every chunk takes one round, if there is one, and else that of first use.

    A GPU waits for the host at every loop of every round, even at one that has nothing to run.
    """
    program_of = {layer: number for number, program in enumerate(programs) for layer in program.layers}
    earlier: dict[int, set[int]] = {number: set() for number in range(len(programs))}
    for layer in range(1, len(chunks)):
        if chunks[layer] == chunks[layer - 1] and program_of[layer] != program_of[layer - 1]:
            earlier[program_of[layer]].add(program_of[layer - 1])
    try:
        return list(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError:
        return list(earlier)


def loop_bounds(
    programs: Sequence[LayerProgram], chunks: Sequence[int], chunk_count: int
) -> Int[np.ndarray, "{chunk_count}+1 rounds programs 2"]:
    """For each chunk, the range of layers that each program's loop runs over, which may be empty.

    A round runs each program's loop once, in order. A chunk whose layers use the programs A A B A takes two rounds:
    A A B, and then A. The extra last chunk has no layers, and `IDLE` indexes it.
    """
    program_of = {layer: number for number, program in enumerate(programs) for layer in program.layers}
    ranges: dict[tuple[int, int, int], tuple[int, int]] = {}
    round_ = 0
    for layer, chunk in enumerate(chunks):
        if layer == 0 or chunk != chunks[layer - 1]:
            round_ = 0
        elif program_of[layer] < program_of[layer - 1]:  # This round has already passed its program.
            round_ += 1
        loop = chunk, round_, program_of[layer]
        start, _ = ranges.get(loop, (layer, layer))
        ranges[loop] = start, layer + 1
    rounds = max(round_ for _, round_, _ in ranges) + 1
    table = np.zeros((chunk_count + 1, rounds, len(programs), 2), np.int32)
    for loop, bounds in ranges.items():
        table[loop] = bounds
    return table


def turns(plan: PipelinePlan, layers: Sequence[int], backward: bool) -> Int[np.ndarray, "stages turns"]:
    """The order in which each stage runs these layers in a step, with at least one entry of padding at the end."""
    in_chunk = {chunk: list(own) for chunk, own in itertools.groupby(layers, key=lambda layer: plan.chunks[layer])}
    orders: list[list[int]] = [[] for _ in range(plan.schedule.stages)]
    for tick in plan.schedule.work(backward=backward):
        for order, (forward_chunk, backward_chunk) in zip(orders, tick[..., 0], strict=True):
            order += in_chunk.get(forward_chunk, [])
            order += reversed(in_chunk.get(backward_chunk, []))
    turns = max(map(len, orders)) + 1
    return np.array([order + [layers[0]] * (turns - len(order)) for order in orders], np.int32)


def buffer_slots(plan: PipelinePlan, buffers: Iterable[list[int]]) -> Int[np.ndarray, "layers microbatches"]:
    """Where each layer saves each microbatch, given the layers that share each buffer."""
    slots = np.zeros((len(plan.layers), plan.schedule.microbatches), np.int32)
    for layers in buffers:
        slots[layers] = plan.schedule.buffer_slots([plan.chunks[layer] for layer in layers])
    return slots
