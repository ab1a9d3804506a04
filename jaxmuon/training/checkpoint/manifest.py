"""What a checkpoint says of itself."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmuon.training.checkpoint.health import GoodStep
from jaxmuon.training.run_folder import METADATA_NAME, manifest_json
from jaxmuon.training.state import KernelChoice

FORMAT_VERSION = 2


class Lineage(NamedTuple):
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
    rollbacks: Sequence[int] = ()
    base: dict[str, Any] | None = None

    @property
    def inherited(self) -> Lineage:
        return Lineage(**self.origin or {})

    @property
    def good_step(self) -> GoodStep | None:
        return GoodStep(**self.last_good) if self.last_good else None

    @property
    def kernel_choice(self) -> KernelChoice | None:
        return KernelChoice(self.kernels["device_kind"], self.kernels["ops"]) if self.kernels else None

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"sha256": _digest(self._asdict())}


def read_manifest(saved: Any, path: Path) -> Manifest:
    fields = dict(saved) if isinstance(saved, dict) else {}
    version = fields.get("format_version")
    digest = fields.pop("sha256", None)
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


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
