"""Runs side by side, from their `metrics.jsonl`."""

import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxmuon.training.writing import writing

_PANELS = {
    "lm_loss": "Training loss, nats a token",
    "eval_loss": "Held-out loss, nats a token",
    "grad_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate",
    "max_expert_load": "Busiest expert's load, over the mean",
    "tokens_per_second": "Tokens a second",
}
_MOST_MARKERS = 40


def plot_runs(folders: Sequence[Path], out: Path) -> None:
    """The suffix of `out` chooses the format."""
    runs = {str(folder): read_metrics(folder) for folder in folders}
    curves = {name: {run: _curve(lines, name) for run, lines in runs.items()} for name in _PANELS}
    names = [name for name in _PANELS if any(curve.size for curve in curves[name].values())]
    if not names:
        raise ValueError(f"{folders[0]} has none of the metrics {', '.join(_PANELS)}.")
    rows = math.ceil(len(names) / 2)
    figure = Figure((10, 0.5 + 3 * rows), layout="constrained", dpi=120)
    for n, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 2, n, sharex=figure.axes[0] if figure.axes else None)
        for curve in curves[name].values():
            axes.plot(*curve.T, marker="." if len(curve) <= _MOST_MARKERS else "", linewidth=1, alpha=0.85)
        axes.set(title=_PANELS[name], xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.grid(alpha=0.3)
    labels = [run.replace("$", r"\$") for run in runs]
    figure.legend(figure.axes[0].lines, labels, loc="outside upper center", ncols=3, frameon=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture := io.BytesIO(), format=out.suffix[1:] or "png")
    with writing(out):
        out.write_bytes(picture.getvalue())


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A last line that a live or killed run has only half written is left out."""
    if not (path := folder / "metrics.jsonl").is_file():
        raise ValueError(f"{folder} has no metrics.jsonl. Name a run's output_dir.")
    steps, lines = [], path.read_bytes().split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                steps.append({name: np.nan if x is None else float(x) for name, x in json.loads(line).items()})
        except (ValueError, TypeError, AttributeError, RecursionError):
            if number < len(lines):
                raise ValueError(f"{path}, line {number} is not a JSON object of numbers.") from None
    if not steps or any("step" not in step for step in steps):
        raise ValueError(f"{path} has {'a line without a step' if steps else 'no step yet'}.")
    return steps


def _curve(lines: list[dict[str, Any]], name: str) -> np.ndarray:
    points = [(line["step"], line[name]) for line in lines if name in line]
    before = [(0, lines[0][f"initial_{name}"])] if f"initial_{name}" in lines[0] else []
    return np.reshape(before + points, (-1, 2))
