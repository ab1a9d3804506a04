"""What `jaxmuon compare` says of runs: the settings in which they differ, and where their losses ended."""

import contextlib
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmuon.training.config.files import dotted, stored_config
from jaxmuon.training.config.yaml_text import read_yaml
from jaxmuon.training.monitoring.curves import read_metrics
from jaxmuon.training.run_folder import CONFIG_NAME

_SCORES = "eval_loss", "source_loss", "eval_reward_accuracy"
_LAST_STEPS = 20  # The training loss is a mean over these, since one batch's is mostly noise.
_WHAT_IS_SCORED = ("data.", "eval.batches", "eval.data", "batch.size", "model.pretrained", "init_from")


def compare_runs(folders: Sequence[Path]) -> dict[str, Any]:
    """What `--json` prints. Each row has a value for each run, which is None where a run has none."""
    results = _rows([_final_metrics(folder) for folder in folders])
    settings = _rows([_settings(folder) for folder in folders])
    differing = {key: row for key, row in settings.items() if key != "output_dir" and row.count(row[0]) < len(row)}
    return {"runs": list(map(str, folders)), "settings": differing, "results": results}


def describe_comparison(comparison: Mapping[str, Any]) -> str:
    settings = [[key, *map(_setting_text, row)] for key, row in comparison["settings"].items()]
    results = [[name, *map(_result_text, row)] for name, row in comparison["results"].items()]
    header = ["", *comparison["runs"]]
    rows = [header, *settings, [""] * len(header), *results]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    unlike = [key for key in comparison["settings"] if key.startswith(_WHAT_IS_SCORED)]
    if unlike:
        lines += ["", f"These runs may have scored different tokens, as they differ in {', '.join(unlike)}."]
    return "\n".join(lines)


def _rows(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: [run.get(key) for run in runs] for key in keys}


def _settings(folder: Path) -> dict[str, Any]:
    settings = read_yaml(folder / CONFIG_NAME)
    if not isinstance(settings, dict):
        raise ValueError(f"{folder / CONFIG_NAME} does not hold a run's settings.")
    # An older run gets the defaults of later keys. A user's own family is not known here, and stays as it is written.
    with contextlib.suppress(ValueError, KeyError):
        settings = stored_config(settings).model_dump(mode="json")
    return {key: value for key, value in dotted(settings).items() if value != {}}


def _final_metrics(folder: Path) -> dict[str, float | None]:
    lines = read_metrics(folder)
    last = lines[-1]
    final: dict[str, float] = {name: int(last[name]) for name in ("step", "tokens_seen") if name in last}
    final["lm_loss"] = statistics.fmean(line.get("lm_loss", math.nan) for line in lines[-_LAST_STEPS:])
    if "dpo_loss" in last:
        final["dpo_loss"] = statistics.fmean(line.get("dpo_loss", math.nan) for line in lines[-_LAST_STEPS:])
    scored = [line for line in lines if any(name.startswith("eval_loss") for name in line)]
    if scored:
        final |= {name: x for name, x in scored[-1].items() if name.startswith(_SCORES)}
        final["eval_step"] = int(scored[-1]["step"])
    return {name: value if math.isfinite(value) else None for name, value in final.items()}


def _setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _result_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
