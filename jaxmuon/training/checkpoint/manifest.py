"""What a checkpoint says of itself, and whether a run may continue from it."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmuon.models import ModelConfig
from jaxmuon.training.checkpoint.health import GoodStep
from jaxmuon.training.config.files import dotted, validated
from jaxmuon.training.config.renames import with_current_keys
from jaxmuon.training.config.saved import METADATA_NAME, manifest_json
from jaxmuon.training.config.settings import STANDARD_LIBRARY, Config

FORMAT_VERSION = 2
# What the weights' and moments' meaning and the position in the data depend on. All else may change on resuming.
_FIXED = ("init_from", "seed", "model.", "data.format", "data.seq_len", "data.held_out", "batch.size", "optimizer.name")
_MAY_BE_UNSET = ("init_from", "model.pretrained", "model.revision")
NEW_FOLDER = "or set output_dir to a new folder."


class Origin(NamedTuple):
    """What a run had behind it before its first step. Only one that began with `init_from` had anything.

    Attributes:
        checkpoint: The one that it began from.
        tokens: Those that the weights had been trained on.
        schedule_start: The count of updates at which its schedule begins.
        mixed: The samples that had been drawn from its very mix.
        data: As `Manifest.data`.
        set_aside: The same for the sources that only earlier runs read.
    """

    checkpoint: str | None = None
    tokens: int = 0
    schedule_start: int = 0
    mixed: int = 0
    data: Sequence[dict[str, Any]] = ()
    set_aside: Sequence[dict[str, Any]] = ()


class KernelChoice(NamedTuple):
    """What a run chose on one kind of device.

    Attributes:
        device_kind: As JAX reports it.
        ops: For each op that had a kernel to choose, the names of those that it runs. No name means its reference.
    """

    device_kind: str
    ops: dict[str, list[str]]


class Manifest(NamedTuple):
    """docs/checkpoints.md describes the fields. Version 1 has none of those with defaults."""

    format_version: int
    config: dict[str, Any]
    data: list[dict[str, Any]]
    places: dict[str, dict[str, Any]]
    updates: int
    moments_since: dict[str, int]
    checksums: dict[str, dict[str, int]] | None = None
    ruined: bool = False
    loss: float | None = None
    last_good: dict[str, Any] | None = None
    origin: dict[str, Any] | None = None
    milestones: Sequence[int] = ()
    kernels: dict[str, Any] | None = None

    @property
    def inherited(self) -> Origin:
        return Origin(**self.origin or {})

    @property
    def good_step(self) -> GoodStep | None:
        return GoodStep(**self.last_good) if self.last_good else None

    @property
    def kernel_choice(self) -> KernelChoice | None:
        return KernelChoice(self.kernels["device_kind"], self.kernels["ops"]) if self.kernels else None

    def stored_config(self) -> Config:
        """Keys that have been renamed since get their new names, and those added since get their defaults."""
        data = self.config["data"]
        path = data.get("path") or STANDARD_LIBRARY  # Earlier runs stored that as null.
        try:
            return validated(Config, with_current_keys(self.config | {"data": data | {"path": path}}))
        except ValueError as error:
            raise ValueError(f"In the checkpoint's config, {error}") from error

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"sha256": _digest(self._asdict())}


def read_manifest(saved: Any, path: Path) -> Manifest:
    fields = dict(saved) if isinstance(saved, dict) else {}
    version, digest = fields.get("format_version"), fields.pop("sha256", None)
    if (digest is not None or version != 1) and digest != _digest(fields):
        raise damaged(path, "Its manifest does not match its checksum.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, but this jaxmuon reads up to {FORMAT_VERSION}. Upgrade it."
        )
    try:
        return Manifest(**{key: value for key, value in fields.items() if key in Manifest._fields})
    except TypeError:
        raise damaged(path, "Its manifest lacks a key.") from None


def manifest_without_orbax(path: Path) -> Manifest:
    """For a command that needs a checkpoint's config before JAX starts, which opening it with Orbax would do."""
    try:
        stored = manifest_json(path / METADATA_NAME)
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        raise damaged(path, "Its manifest is missing, or is not JSON.") from None
    return read_manifest(stored, path)


def damaged(path: Path, cause: str) -> OSError:
    return OSError(f"{path} cannot be read. To use the one before, move it away. {cause}")


def check_storable(model: ModelConfig) -> None:
    """Or a run could train, and then be neither resumed nor exported."""
    try:
        stored = validated(type(model), model.model_dump(mode="json"))
        problem = next((f"{name} comes back changed." for name, value in model if getattr(stored, name) != value), "")
    except ValueError as error:
        problem = str(error)
    if problem:
        raise ValueError(
            f"A checkpoint stores settings as JSON, and those of {model.model_type} do not survive that: {problem} "
            "Use numbers, text, Literal, and lists, dicts or flat tuples of them."
        )


def check_settings(saved: Manifest, config: Config, folder: Path) -> None:
    subject = f"the checkpoint in {folder}"
    for key, (before, now) in changed_settings(saved, config).items():
        is_harmless = key.startswith("model.serving.") or (key in _MAY_BE_UNSET and not now)
        is_harmless |= key == "init_from" and bool(before) and os.path.abspath(before) == os.path.abspath(now or "")
        if key.startswith(_FIXED) and not is_harmless:
            before = "null" if before is None else before
            raise ValueError(f"{key} is {now}, but {subject} has {before}. Set {key} to {before}, {NEW_FOLDER}")


def check_steps(done: int, steps: int, budget: str, folder: Path) -> None:
    """`budget` is the key that gives the `steps`."""
    if done > steps:
        length = f"steps is {steps}" if budget == "steps" else f"{budget} gives {steps} steps"
        advice = f"Set steps to {done} or more" if budget == "steps" else f"Raise {budget}"
        raise ValueError(f"{length}, but the checkpoint in {folder} is at step {done}. {advice}, {NEW_FOLDER}")


def changed_settings(saved: Manifest, config: Config) -> dict[str, tuple[Any, Any]]:
    """Each key's value before and now."""
    before, now = (dotted(side.model_dump(mode="json")) for side in (saved.stored_config(), config))
    pairs = {key: (before.get(key), now.get(key)) for key in before | now}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new and {} not in (old, new)}


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
