"""The checkpoint that `init_from` names, and what a branch keeps of it."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from jaxmuon.data import refuse_url
from jaxmuon.training.checkpoint.finding import held_checkpoint
from jaxmuon.training.checkpoint.manifest import Origin, changed_settings
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.config.saved import run_and_step
from jaxmuon.training.config.settings import Config
from jaxmuon.training.folder import RunFolder

# These change no weight's shape or meaning, or are changed on purpose for a longer context.
_FREE_MODEL_KEYS = (
    "model.rope_parameters",
    "model.max_position_embeddings",
    "model.serving.",
    "model.pretrained",
    "model.revision",
    "model.eos_token_id",
    "model.bos_token_id",
    "model.pad_token_id",
)
_SCHEDULE_SHAPE = {"schedule", "warmup_steps", "decay_fraction", "final_lr_fraction"}


class Parent(NamedTuple):
    """The run that another branches from."""

    folder: RunFolder
    saved: SavedStep
    config: Config

    @property
    def origin(self) -> Origin:
        """Its own."""
        return self.saved.manifest.own_origin

    @property
    def samples_read(self) -> int:
        return self.saved.step * self.config.batch.size

    @property
    def tokens_seen(self) -> int:
        return self.origin.tokens + self.samples_read * self.config.data.seq_len

    def schedule_start(self, branch: Config) -> int:
        """The count of updates at which the branch's schedule begins.

        One that is the parent's own, and that the parent had not finished, goes on. Any other begins with the branch.
        """
        shapes = [(x.total_steps, x.optimizer.model_dump(include=_SCHEDULE_SHAPE)) for x in (self.config, branch)]
        updates, steps = self.saved.manifest.updates, self.config.total_steps or 0
        is_under_way = self.saved.step < steps and updates - self.origin.schedule_start < steps
        return self.origin.schedule_start if is_under_way and shapes[0] == shapes[1] else updates


def check_is_elsewhere(name: str, folder: RunFolder) -> None:
    refuse_url("init_from", name)
    if os.path.realpath(run_and_step(name)[0]) == os.path.realpath(folder.path):
        raise ValueError(f"init_from is in {folder.path}, which is output_dir too. Set output_dir to a new folder.")


@contextlib.contextmanager
def held_parent(name: str, config: Config) -> Iterator[Parent]:
    """Raises `ValueError` unless the run that `config` describes can start from it."""
    path, step = run_and_step(name)
    folder = RunFolder(path)
    if not folder.checkpoints.is_dir():
        raise ValueError(
            f"init_from is {name}, which is neither a run's folder nor one of its checkpoints. To start from a Hugging "
            "Face model, set model.pretrained."
        )
    with held_checkpoint(folder, step) as saved:
        _check_can_branch(saved, config)
        yield Parent(folder, saved, saved.manifest.stored_config())


def _check_can_branch(saved: SavedStep, config: Config) -> None:
    if saved.manifest.ruined:
        raise ValueError(f"{saved.path} may be ruined, as a number was not finite. Set init_from to an earlier one.")
    for key, (before, now) in changed_settings(saved.manifest, config).items():
        if key == "optimizer.name":
            raise ValueError(
                f"optimizer.name is {now}, but init_from carries over the state of {before}. Set it to {before}, or to "
                "take the weights alone, export that run and set model.pretrained."
            )
        if key.startswith("model.") and not key.startswith(_FREE_MODEL_KEYS):
            raise ValueError(f"{key} is {now}, but the checkpoint of init_from has {before}. Set {key} to {before}.")
