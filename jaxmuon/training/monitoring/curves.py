"""A run's `metrics.jsonl` as curves over steps, tokens or time."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxmuon.training.config.yaml_text import read_yaml
from jaxmuon.training.run_folder import CONFIG_NAME, LAYERS_NAME, METRICS_NAME

Axis = Literal["step", "tokens", "time"]
Curve = Float[np.ndarray, "_points 2"]


class LayerGrid(NamedTuple):
    """One metric of each layer, at some `places` of the axis."""

    places: Float[np.ndarray, " _places"]
    layers: list[str]
    values: Float[np.ndarray, "_layers _places"]


def read_curves(folder: Path, axis: Axis = "step") -> dict[str, Curve]:
    """By metric. A score from before training, such as `initial_eval_loss`, also begins that metric's curve."""
    lines = read_metrics(folder)
    places = _places(folder, lines, axis)
    points: dict[str, list[tuple[float, float]]] = {}
    for name, value in lines[0].items():
        if name.startswith("initial_eval_loss"):
            a_step = places[1] - places[0] if len(places) > 1 else places[0]
            points[name.removeprefix("initial_")] = [(0 if axis == "time" else places[0] - a_step, value)]
    for place, line in zip(places, lines, strict=True):
        for name, value in line.items():
            points.setdefault(name, []).append((place, value))
    return {name: np.array(own, float) for name, own in points.items()}


def read_layers(folder: Path, axis: Axis = "step") -> dict[str, LayerGrid]:
    """By metric, as `NAME/by_layer`. A run from before they were logged has none."""
    if not (folder / LAYERS_NAME).is_file() or not (folder / LAYERS_NAME).stat().st_size:
        return {}
    lines = read_metrics(folder, LAYERS_NAME)
    steps = read_metrics(folder)
    places = np.interp([x["step"] for x in lines], [x["step"] for x in steps], _places(folder, steps, axis))
    layers: dict[str, list[str]] = {}
    for metric, _, layer in (name.partition("/") for name in lines[-1] if name != "step"):
        layers.setdefault(metric, []).append(layer)
    return {
        f"{metric}/by_layer": LayerGrid(
            places, own, np.array([[line.get(f"{metric}/{layer}", np.nan) for line in lines] for layer in own])
        )
        for metric, own in layers.items()
    }


def read_metrics(folder: Path, file_name: str = METRICS_NAME) -> list[dict[str, Any]]:
    """A last line that a live or killed run has only half written is left out."""
    path = folder / file_name
    if not path.is_file():
        raise ValueError(f"{folder} has no {file_name}. Name a run's output_dir.")
    steps = []
    lines = path.read_bytes().split(b"\n")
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


def _places(folder: Path, lines: list[dict[str, Any]], axis: Axis) -> list[float]:
    """Each line's place on the axis. Lines from before tokens and time were logged get them from the step's size."""
    name = {"step": "step", "tokens": "tokens_seen", "time": "elapsed_seconds"}[axis]
    if all(name in line for line in lines):
        return [line[name] for line in lines]
    step_tokens = _step_tokens(folder, name)
    if axis == "tokens":
        return [line.get(name, line["step"] * step_tokens) for line in lines]
    if not all(line.get("tokens_per_second") for line in lines):
        raise ValueError(f"{folder} has logged neither {name} nor tokens_per_second. Use --x step.")
    estimates = np.cumsum([step_tokens / line["tokens_per_second"] for line in lines]).tolist()
    return [line.get(name, estimate) for line, estimate in zip(lines, estimates, strict=True)]


def _step_tokens(folder: Path, lacking: str) -> int:
    try:
        settings = read_yaml(folder / CONFIG_NAME)
        return int(settings["batch"]["size"]) * int(settings["data"]["seq_len"])
    except (OSError, ValueError, LookupError, TypeError):
        raise ValueError(
            f"{folder} has not logged {lacking}, and has no {CONFIG_NAME} to derive that from. Use --x step."
        ) from None
