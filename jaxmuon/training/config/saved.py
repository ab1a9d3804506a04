"""The `config.yaml` in a run's folder, and what a config takes from the run that it resumes."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from jaxmuon.data import refuse_url
from jaxmuon.training.config.renames import with_current_keys
from jaxmuon.training.config.settings import Config
from jaxmuon.training.config.yaml_text import read_yaml

CONFIG_NAME = "config.yaml"
METADATA_NAME = "_CHECKPOINT_METADATA"  # Orbax keeps a checkpoint's manifest in this file.
_HEADER = "# The resolved settings of this run, rewritten each time it starts.\n"


def save_config(config: Config, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(_HEADER + _written_for(config.output_dir))
        YAML().dump(config.model_dump(mode="json"), file)


def is_saved_config(path: Path) -> bool:
    """Whether `save_config` wrote this file."""
    if not os.path.isfile(path):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(_HEADER)) == _HEADER


def checkpoint_manifests(folder: Path) -> list[Path]:
    """The files in which Orbax keeps those of a run. A folder without any has nothing to resume."""
    return [path for path in folder.glob(f"checkpoints/*/{METADATA_NAME}") if path.parent.name.isdecimal()]


def manifest_json(path: Path) -> Any:
    """The manifest in one of those files, unchecked."""
    return json.loads(path.read_bytes())["custom_metadata"]


def run_and_step(name: str) -> tuple[Path, int | None]:
    """A run's folder, and if `name` is one of its checkpoints, that one's step."""
    path = Path(os.path.expanduser(name))
    whole = Path(os.path.abspath(path))
    if whole.name.isdecimal() and whole.parent.name == "checkpoints" and not (path / "checkpoints").is_dir():
        return whole.parent.parent, int(whole.name)
    return path, None


def check_is_run(init_from: str) -> None:
    """Before the model is read from it, or the mistake would show as one in the model."""
    refuse_url("init_from", init_from)
    path, _ = run_and_step(init_from)
    if not (path / "checkpoints").is_dir():
        raise ValueError(
            f"init_from is {init_from}, which is neither a run's folder nor one of its checkpoints. To start from a "
            "Hugging Face model, set model.pretrained."
        )
    if not checkpoint_manifests(path):
        raise ValueError(f"init_from is {init_from}, but {path} has no checkpoint.")


def resumed_settings(output_dir: Any) -> dict[str, Any]:
    """Those with which the run in this folder last started, or none. The checkpoint has the last word on them."""
    if not isinstance(output_dir, str):
        return {}
    folder = Path(os.path.expanduser(output_dir))
    if not (is_saved_config(folder / CONFIG_NAME) and checkpoint_manifests(folder)):
        return {}
    try:
        settings = read_yaml(folder / CONFIG_NAME)
    except ValueError:  # Resuming writes it anew.
        return {}
    return with_current_keys(settings) if isinstance(settings, dict) else {}


def where_it_now_is(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """A run's own config means the folder that it is in, though that was moved or is seen from another directory.

    An `output_dir` that the user has edited stands.
    """
    named = settings.get("output_dir")
    if path.name != CONFIG_NAME or not isinstance(named, str) or not is_saved_config(path):
        return settings
    manifests = checkpoint_manifests(path.parent)
    if not manifests or os.path.realpath(os.path.expanduser(named)) == str(path.parent):
        return settings
    # A file from version 1 does not say what it was written for, but its checkpoints do.
    is_unedited = _written_for(named) in path.read_text("utf-8") or any(_was_saved_under(named, x) for x in manifests)
    return settings | {"output_dir": str(path.parent)} if is_unedited else settings


def _written_for(output_dir: str) -> str:
    """A comment that tells a moved folder from an edited name. Replacing the name throughout does not touch it."""
    return f"# Written for the output_dir whose CRC-32 is {zlib.crc32(output_dir.encode(errors='replace')):08x}.\n"


def _was_saved_under(output_dir: str, manifest: Path) -> bool:
    try:
        return manifest_json(manifest)["config"]["output_dir"] == output_dir
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return True  # Resuming then names the damage, where starting afresh would hide it.
