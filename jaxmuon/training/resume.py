"""What a run starts from: its own latest checkpoint, another run's, or nothing."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxmuon.io.paths import real_name
from jaxmuon.models.hf import with_special_tokens
from jaxmuon.training.checkpoint.finding import held_checkpoint
from jaxmuon.training.checkpoint.manifest import Lineage
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.checkpoint.storage import saved_steps
from jaxmuon.training.cluster.sync import check_same, raise_on_all_hosts
from jaxmuon.training.config.changes import (
    Changes,
    changed_settings,
    check_can_branch,
    check_can_resume,
    check_nothing_is_asked,
    check_storable,
    of_the_result,
)
from jaxmuon.training.config.files import stored_config
from jaxmuon.training.config.settings import BUDGETS, Config
from jaxmuon.training.config.specs import Schedule, StepSpec, data_spec, step_spec
from jaxmuon.training.extending import check_rate_does_not_jump
from jaxmuon.training.inputs.data_state import DataState
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.run_folder import NEW_FOLDER, RunFolder, run_and_step

_SCHEDULE_SHAPE = {"schedule", "warmup_steps", "decay_fraction", "final_lr_fraction"}


class ResumePoint(NamedTuple):
    """A new run has the defaults.

    Attributes:
        step: The steps that the run has behind it. A branch starts at 0.
        checkpoint: Its own of that step, or else the one that `init_from` names.
        updates: Those that the weights have had, by any earlier runs too.
        moments_since: For each weight that was trained, the updates before its moments began.
        data_state: How far the checkpoint's run had read its data.
        keeps_optimizer: False for a branch with other adapters or another kind of loss, which takes the weights alone.
    """

    step: int = 0
    checkpoint: CheckpointReader | None = None
    updates: int = 0
    moments_since: Mapping[str, int] = {}
    data_state: DataState | None = None
    keeps_optimizer: bool = True

    @property
    def own_checkpoint(self) -> CheckpointReader | None:
        return self.checkpoint if self.step else None

    @property
    def parent_checkpoint(self) -> CheckpointReader | None:
        return None if self.step else self.checkpoint

    def changes(self, settings: Mapping[str, Any]) -> Changes:
        """Those of the `settings`, as JSON, that are not the checkpoint's."""
        changes = changed_settings(self.checkpoint.manifest.config, settings) if self.checkpoint else {}
        expected = ("output_dir", "init_from") if self.parent_checkpoint else ()
        return {key: values for key, values in changes.items() if key not in expected}

    def schedule(self, config: Config, total_steps: int) -> Schedule:
        """A parent's own schedule goes on, unless it had finished. Any other begins with the branch."""
        if self.checkpoint is None or not self.keeps_optimizer:
            return Schedule(total_steps)
        manifest = self.checkpoint.manifest
        stored = stored_config(manifest.config)
        shapes = [own.optimizer.model_dump(include=_SCHEDULE_SHAPE) for own in (stored, config)]
        is_under_way = self.checkpoint.step < total_steps == stored.total_steps and shapes[0] == shapes[1]
        return Schedule(
            total_steps, manifest.inherited.schedule_start if self.own_checkpoint or is_under_way else self.updates
        )

    def lineage(self, schedule: Schedule, data: Dataset) -> Lineage:
        """What this run's checkpoints record of the runs before it."""
        if self.own_checkpoint:
            return self.own_checkpoint.manifest.inherited
        if not (self.parent_checkpoint and self.data_state):
            return Lineage()
        spec = self.data_state.spec
        return Lineage(
            checkpoint=str(self.parent_checkpoint.path),
            tokens=self.parent_checkpoint.manifest.inherited.tokens
            + spec.batch_sizes.samples(self.parent_checkpoint.step) * spec.data.seq_len,
            schedule_start=schedule.start,
            mixed=data.position.mixed,
            data=data.after(0),
            set_aside=data.position.set_aside_records,
        )

    def parents_model_files(self, config: Config) -> dict[str, bytes]:
        """The model's further files, which a branch keeps for its exports."""
        if not (self.parent_checkpoint and self.data_state):
            return {}
        folder = self.data_state.folder
        model = stored_config(self.parent_checkpoint.manifest.config).model
        return with_special_tokens(folder.kept_files(folder.model_files), model, config.model)

    def milestones(self) -> list[int]:
        """A milestone stays one whatever `checkpoint.keep_every` becomes. So does the end of a shorter budget."""
        if self.own_checkpoint is None:
            return []
        manifest = self.own_checkpoint.manifest
        has_ended = self.step == stored_config(manifest.config).total_steps and not manifest.ruined
        return [*manifest.milestones, self.step] if has_ended else list(manifest.milestones)

    def check_budget(self, spec: StepSpec, budget: str, changes: Changes, folder: RunFolder) -> None:
        """`budget` is the key that gives the run's length."""
        if self.own_checkpoint is None:
            return
        steps = spec.schedule.total_steps or 0
        if self.step > steps:
            length = f"steps is {steps}" if budget == "steps" else f"{budget} gives {steps} steps"
            advice = f"Set steps to {self.step} or more" if budget == "steps" else f"Raise {budget}"
            raise ValueError(
                f"{length}, but the checkpoint in {folder.path} is at step {self.step}. {advice}, {NEW_FOLDER}"
            )
        if self.step == steps:
            if not self.own_checkpoint.manifest.ruined:  # That is the more urgent news.
                check_nothing_is_asked(changes, folder.path, steps)
            return
        stored = stored_config(self.own_checkpoint.manifest.config)
        before = step_spec(stored, Schedule(stored.total_steps, spec.schedule.start))
        has_other_changes = any(key not in BUDGETS for key in of_the_result(changes))
        check_rate_does_not_jump(self.own_checkpoint, before, spec, folder, has_other_changes=has_other_changes)


