"""Runs side by side, with a panel for each metric."""

import io
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxmuon.io.paths import is_in_bucket
from jaxmuon.io.writing import writing
from jaxmuon.training.monitoring.curves import Axis, Curve, LayerGrid, read_curves, read_layers

_DEFAULT_TITLES = {
    "lm_loss": "Training loss, nats a token",
    "dpo_loss": "DPO loss, nats a pair",
    "reward_margin": "Reward of the chosen, over the rejected",
    "eval_loss": "Held-out loss, nats",
    "eval_reward_accuracy": "Held-out preference accuracy",
    "source_loss": "Held-out loss",
    "grad_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate",
    "max_expert_load": "Busiest expert's load, over the mean",
    "max_attention_logit": "Largest attention logit",
    "tokens_per_second": "Tokens a second",
}
_ON_REQUEST = {"grad_norm/by_layer"}
_MOST_LAYER_LABELS = 10
_NOISELESS = {"step", "learning_rate", "tokens_seen", "elapsed_seconds", "peak_memory_bytes"}
_MOST_MARKERS = 40
_FEWEST_SMOOTHED = 100
_SMOOTHING = 0.02  # Of a curve's points, on either side of each.
_HEAD = 0.2  # The share of a run that may leave the top of a panel.


def plot_runs(folders: Sequence[Path], out: Path, metrics: Sequence[str] = (), axis: Axis = "step") -> None:
    """The suffix of `out` chooses the format."""
    figure = draw_runs(folders, metrics, axis)
    if not is_in_bucket(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    picture = io.BytesIO()
    figure.savefig(picture, format=out.suffix[1:] or "png")
    with writing(out):
        out.write_bytes(picture.getvalue())


def draw_runs(folders: Sequence[Path], metrics: Sequence[str] = (), axis: Axis = "step") -> Figure:
    """A metric also stands for those under it, as `eval_loss` does for `eval_loss/NAME`.

    Runs share a panel, but for the metrics by layer, of which each run has its own.
    """
    runs = {str(folder): read_curves(folder, axis) for folder in folders}
    grids = {str(folder): read_layers(folder, axis) for folder in folders}
    chosen = _panels(metrics, dict.fromkeys(name for own in (*runs.values(), *grids.values()) for name in own))
    names = [name for name in chosen if any(name in curves for curves in runs.values())]
    maps = [(run, name, own[name]) for name in chosen for run, own in grids.items() if name in own]
    label, unit = _label_and_unit(axis, max(curves["step"][-1, 0] for curves in runs.values()))
    rows = math.ceil((len(names) + len(maps)) / 2)
    columns = min(len(names) + len(maps), 2)
    figure = Figure((10, max(0.5 + 3 * rows, 5)), layout="constrained", dpi=120)
    for n, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, n, sharex=figure.axes[0] if figure.axes else None)
        shown = {f"C{k}": curves[name] / (unit, 1) for k, curves in enumerate(runs.values()) if name in curves}
        for color, curve in shown.items():
            _draw(axes, curve, color, may_smooth=name not in _NOISELESS)
        _show_tails(axes, shown.values())
        axes.set(title=_literal(_title(name)))
        axes.grid(alpha=0.3)
    scales = {name: _shared_scale([grid for _, other, grid in maps if other == name]) for _, name, _ in maps}
    for n, (run, name, grid) in enumerate(maps, len(names) + 1):
        axes = figure.add_subplot(rows, columns, n)
        _draw_layers(axes, grid._replace(places=grid.places / unit), scales[name])
        title = _title(name.removesuffix("/by_layer"))
        axes.set(title=_literal(f"{title}: {run}" if len(runs) > 1 else title))
    for axes in figure.axes:
        if axes.get_title():  # Or it is a bar of colours.
            _label_axis(axes, axis, label)
    handles = [Line2D([], [], color=f"C{k}") for k in range(len(runs))]
    labels = [
        run if {*curves, *grids[run]} & {*chosen} else f"{run} (has logged none of these)"
        for run, curves in runs.items()
    ]
    figure.legend(handles, [*map(_literal, labels)], loc="outside upper center", ncols=3, frameon=False)
    return figure


