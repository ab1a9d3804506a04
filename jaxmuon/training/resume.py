"""What a run starts from: its own latest checkpoint, another run's, a pretrained model, or random weights."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from jax.sharding import Mesh

from jaxmuon.models.hf import PretrainedWeights, companion_files, pretrained_config, with_special_tokens
from jaxmuon.training.checkpoint.health import has_overflowed, ruined
from jaxmuon.training.checkpoint.manifest import Origin, changed_settings, check_settings, check_storable
from jaxmuon.training.checkpoint.pretrained import pretrained_stacks
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.checkpoint.storage import saved_steps
from jaxmuon.training.cluster.sync import check_same, failing_together
from jaxmuon.training.config.settings import Config
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.parent import Parent, check_is_elsewhere, held_parent
from jaxmuon.training.planning.limits import check_fits
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import CompiledStep, Trainer


class Start:
    """Making one checks the settings against what is stored. Close it, so that a live parent may drop its checkpoint.

    Attributes:
        done: The steps that the run has behind it.
        saved: Its checkpoint of the last of them.
        parent: The run that `init_from` names, unless this one has a checkpoint of its own.
        model_files: The model's further files, which a new run keeps for its exports.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        steps = saved_steps(folder.checkpoints)
        self.done = max(steps, default=0)
        advice = "Turn off the caches of output_dir's file system."
        check_same({"The latest checkpoint": self.done or None}, advice)
        self.parent: Parent | None = None
        self.model_files: dict[str, bytes] = {}
        self._pretrained: PretrainedWeights | None = None
        self._holding = contextlib.ExitStack()
        with failing_together():
            self.saved = SavedStep(steps[self.done]) if steps else None
            check_storable(config.model)
            if config.init_from:
                check_is_elsewhere(config.init_from, folder)
            if self.saved:
                check_settings(self.saved.manifest, config, folder.path)
            elif config.init_from:
                self.parent = self._holding.enter_context(held_parent(config.init_from, config))
        if config.init_from:
            step = self.parent and self.parent.saved.step
            check_same({"The checkpoint of init_from": step}, "Name one that stays, as in RUN/checkpoints/STEP.")

    def close(self) -> None:
        self._holding.close()

    @property
    def _stored(self) -> SavedStep | None:
        return self.parent.saved if self.parent else self.saved

    @property
    def updates(self) -> int:
        """Those that the weights have had, by any earlier runs too."""
        return self._stored.manifest.updates if self._stored else 0

    @property
    def is_trained_elsewhere(self) -> bool:
        """Whether the weights before step 1 are worth scoring."""
        return bool(self.parent or self._pretrained)

    def open_trainer(self, config: Config, mesh: Mesh) -> Trainer:
        """Checks that the weights fit it, and reads none."""
        manifest = self._stored and self._stored.manifest
        updates, moments_since = (manifest.updates, manifest.moments_since) if manifest else (0, {})
        trainer = Trainer(config, mesh, updates, moments_since, schedule_start=self._schedule_start(config))
        if self._stored:
            self._stored.check_matches(trainer, is_own=not self.parent)
        check_fits(trainer)
        if self.parent:
            files = self.parent.folder.kept_files(self.parent.folder.model_files)
            self.model_files = with_special_tokens(files, self.parent.config.model, config.model)
        return trainer

    def open_pretrained(self, config: Config) -> None:
        """Downloads and checks the model that a new run starts from, if there is one."""
        name = config.model.pretrained
        if name and not self._stored:
            self._pretrained = PretrainedWeights(name, config.model)
            released = pretrained_config(name, config.model.revision)
            self.model_files = with_special_tokens(companion_files(name, config.model.revision), released, config.model)

    def origin(self, config: Config, data: Dataset) -> Origin:
        """What this run's checkpoints record of the runs before it."""
        if not self.parent:
            return self.saved.manifest.inherited if self.saved else Origin()
        path, tokens = str(self.parent.saved.path), self.parent.tokens_seen
        place = data.place
        return Origin(path, tokens, self._schedule_start(config), place.mixed, data.after(0), place.set_aside_records)

    def changes(self, config: Config) -> dict[str, tuple[object, object]]:
        """The settings that are not those of the checkpoint, each as it was and as it is."""
        changed = changed_settings(self._stored.manifest, config) if self._stored else {}
        return {key: x for key, x in changed.items() if not (self.parent and key in ("output_dir", "init_from"))}

    def compile_and_load(self, trainer: Trainer) -> tuple[CompiledStep, TrainState]:
        """The compiled step, and the state that it starts from."""
        if self._stored:
            state = restore_sound(self._stored, trainer)
            self.close()
        elif self._pretrained:
            state = trainer.start(*pretrained_stacks(trainer.pipe, self._pretrained))
        else:
            with ThreadPoolExecutor(1) as pool:  # For the first third of its work, the compiler uses only one core.
                compiling = pool.submit(trainer.lower_step().compile, trainer.compiler_options)
                init = trainer.compile_init()
                return CompiledStep(compiling.result(), trainer.peaks), init()
        return trainer.compile_step(), state

    def _schedule_start(self, config: Config) -> int:
        if self.parent:
            return self.parent.schedule_start(config)
        return self.saved.manifest.inherited.schedule_start if self.saved else 0


def restore_sound(saved: SavedStep, trainer: Trainer) -> TrainState:
    state = saved.restore(trainer)
    if has_overflowed(state):
        raise ruined(saved.step)
    return state
