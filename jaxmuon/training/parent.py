"""The checkpoint that `init_from` names, and what a branch keeps of it."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from jaxmuon.data import Tokenizer, first_difference, load_tokenizer, refuse_url
from jaxmuon.training.checkpoint.finding import held_checkpoint
from jaxmuon.training.checkpoint.manifest import changed_settings
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.config.saved import run_and_step
from jaxmuon.training.config.settings import Config
from jaxmuon.training.run_folder import RunFolder

# These change no weight's shape or meaning, or are changed on purpose for a longer context.
_FREE_MODEL_KEYS = (
    "model.rope_parameters",
    "model.max_position_embeddings",
    "model.serving.",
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
    def samples_read(self) -> int:
        return self.saved.step * self.config.batch.size

    @property
    def tokens_seen(self) -> int:
        return self.saved.manifest.inherited.tokens + self.samples_read * self.config.data.seq_len

    def schedule_start(self, branch: Config) -> int:
        """The count of updates at which the branch's schedule begins.

        One that is the parent's own, and that the parent had not finished, goes on. Any other begins with the branch.
        """
        shapes = [(x.total_steps, x.optimizer.model_dump(include=_SCHEDULE_SHAPE)) for x in (self.config, branch)]
        is_under_way = self.saved.step < (self.config.total_steps or 0)
        manifest = self.saved.manifest
        return manifest.inherited.schedule_start if is_under_way and shapes[0] == shapes[1] else manifest.updates

    def check_tokenizer(self, tokenizer: Tokenizer, branch: Config) -> None:
        """A branch's may have another chat template or other added tokens, and must otherwise be the parent's."""
        if not self.folder.tokenizer_copy():
            if not (branch.data.tokenizer or branch.model.pretrained):
                raise ValueError("init_from's run had ready-made tokens. Name their tokenizer with data.tokenizer.")
            return
        own = load_tokenizer(str(self.folder.tokenizer))
        if (token := first_difference(own, tokenizer)) is not None:
            problem = f"its token {token} is not the one that init_from's run has learnt"
        elif tokenizer.size > max(own.size, branch.model.vocab_size):
            problem = f"its {tokenizer.size:,} tokens are too many for the model of init_from"
        else:
            return
        raise ValueError(
            f"data.tokenizer is {branch.data.tokenizer}, but {problem}. Leave it out, or for chats, name a copy of "
            f"{self.folder.tokenizer} with a chat_template.jinja in it."
        )


def check_is_elsewhere(name: str, folder: RunFolder) -> None:
    refuse_url("init_from", name)
    if os.path.realpath(run_and_step(name)[0]) == os.path.realpath(folder.path):
        raise ValueError(f"init_from is in {folder.path}, which is output_dir too. Set output_dir to a new folder.")


@contextlib.contextmanager
def held_parent(name: str, config: Config) -> Iterator[Parent]:
    """Raises `ValueError` unless the run that `config` describes can start from it."""
    path, step = run_and_step(name)
    folder = RunFolder(path)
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
        if key == "model.pretrained" and now:
            raise ValueError(f"model.pretrained is {now}, but the weights come from init_from. Leave one of them out.")
        if key == "model.vocab_size" and now > before:
            raise ValueError(
                f"model.vocab_size is {now}, but the checkpoint of init_from has {before}. To grow the vocabulary, "
                "export that run and set model.pretrained."
            )
        if key.startswith("model.") and key != "model.pretrained" and not key.startswith(_FREE_MODEL_KEYS):
            raise ValueError(f"{key} is {now}, but the checkpoint of init_from has {before}. Set {key} to {before}.")