def _panels(asked: Sequence[str], logged: Collection[str]) -> list[str]:
    found = {x: [name for name in logged if f"{name}/".startswith(f"{x}/")] for x in asked or _DEFAULT_TITLES}
    missing = [name for name, own in found.items() if not own]
    if missing if asked else len(missing) == len(found):
        raise ValueError(f"No run has logged {' or '.join(missing)}. --metric may be {', '.join(sorted(logged))}.")
    return list(dict.fromkeys(name for own in found.values() for name in own if asked or name not in _ON_REQUEST))


def _label_axis(axes: Axes, axis: Axis, label: str) -> None:
    axes.set(xlabel=label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=axis != "time"))
    if axis == "tokens":
        axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: _abbreviated(tokens)))


def _shared_scale(grids: Sequence[LayerGrid]) -> Normalize:
    scale = Normalize()
    scale.autoscale(np.ma.masked_invalid(np.concatenate([grid.values.ravel() for grid in grids])))
    return scale


def _draw_layers(axes: Axes, grid: LayerGrid, scale: Normalize) -> None:
    """What is not finite is red."""
    rows = np.arange(len(grid.layers))
    colors = colormaps["viridis"].with_extremes(bad="red")
    image = axes.pcolormesh(grid.places, rows, grid.values, cmap=colors, norm=scale, shading="nearest", rasterized=True)
    axes.figure.colorbar(image, ax=axes)
    every = math.ceil(len(rows) / _MOST_LAYER_LABELS)
    axes.set_yticks(rows[::every], grid.layers[::every])


def _draw(axes: Axes, curve: Curve, color: str, may_smooth: bool) -> None:
    """The noise of single batches would hide the gap between two runs, so a long curve gets its running mean."""
    if may_smooth and len(curve) >= _FEWEST_SMOOTHED:
        axes.plot(*curve.T, color=color, linewidth=0.7, alpha=0.25)
        curve = _smoothed(curve)
    axes.plot(*curve.T, color=color, marker="." if len(curve) <= _MOST_MARKERS else "", linewidth=1.3)


def _smoothed(curve: Curve) -> Curve:
    """Each window is centred, and so neither lags nor reaches the curve's ends. Skipped steps are left out."""
    finite = curve[np.isfinite(curve[:, 1])]
    width = 2 * round(_SMOOTHING * len(finite)) + 1
    sums = np.cumsum(np.concatenate([np.zeros((1, 2)), finite]), axis=0)
    return (sums[width:] - sums[:-width]) / width


def _show_tails(axes: Axes, curves: Collection[Curve]) -> None:
    """If the first steps would take most of the height, they run off the top."""
    finite = [curve[np.isfinite(curve[:, 1])].T for curve in curves]
    tails = [y[x >= x[0] + _HEAD * (x[-1] - x[0])] for x, y in finite if len(x)]
    if not any(len(tail) > 1 for tail in tails):
        return
    values = np.concatenate([y for _, y in finite])
    top = np.concatenate(tails).max()
    height = top - values.min()
    if 0 < height < values.max() - top:
        axes.set_ylim(values.min() - 0.05 * height, top + 0.1 * height)


def _label_and_unit(axis: Axis, longest: float) -> tuple[str, int]:
    if axis != "time":
        return axis.capitalize(), 1
    return ("Hours", 3600) if longest > 3 * 3600 else ("Minutes", 60) if longest > 3 * 60 else ("Seconds", 1)


def _title(name: str) -> str:
    metric, _, source = name.partition("/")
    if metric == "source_loss":
        return f"Held-out loss of {source}"
    return f"Loss on {source}, nats" if metric == "eval_loss" and source else _DEFAULT_TITLES.get(name, name)


def _abbreviated(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:g}"


def _literal(text: str) -> str:
    """Matplotlib reads what lies between two dollars as a formula."""
    return text.replace("$", r"\$")
