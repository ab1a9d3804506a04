"""What a config takes from the run that it resumes, or branches from."""

import contextlib
from pathlib import Path
from typing import Any

from jaxmuon.io.paths import as_path, is_url, real_name
from jaxmuon.training.config.yaml_text import read_yaml
from jaxmuon.training.run_folder import (
    CONFIG_NAME,
    checkpoint_manifests,
    is_saved_config,
    manifest_json,
    run_and_step,
    written_for,
)

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, RecursionError)


def check_is_run(init_from: str) -> None:
    """Before the model is read from it, or the mistake would show as one in the model."""
    path, _ = run_and_step(init_from)
    if not (path / "checkpoints").is_dir():
        raise ValueError(
            f"init_from is {init_from}, which is neither a run's folder nor one of its checkpoints. To start from a "
            "Hugging Face model, set model.pretrained."
        )
    if not checkpoint_manifests(path):
        raise ValueError(f"init_from is {init_from}, but {path} has no checkpoint.")


def resumed_settings(output_dir: Any) -> dict[str, Any]:
    """Those with which the run in this folder last started, or none. The checkpoint has the last word on them.

    The `loss` is that of its latest checkpoint, so a start that saved none leaves no trace there.
    """
    if not isinstance(output_dir, str):
        return {}
    folder = as_path(output_dir)
    if not (is_saved_config(folder / CONFIG_NAME) and checkpoint_manifests(folder)):
        return {}
    try:
        settings = read_yaml(folder / CONFIG_NAME)
    except ValueError:  # Resuming writes it anew.
        return {}
    if not isinstance(settings, dict):
        return {}
    latest = max(checkpoint_manifests(folder), key=lambda path: int(path.parent.name))
    with contextlib.suppress(*_UNREADABLE):  # Resuming names the damage.
        settings["loss"] = manifest_json(latest)["config"]["loss"]
    return settings


def where_it_now_is(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """A run's own config means the folder that it is in, though that was moved or is seen from another directory.

    An `output_dir` that the user has edited stands.
    """
    named = settings.get("output_dir")
    if path.name != CONFIG_NAME or not isinstance(named, str) or not is_saved_config(path):
        return settings
    manifests = checkpoint_manifests(path.parent)
    if not manifests or (named.rstrip("/") if is_url(named) else real_name(as_path(named))) == str(path.parent):
        return settings
    # A file from version 1 does not say what it was written for, but its checkpoints do.
    is_unedited = written_for(named) in path.read_text("utf-8") or any(_was_saved_under(named, x) for x in manifests)
    return settings | {"output_dir": str(path.parent)} if is_unedited else settings


def _was_saved_under(output_dir: str, manifest: Path) -> bool:
    try:
        return manifest_json(manifest)["config"]["output_dir"] == output_dir
    except _UNREADABLE:
        return True  # Resuming then names the damage, where starting afresh would hide it.
