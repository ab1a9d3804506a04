"""Any model that a user can name: a run's checkpoint, a Hugging Face or PEFT folder, or a model on the hub."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmuon.data import Tokenizer, load_tokenizer
from jaxmuon.io.paths import as_path
from jaxmuon.models import ModelConfig
from jaxmuon.models.hf import PretrainedWeights, adapters_base, companion_files, pretrained_config
from jaxmuon.models.settings import LoraConfig
from jaxmuon.training.checkpoint.adapters import OpenBase, find_base, merged_weights, starting_model
from jaxmuon.training.checkpoint.finding import find_run, held_checkpoint
from jaxmuon.training.checkpoint.pretrained import filled_stacks
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.config.files import stored_config, trained_model
from jaxmuon.training.initial_state import with_base
from jaxmuon.training.inputs.tokens import pretrained_tokenizer
from jaxmuon.training.run_folder import RunFolder, run_and_step
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import TrainStep


class Pretrained:
    """A folder, or a model on the hub. Its weights are left alone until they are asked for."""

    lora = LoraConfig()
    template_kwargs: Mapping[str, Any] = {}

    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name = name
        self.config = config

    @functools.cached_property
    def files(self) -> PretrainedWeights:
        return PretrainedWeights(self.name, self.config)

    def open(self) -> None:
        """Raises `ValueError` if the weights are not all there."""
        _ = self.files

    def identity(self) -> str:
        return self.files.digest()

    def tokenizer(self) -> Tokenizer:
        try:
            return load_tokenizer(*pretrained_tokenizer(self.name, self.config.revision))
        except ValueError as error:
            raise ValueError(f"To turn text into tokens, {self.name} needs a tokenizer.json. {error}") from None

    def companions(self) -> dict[str, bytes]:
        return companion_files(self.name, self.config.revision)

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        return self.files.read_all()

    def state(self, train_step: TrainStep) -> TrainState:
        """To score with, under a step that has its `config` and `lora`. It has no float32 copy."""
        pipe = train_step.pipe
        params, model_state = pipe.abstract_stacks()
        narrow = {stack: x.update(dtype=train_step.compute_dtypes[stack]) for stack, x in params.items()}
        return TrainState(
            filled_stacks(pipe, narrow, self.files.read), filled_stacks(pipe, model_state, self.files.read), None
        )

    def start(self) -> tuple[str, str | None] | None:
        """The name and the revision of the model that it was tuned from, if it says."""
        base = adapters_base(self.name, self.config.revision)
        return base and (base.name, base.revision)


class Checkpointed:
    """A run's model. Its methods are those of `Pretrained`.

    Its `weights` have any adapters merged. Its `state` keeps them apart, and so rounds as the run did.
    """

    def __init__(self, folder: RunFolder, saved: CheckpointReader, *, ema: bool = False) -> None:
        if ema:
            saved.check_has_average()
        self.name = str(saved.path)
        self.folder = folder
        self.saved = saved
        self.config = trained_model(saved.manifest.config)
        self.lora = stored_config(saved.manifest.config).lora
        self.template_kwargs = stored_config(saved.manifest.config).data.chat_template_kwargs
        self._ema = ema

    @functools.cached_property
    def _base(self) -> OpenBase | None:
        return find_base(self.saved, self.folder).checked(together=False) if self.saved.manifest.base else None

    def open(self) -> None:
        _ = self._base

    def identity(self) -> str:
        return self.saved.identity

    def tokenizer(self) -> Tokenizer:
        if not self.folder.tokenizer_copy():
            raise ValueError(
                f"{self.folder.path} has no tokenizer, as when a run trains on prepared tokens. Copy the files of the "
                f"one that made them into {self.folder.tokenizer}."
            )
        return load_tokenizer(str(self.folder.tokenizer))

    def companions(self) -> dict[str, bytes]:
        return self.folder.kept_files(self.folder.model_files)

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        if self._base is None:
            return self.saved.weights(ema=self._ema)
        return merged_weights(self.saved, self._base, ema=self._ema).read_all()

    def state(self, train_step: TrainStep) -> TrainState:
        state = self.saved.restore_model(train_step.state_spec, ema=self._ema)
        return with_base(state, self._base, train_step)

    def start(self) -> tuple[str, str | None] | None:
        return starting_model(self.saved, self.folder)


StoredModel = Pretrained | Checkpointed


@contextlib.contextmanager
def stored_model(
    name: str, revision: str | None = None, *, step: int | None = None, ema: bool = False
) -> Iterator[StoredModel]:
    """Until it is left, a live run keeps the checkpoint."""
    if run_and_step(name)[1] is not None and not as_path(name).exists():
        raise ValueError(f"There is no checkpoint {name}.")
    folder, step = find_run(name, step, ema)
    if folder is None:
        yield Pretrained(name, pretrained_config(name, revision))
        return
    if revision:
        raise ValueError("model.revision is for a model on the hub. Choose among a run's checkpoints with --step.")
    with held_checkpoint(folder, step) as saved:
        if saved.manifest.ruined and step is None:
            raise ValueError(
                f"{saved.path} may be ruined, as a loss, a gradient or a weight was not finite. Choose a checkpoint "
                f"with --step: an earlier one, or {saved.step} to use this one all the same."
            )
        yield Checkpointed(folder, saved, ema=ema)
