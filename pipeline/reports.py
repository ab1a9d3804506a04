"""What a pipeline holds and when it works, as a table and as a picture."""

import itertools
import math

import numpy as np

from pipeline.executor import Plan
from pipeline.layers import Role
from pipeline.layout import Costs
from pipeline.schedule import IDLE, Schedule

_WIDTH, _ROW, _MARGIN = 900, 26, 64  # Pixels.
_COLOURS = "dodgerblue", "darkorange"


def summary(plan: Plan, costs: Costs, idle_fraction: float) -> str:
    storage, stages = plan.storage, plan.schedule.stages
    params = storage.with_role(Role.PARAM)
    held = storage.abstract(Role.PARAM).values()
    bytes_held = sum(math.prod(stack.sharding.shard_shape(stack.shape)) * stack.dtype.itemsize for stack in held)

    def weights(stage: int | None) -> int:
        return sum(v.value.size for path, v in params.items() if storage.places[path].stage == stage)

    rows = [("stage", "weights", "cost", "layers")]
    for stage in range(stages):
        own = [index for index, chunk in enumerate(plan.chunks) if chunk % stages == stage]
        chunks = ([plan.layers[i].name for i in run] for _, run in itertools.groupby(own, plan.chunks.__getitem__))
        names = ", ".join(names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}" for names in chunks)
        rows.append((str(stage), f"{weights(stage):,}", f"{costs[own].sum() / costs.sum():.1%}", names))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in rows]
    return "\n".join(
        [
            *lines,
            f"Kinds of layer, each with its own stacks and code: {len(set(storage.kinds))}",
            f"Tied weights, on every stage: {weights(None):,}",
            f"Parameter bytes on a device, with padding: {bytes_held:,}",
            f"Idle: {idle_fraction:.1%} at {plan.schedule.microbatches} microbatches",
        ]
    )


def schedule_svg(schedule: Schedule, chunk_costs: Costs) -> str:
    work, durations = schedule.work(backward=True), schedule.durations(chunk_costs)
    tick_ends = np.cumsum(durations.sum(-1).max(-1))
    tick_starts, scale = np.concatenate([[0], tick_ends]), _WIDTH / tick_ends[-1]
    width, height = _MARGIN + _WIDTH, (schedule.stages + 1) * _ROW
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
        if scale * duration > 7 * len(str(microbatch)):
            parts.append(_text(x + scale * duration / 2, stage, str(microbatch)))
    legend = "Microbatches over time. Blue: forward. Orange: backward. Darker: a later chunk. White: idle."
    parts.append(_text(width / 2, schedule.stages, legend))
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="11" text-anchor="middle"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: float, row: int, text: str) -> str:
    return f'<text x="{x:.1f}" y="{(row + 0.65) * _ROW:.0f}">{text}</text>'