@contextlib.contextmanager
def find_resume_point(config: Config, folder: RunFolder) -> Iterator[ResumePoint]:
    """Checks the settings against what is stored. Until it is left, a live parent may not drop its checkpoint."""
    steps = saved_steps(folder.checkpoints)
    done = max(steps, default=0)
    check_same({"The latest checkpoint": done or None}, "Turn off the caches of output_dir's file system.")
    settings = config.model_dump(mode="json")
    with contextlib.ExitStack() as holding:
        with raise_on_all_hosts():
            check_storable(config.model)
            if config.init_from:
                _check_is_elsewhere(config.init_from, folder)
            point = ResumePoint()
            if steps:
                point = _point_at(CheckpointReader(steps[done]), folder, is_own=True)
                check_can_resume(point.changes(settings), folder.path)
            elif config.init_from:
                path, step = run_and_step(config.init_from)
                saved = holding.enter_context(held_checkpoint(RunFolder(path), step))
                if saved.manifest.ruined:
                    raise ValueError(
                        f"{saved.path} may be ruined, as a number was not finite. Set init_from to an earlier one."
                    )
                point = _point_at(saved, RunFolder(path), is_own=False)
                parent = stored_config(saved.manifest.config)
                if not parent.lora.is_like(config.lora) or parent.data.is_preference != config.data.is_preference:
                    point = point._replace(updates=0, moments_since={}, keeps_optimizer=False)
                check_can_branch(point.changes(settings), keeps_optimizer=point.keeps_optimizer)
                _check_ramp_is_new(config, saved)
        if config.init_from:
            advice = "Name one that stays, as in RUN/checkpoints/STEP."
            check_same(
                {"The checkpoint of init_from": point.parent_checkpoint and point.parent_checkpoint.step}, advice
            )
        yield point


def data_state_of(saved: CheckpointReader, folder: RunFolder, *, is_own: bool) -> DataState:
    manifest = saved.manifest
    lineage = manifest.inherited
    spec = data_spec(stored_config(manifest.config))
    inherited = lineage.data, lineage.set_aside, lineage.mixed
    return DataState(folder, spec, saved.step, manifest.data, is_own, *inherited, skipped=sum(manifest.rollbacks))


def _point_at(saved: CheckpointReader, folder: RunFolder, *, is_own: bool) -> ResumePoint:
    data_state = data_state_of(saved, folder, is_own=is_own)
    return ResumePoint(
        saved.step if is_own else 0, saved, saved.manifest.updates, saved.manifest.moments_since, data_state
    )


def _check_is_elsewhere(init_from: str, folder: RunFolder) -> None:
    if real_name(run_and_step(init_from)[0]) == real_name(folder.path):
        raise ValueError(f"init_from is in {folder.path}, which is output_dir too. Set output_dir to a new folder.")


def _check_ramp_is_new(config: Config, parent: CheckpointReader) -> None:
    """A branch that is made from its parent's config may or may not be meant to go back to small batches."""
    stored = stored_config(parent.manifest.config)
    if config.batch.ramp and config.batch.ramp == stored.batch.ramp:
        raise ValueError(
            "batch.ramp is that of init_from's run, and would begin anew here. Set batch.ramp=null to go on at "
            f"batch.size, with steps={stored.total_steps} if that run's schedule is to go on too."
        )
