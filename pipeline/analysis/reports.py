"""What a pipeline holds and when it works, as a table and as a picture."""

import collections
import itertools
import math

import numpy as np

from pipeline.execution.executor import PipelinePlan
from pipeline.execution.schedule import IDLE, Schedule
from pipeline.stacks.layers import Role
from pipeline.stacks.layout import Costs

_WIDTH, _ROW, _MARGIN = 900, 26, 64  # Pixels.
_DIGIT_WIDTH = 7
_COLOURS = "dodgerblue", "darkorange"  # Forward and backward.


def summary(plan: PipelinePlan, costs: Costs, idle_fraction: float) -> str:
    storage = plan.storage
    stages = plan.schedule.stages
    weights = collections.Counter()  # By stage, with the tied ones under None.
    for path, variable in storage.with_role(Role.PARAM).items():
        weights[storage.places[path].stage] += variable.size
    stacks = storage.abstract(Role.PARAM).values()
    bytes_held = sum(math.prod(stack.sharding.shard_shape(stack.shape)) * stack.dtype.itemsize for stack in stacks)

    rows = [("stage", "weights", "cost", "layers")]
    for stage in range(stages):
        layers = [layer for layer, chunk in enumerate(plan.chunks) if chunk % stages == stage]
        share = costs[layers].sum() / costs.sum()
        rows.append((str(stage), f"{weights[stage]:,}", f"{share:.1%}", _describe_chunks(plan, layers)))
    return "\n".join(
        [
            *_aligned(rows),
            f"Kinds of layer, each with its own stacks and code: {len(set(storage.kinds))}",
            f"Tied weights, on every stage: {weights[None]:,}",
            f"Parameter bytes on a device, with padding: {bytes_held:,}",
            f"Idle: {idle_fraction:.1%} at {plan.schedule.microbatches} microbatches",
        ]
    )


def _describe_chunks(plan: PipelinePlan, layers: list[int]) -> str:
    """Names the first and the last layer of each chunk."""
    spans = []
    for _, members in itertools.groupby(layers, key=lambda layer: plan.chunks[layer]):
        names = [plan.layers[layer].name for layer in members]
        spans.append(names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}")
    return ", ".join(spans)


def _aligned(rows: list[tuple[str, str, str, str]]) -> list[str]:
    """Aligns all columns but the last to the right."""
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return ["  ".join([*map(str.rjust, numbers, widths), names]).rstrip() for *numbers, names in rows]


def schedule_svg(schedule: Schedule, chunk_costs: Costs) -> str:
    work = schedule.work(backward=True)
    durations = schedule.durations(chunk_costs)
    tick_ends = np.cumsum(durations.sum(-1).max(-1))
    tick_starts = np.concatenate([[0], tick_ends])
    scale = _WIDTH / tick_ends[-1]
    width = _MARGIN + _WIDTH
    height = (schedule.stages + 1) * _ROW
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    parts += [_text(_MARGIN / 2, stage, f"stage {stage}") for stage in range(schedule.stages)]
    for (tick, stage, direction), duration in np.ndenumerate(durations):
        chunk, microbatch = work[tick, stage, direction]
        if chunk == IDLE:
            continue
        x = _MARGIN + scale * (tick_starts[tick] + durations[tick, stage, :direction].sum())
        opacity = 0.35 + 0.6 * (chunk - stage) / len(chunk_costs)
        parts.append(
            f'<rect x="{x:.1f}" y="{stage * _ROW}" width="{scale * duration:.1f}" height="{_ROW}" stroke="white" '
            f'fill="{_COLOURS[direction]}" fill-opacity="{opacity:.2f}"/>'
        )
        if scale * duration > _DIGIT_WIDTH * len(str(microbatch)):
            parts.append(_text(x + scale * duration / 2, stage, str(microbatch)))
    legend = "Microbatches over time. Blue: forward. Orange: backward. Darker: a later chunk. White: idle."
    parts.append(_text(width / 2, schedule.stages, legend))
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="11" text-anchor="middle"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: float, row: int, text: str) -> str:
    return f'<text x="{x:.1f}" y="{(row + 0.65) * _ROW:.0f}">{text}</text>'
