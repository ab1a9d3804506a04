"""What a checkpoint says of itself, and whether a run may continue from it."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxmuon.training.config import Config
from jaxmuon.training.config_files import dotted

FORMAT_VERSION = 1
# What the weights' and moments' meaning and the position in the data depend on. All else may change on resuming.
_FIXED = ("seed", "model.", "data.seq_len", "data.held_out", "batch.size", "optimizer.name")
_WAY_OUT = "or set output_dir to a new folder."


class Manifest(NamedTuple):
    """docs/training.md describes the fields."""

    format_version: int
    config: dict[str, Any]
    data: list[dict[str, Any]]
    places: dict[str, dict[str, Any]]
    updates: int
    moments_since: dict[str, int]


def read_manifest(saved: Any, path: Path) -> Manifest:
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, but this jaxmuon reads {FORMAT_VERSION}. Upgrade it.")
    return Manifest(**saved)


def check_settings(saved: Manifest, step: int, config: Config, folder: Path) -> None:
    subject = f"the checkpoint in {folder}"
    for key, (before, now) in changed_settings(saved, config).items():
        if key.startswith(_FIXED) and (key, now) != ("model.pretrained", None):  # Its files may be gone by now.
            raise ValueError(f"{key} is {now}, but {subject} has {before}. Set {key} to {before}, {_WAY_OUT}")
    if step > config.steps:
        raise ValueError(
            f"steps is {config.steps}, but {subject} is at step {step}. Set steps to {step} or more, {_WAY_OUT}"
        )


def check_data(saved: Manifest, identity: list[dict[str, Any]], folder: Path) -> None:
    if saved.data != identity:
        before = saved.config["data"]
        source = before["path"] or "the standard library of the Python that started it"
        raise ValueError(
            f"data.path and data.tokenizer give other data than the checkpoint in {folder} was trained on. "
            f"Use {source} as it was, with data.tokenizer={before['tokenizer'] or 'null'}, {_WAY_OUT}"
        )


def changed_settings(saved: Manifest, config: Config) -> dict[str, tuple[Any, Any]]:
    """Each key's value before and now. Going through `Config` fills in what an earlier release had no key for."""
    before, now = (dotted(side.model_dump(mode="json")) for side in (Config.model_validate(saved.config), config))
    pairs = {key: (before.get(key), now.get(key)) for key in before | now}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new and {} not in (old, new)}
