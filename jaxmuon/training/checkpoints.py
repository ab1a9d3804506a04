"""Orbax checkpoints of the stacks as they are held, with a manifest that says what they hold."""

from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as ocp

from jaxmuon.training.config import Config
from jaxmuon.training.config_files import dotted
from jaxmuon.training.step import Trainer, TrainState

FORMAT_VERSION = 1
# What the stored arrays and the position in the data depend on. All else may change when a run resumes.
_FIXED = (
    "seed",
    "model.",
    "data.tokenizer",
    "data.seq_len",
    "data.held_out",
    "batch.size",
    "mesh.stage",
    "pipeline.chunks_per_stage",
    "optimizer.name",
    "optimizer.frozen",
    "loss.mtp_depths",
)


class Checkpoints:
    """The checkpoints in a run's folder. Opening them checks that this run continues the one that wrote them."""

    def __init__(self, folder: Path, config: Config, trainer: Trainer, text_digest: str) -> None:
        self._abstract_state = trainer.abstract_state
        self._manifest = {
            "format_version": FORMAT_VERSION,
            "places": {path: place._asdict() for path, place in trainer.pipe.places.items()},
            "config": config.model_dump(mode="json"),
            "text_sha256": text_digest,
        }
        keep: Any = ocp.training.preservation_policies.LatestN(config.checkpoint.keep)
        self._checkpointer = ocp.training.Checkpointer(str(folder.absolute()), preservation_policy=keep)
        latest = self._checkpointer.latest
        self.step = 0 if latest is None else latest.step
        if self.step:
            self._check_continues(self._checkpointer.metadata(self.step).custom_metadata, folder)

    def restore(self) -> TrainState:
        return TrainState(**self._checkpointer.load(self.step, self._abstract_state._asdict()))

    def save(self, step: int, state: TrainState) -> None:
        # Without `force`, Orbax may decide to skip a save.
        self._checkpointer.save(step, state._asdict(), force=True, custom_metadata=self._manifest)
        self.step = step

    def close(self) -> None:
        self._checkpointer.close()

    def _check_continues(self, saved: Any, folder: Path) -> None:
        subject, way_out = f"the checkpoint in {folder}", "or set output_dir to a new folder."
        if not isinstance(saved, dict) or saved.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"This version of jaxmuon did not write {subject}. Upgrade it, {way_out}")
        before, now = dotted(saved["config"]), dotted(self._manifest["config"])
        for key in before | now:
            if key.startswith(_FIXED) and now.get(key) != (value := before.get(key)):
                raise ValueError(f"{key} is {now.get(key)}, but {subject} has {value}. Set {key} to {value}, {way_out}")
        if saved["places"] != self._manifest["places"]:
            raise ValueError(f"{folder} stacks the weights differently. Use the jaxmuon that wrote it, {way_out}")
        if saved["text_sha256"] != self._manifest["text_sha256"]:
            source = before["data.path"] or "the standard library of the Python that started it"
            raise ValueError(f"data.path gives other text than {subject} was trained on. Use {source}, {way_out}")
        if self.step > now["steps"]:
            raise ValueError(
                f"steps is {now['steps']}, but {subject} is at step {self.step}. Set steps to {self.step} or more, "
                f"{way_out}"
            )
