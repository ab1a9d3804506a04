"""A training run: checked first, then started or resumed."""

import contextlib
import functools
import itertools
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxmuon.data import Packed
from jaxmuon.models import ModelConfig
from jaxmuon.models.hf import companion_files, pretrained_config, with_special_tokens
from jaxmuon.training.checkpoint.adapters import starting_model
from jaxmuon.training.checkpoint.health import GoodStep, loss_spike_warning, non_finite
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.checkpoint.save import CheckpointWriter
from jaxmuon.training.checkpoint.storage import (
    check_can_hold,
    drop_after,
    remove_unfinished,
    saved_steps,
    wait_for_all_processes,
)
from jaxmuon.training.cluster.compilation_cache import caching_programs
from jaxmuon.training.cluster.launch import load_together
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.cluster.logger import log, logging_to_console
from jaxmuon.training.cluster.mesh import build_mesh, devices_for, is_main_process
from jaxmuon.training.cluster.signals import deferred_signals
from jaxmuon.training.cluster.sync import (
    check_same,
    check_same_folder,
    check_same_settings,
    main_process_first,
    raise_on_all_hosts,
)
from jaxmuon.training.config.files import ConfigSource, dotted, load_config, outline_layout
from jaxmuon.training.config.settings import Config
from jaxmuon.training.config.specs import DataSpec, data_spec, step_spec
from jaxmuon.training.initial_state import InitialState, compile_and_initialize, restore_finite
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.inputs.reference import ReferenceTable
from jaxmuon.training.inputs.sources import check_has_path
from jaxmuon.training.kernels.choice import with_chosen_kernels
from jaxmuon.training.loop import NOT_FINITE, Intervals, Loop, LossSpike, Outcome
from jaxmuon.training.monitoring import summary
from jaxmuon.training.monitoring.console import timing_compilation
from jaxmuon.training.monitoring.services import TrackedRun, check_installed
from jaxmuon.training.monitoring.speed import Speedometer
from jaxmuon.training.monitoring.trackers import CallbackTracker, StepCallback, Tracker, Trackers
from jaxmuon.training.planning.limits import check_fits
from jaxmuon.training.reference import Reference
from jaxmuon.training.reporting import open_trackers
from jaxmuon.training.resume import find_resume_point
from jaxmuon.training.run_folder import NEW_FOLDER, RunFolder
from jaxmuon.training.running import RunningSteps
from jaxmuon.training.state import KernelChoice, TrainState
from jaxmuon.training.step.ramp import RampedStep
from jaxmuon.training.step.schedules import updates_before_decay
from jaxmuon.training.step.train_step import CompiledStep, TrainStep
from jaxmuon.training.step.validation import Validation


def train(config: ConfigSource, *overrides: str, on_step: StepCallback | None = None) -> Path:
    """Starts a run, or resumes it from its latest checkpoint, as `jaxmuon train` does. Returns the run's folder.

    Messages go to the logger `jaxmuon`, and unless that has been given a level or a handler, to the console.

    Args:
        config: A recipe's name, a YAML file, or a dict such as that file would hold.
        *overrides: Each `KEY=VALUE`.
        on_step: Called with each step's metrics, in the main process. If it raises, the run is saved first.

    Raises:
        ValueError: For a mistake in the config or the data, before anything compiles.
        FloatingPointError: If the run diverges.
        KeyboardInterrupt: After Ctrl-C, once the step is saved. SIGTERM raises `SystemExit` likewise.

    Example:
        >>> from jaxmuon.training import train
        >>> model = dict(vocab_size=256, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> config = {"extends": "glm5-tiny", "model": model | {"model_type": "llama", "num_hidden_layers": 1}}
        >>> losses = []
        >>> folder = train(config, "steps=2", "output_dir=runs/a", on_step=lambda step: losses.append(step["loss"]))
        Model    llama, 10,032 parameters, float32, muon
        ...
        >>> len(losses)
        2
    """
    load = functools.partial(load_config, config, overrides)
    outline = functools.partial(outline_layout, config, overrides)
    join = (lambda _: None) if jax.distributed.is_initialized() else None  # The caller has joined any processes.
    loaded, processes = load_together(load, outline, join)
    with open_trainer(loaded, processes) as trainer:
        stop = trainer.train(on_step=on_step)
    if stop == signal.SIGINT:
        raise KeyboardInterrupt
    if stop:
        raise SystemExit(128 + stop)
    return RunFolder(loaded.output_dir).path


@contextlib.contextmanager
def open_trainer(config: Config, processes: int | None = 1) -> Iterator["Trainer"]:
    """Entering raises `ValueError` or `OSError` for a mistake in the config or a file, before anything compiles."""
    devices_for(config.layout, processes)
    check_same_settings(config.model_dump(mode="json"))
    with logging_to_console(), contextlib.ExitStack() as folder_lock, contextlib.ExitStack() as parent_lock:
        with raise_on_all_hosts():
            layout, mesh = build_mesh(config.layout, processes)
            folder = RunFolder(config.output_dir)
            check_can_hold(folder.path)
            if is_main_process():
                folder_lock.enter_context(folder.claimed())
        check_same_folder(folder.path)
        yield Trainer(config, layout, mesh, folder, parent_lock)


class Trainer:
    """Hands each part its section of the config.

    `parent_lock` keeps the checkpoint of `init_from` from being dropped, until it has been read.
    """

    def __init__(
        self, config: Config, layout: Layout, mesh: Mesh, folder: RunFolder, parent_lock: contextlib.ExitStack
    ) -> None:
        self._folder = folder
        self._parent_lock = parent_lock
        self._start = start = parent_lock.enter_context(find_resume_point(config, folder))
        check_has_path(config.data)
        with raise_on_all_hosts():
            check_installed(config.trackers if is_main_process() else ())

        # Tokenising takes long, so a mistake in the model is found first, unless the data gives the number of steps.
        data = None
        self._total_steps = config.total_steps or 0
        if config.epochs:
            data = self._open_data(data_spec(config))
            self._total_steps = data.steps_for(config.epochs)
        spec = step_spec(config, start.schedule(config, self._total_steps))
        self._yaml_settings, self._checkpoint_settings = _settings_to_record(config, layout, self._total_steps)
        with raise_on_all_hosts():
            start.check_budget(spec, config.budget, start.changes(self._checkpoint_settings), folder)
            self._train_step = TrainStep(spec, layout, mesh, start.updates, start.moments_since)
            if start.checkpoint and start.keeps_optimizer:
                start.checkpoint.check_matches(self._train_step.state_spec, is_own=bool(start.own_checkpoint))
            check_fits(self._train_step)
        self._initial = InitialState(start, spec, folder)
        with main_process_first(folder.path):
            self._model_files = start.parents_model_files(config)
            if config.model.pretrained and not start.checkpoint:
                self._model_files = _pretrained_model_files(config.model.pretrained, config.model)

        self._data = data = data or self._open_data(data_spec(config))
        self._lineage = start.lineage(spec.schedule, data)
        rows = self._train_step.own_rows()
        with raise_on_all_hosts():
            scored = data.held_out_by_name, data.validation
            unit = "pairs" if config.data.is_preference else "tokens"
            self._validation = Validation(*scored, config.batch.size, config.eval.batches, rows, unit)
        saving = config.checkpoint
        self._intervals = Intervals(config.eval.every, saving.every, saving.keep_every, self._last_stable_step())
        self._keep = saving.keep
        self._most_rollbacks = saving.rollbacks
        self._rollbacks = list(start.own_checkpoint.manifest.rollbacks) if start.own_checkpoint else []
        self._batch_sizes = config.batch_sizes
        self._tracker_names = config.trackers
        self._reference = None
        if config.data.is_preference and start.step < self._total_steps:
            with main_process_first(folder.path):
                self._reference = self._open_reference(config.loss.reference)

    def train(self, *, profile: bool = False, on_step: StepCallback | None = None) -> int:
        """Trains to the last step, from the latest checkpoint. Returns the signal that stopped it, or 0."""
        if self._start.own_checkpoint and self._start.step == self._total_steps:
            self._report_done(self._start.own_checkpoint)
            return 0
        self._log_run_summary()
        if is_main_process():
            self._prepare_folder()
        self._initial.prepare()
        callback = CallbackTracker(on_step)
        with caching_programs():
            last, stop = self._run(callback, profile)
        if callback.error:
            log.warning(f"on_step raised an error: saved step {last['step']}. The same call resumes.")
            raise callback.error
        if stop:
            log.warning(f"{signal.Signals(stop).name}: saved step {last['step']}. The same command resumes.")
            return stop
        for line in self._validation.describe(last, entropy=self._data.entropy):
            log.info(line)
        log.info(f"The config, metrics and checkpoints are in {self._folder.path}.")
        return 0

    def _run(self, callback: CallbackTracker, profile: bool) -> Outcome:
        own = self._start.own_checkpoint
        # Kernels are chosen while the devices' memory is still free.
        self._train_step, kernels = with_chosen_kernels(self._train_step, own.manifest.kernel_choice if own else None)
        done = self._start.step
        last_good = own.manifest.good_step if own else None
        checkpoint = None
        if own and own.manifest.ruined and last_good and self._may_roll_back_to(last_good.step):
            checkpoint = self._roll_back(LossSpike(done, last_good, NOT_FINITE))
            done = checkpoint.step
        if self._reference:
            self._reference.fill_from_stored(self._train_step)
        with timing_compilation():
            program, state = self._compile_and_load(checkpoint)
        if self._reference:
            self._complete_reference(self._reference, state)
        program = RampedStep(self._train_step, program)
        first_metrics = self._score_before_training(state)
        with deferred_signals(lambda: callback.error is not None) as pending_signal:
            while True:
                try:
                    loop = self._loop(done, last_good)
                    loop.check_resumed_state(state)
                    with (
                        contextlib.closing(self._open_writer(kernels)) as writer,
                        self._running_steps(program, done, callback, first_metrics) as steps,
                    ):
                        profile_folder = self._folder.tensorboard if profile else None
                        return loop.run(state, steps, writer, pending_signal, profile_folder)
                except LossSpike as spike:
                    last_good = spike.good
                    checkpoint = self._roll_back(spike)
                del state  # The devices have no room for two.
                done = checkpoint.step
                state = self._initial.restore(checkpoint, self._train_step)

    def _loop(self, done: int, last_good: GoodStep | None) -> Loop:
        skipped = sum(self._rollbacks)
        batches: Any = self._data.batches(self._train_step.own_rows, skipped)
        return Loop(
            self._train_step,
            batches.map(self._reference.table.attach) if self._reference else batches,
            self._validation,
            self._intervals,
            data_after=functools.partial(self._data.after, skipped=skipped),
            done=done,
            total=self._total_steps,
            last_good=last_good,
            ramp_steps=self._batch_sizes.ramp_steps,
            may_roll_back_to=self._may_roll_back_to,
        )

    def _may_roll_back_to(self, step: int) -> bool:
        """It would drop the checkpoints after that step, which a milestone must outlast."""
        return len(self._rollbacks) < self._most_rollbacks and all(
            milestone <= step for milestone in self._milestones()
        )

    def _milestones(self) -> list[int]:
        return [*filter(self._intervals.is_milestone, saved_steps(self._folder.checkpoints)), *self._start.milestones()]

    def _roll_back(self, spike: LossSpike) -> CheckpointReader:
        """Skips all batches since the good checkpoint. With others, PaLM's spikes did not recur (arXiv 2204.02311)."""
        good = spike.good.step
        self._rollbacks.append(self._batch_sizes.samples(spike.step) - self._batch_sizes.samples(good))
        log.warning(
            f"{spike} by step {spike.step}. Going back to checkpoint {good}, and skipping the batches since: rollback "
            f"{len(self._rollbacks)} of {self._most_rollbacks}."
        )
        wait_for_all_processes(f"rolling back {len(self._rollbacks)}")  # Each has looked at the checkpoints.
        if is_main_process():
            drop_after(self._folder.checkpoints, good)
        wait_for_all_processes(f"rolled back {len(self._rollbacks)}")
        return CheckpointReader(self._folder.checkpoints / str(good))

    def _open_data(self, spec: DataSpec) -> Dataset:
        with main_process_first(self._folder.path), self._folder.tokenizing():  # Of a local folder, it does so for all.
            data = Dataset(spec, self._folder, self._start.data_state)
        check_same(data.summary(), "Give every process the same data.path, with the same files in it.")
        return data

    def _open_reference(self, name: str | None) -> Reference:
        """Without a `name` it is the run's starting weights, which a new run has at hand."""
        own = self._start.own_checkpoint
        reference = Reference(ReferenceTable(self._folder.reference if own else None), self._pairs_ahead)
        is_renamed = bool(own) and "loss.reference" in self._start.changes(self._checkpoint_settings)
        if is_renamed and not reference.table.model:
            raise ValueError(
                f"loss.reference has changed, and nothing shows that it is the same model. Undo that, {NEW_FOLDER}"
            )
        if is_renamed or (not reference.is_complete and (name or own)):
            source = (name, None) if name else own and starting_model(own, self._folder)
            reference.open(source, self._train_step, self._data.tokenizer, self._parent_lock)
        return reference

    def _pairs_ahead(self) -> Iterator[Packed]:
        if self._most_rollbacks:  # It may skip to any.
            return itertools.chain(self._data.all_samples(), self._validation.samples())
        # The loop checks a loss on its latest batch, or in a ramp on the first full one.
        steps = range(max(self._start.step - 1, 0), max(self._total_steps, self._batch_sizes.ramp_steps + 1))
        return itertools.chain(self._data.samples_in(steps, sum(self._rollbacks)), self._validation.samples())

    def _complete_reference(self, reference: Reference, state: TrainState) -> None:
        if not reference.is_complete:
            reference.fill(self._train_step, state)
            reference.table.model = self._initial.identity() if is_main_process() else ""
        if is_main_process():
            reference.table.save(self._folder.reference)
        self._validation.map_rows(reference.table.attach)

    def _last_stable_step(self) -> int | None:
        spec = self._train_step.spec
        updates = updates_before_decay(spec.optimizer, self._total_steps)
        if spec.optimizer.schedule != "wsd" or updates is None:
            return None
        updates_left = spec.schedule.start + updates - self._start.updates
        return self._start.step + updates_left

    def _report_done(self, saved: CheckpointReader) -> None:
        """Only once its checkpoint has been read, so that exit status 0 always means a model that can be used."""
        restore_finite(saved, self._train_step)
        if saved.manifest.ruined:
            raise non_finite(saved.step)
        warning = loss_spike_warning(saved.manifest.good_step, saved.step, saved.manifest.loss)
        if warning:
            log.warning(warning)
        if is_main_process():
            remove_unfinished(self._folder.checkpoints)
            self._folder.keep_catalogs(self._data.position.catalogs, self._data.large_files)
        log.info(f"{self._folder.path} has already done its {saved.step} steps.")
        log.info("Set output_dir to a new folder to start again, and with init_from to go on from this one.")

    def _log_run_summary(self) -> None:
        train_step = self._train_step
        spec = train_step.spec
        start = self._start
        warmup_steps = spec.optimizer.warmup_steps
        summary.log_model(spec, train_step.model.parameter_count, train_step.model.adapter_count)
        summary.log_devices(train_step.layout, train_step.mesh)
        summary.log_data(
            self._data.descriptions(self._total_steps), self._data.warnings, self._data.tokenizer, spec.batch.is_chat
        )
        summary.log_budget(self._total_steps, self._batch_sizes, spec.batch.seq_len, warmup_steps)
        if start.parent_checkpoint and start.data_state:
            behind = start.updates - spec.schedule.start
            summary.log_branch(
                start.data_state.folder.path, start.parent_checkpoint.step, behind, self._total_steps, warmup_steps
            )
        if not start.keeps_optimizer:
            summary.log_new_optimizer()
        elif start.parent_checkpoint and spec.batch.is_preference and not spec.loss.reference:
            summary.log_new_reference()
        summary.log_changes(start.changes(self._checkpoint_settings))
        if start.own_checkpoint and start.own_checkpoint.manifest.ruined:
            log.warning(non_finite(start.step))
        beginning = f"Resuming from step {start.step}" if start.step else "Starting"
        log.info(f"{beginning} in {self._folder.path}. Compiling...")

    def _prepare_folder(self) -> None:
        folder = self._folder
        tokenizer = self._data.tokenizer
        is_new = not self._start.own_checkpoint
        folder.save_settings(self._yaml_settings)
        folder.keep_catalogs(self._data.position.catalogs, self._data.large_files)
        if tokenizer or is_new:  # A user may have given a run of ready-made tokens its tokenizer.
            folder.keep_files(folder.tokenizer, tokenizer.files if tokenizer else {})
        if is_new:
            folder.keep_files(folder.model_files, self._model_files)
            if folder.metrics.exists():
                log.info(f"There is no checkpoint, so the metrics so far go to {folder.set_metrics_aside()}.")
        self._data.drop_unused_tokens()

    def _compile_and_load(self, rolled_back_to: CheckpointReader | None) -> tuple[CompiledStep, TrainState]:
        train_step = self._train_step
        state = self._initial.restore(rolled_back_to, train_step) if rolled_back_to else self._initial.load(train_step)
        self._parent_lock.close()
        return compile_and_initialize(train_step) if state is None else (train_step.compile_step(), state)

    def _score_before_training(self, state: TrainState) -> dict[str, float]:
        """For weights that were trained elsewhere."""
        if not self._initial.is_trained:
            return {}
        scores = self._validation.score(self._train_step, state)
        for line in self._validation.describe(scores, " before training"):
            log.info(line)
        return {f"initial_{name}": loss for name, loss in scores.items() if name.startswith("eval_loss")}

    def _open_writer(self, kernels: KernelChoice) -> CheckpointWriter:
        folder = self._folder.checkpoints
        milestones = self._milestones()
        spec = self._train_step.state_spec
        settings = self._checkpoint_settings
        base = self._initial.base and self._initial.base.source
        return CheckpointWriter(
            folder, spec, settings, self._keep, self._lineage, milestones, kernels, self._rollbacks, base
        )

    @contextlib.contextmanager
    def _running_steps(
        self, program: RampedStep, done: int, callback: CallbackTracker, first_metrics: dict[str, float]
    ) -> Iterator[RunningSteps]:
        """Only the main process has trackers."""
        step = self._train_step
        folder = self._folder
        trackers: list[Tracker] = []
        elapsed_seconds = 0.0
        if is_main_process():
            run = TrackedRun(folder.path, folder.local, done, dotted(self._yaml_settings))
            trackers, elapsed_seconds = open_trackers(self._tracker_names, folder, step, run)
            trackers.append(callback)
        work = self._batch_sizes, step.spec.batch.seq_len, step.model.flops_per_token
        speedometer = Speedometer(step.mesh, *work, self._lineage.tokens, elapsed_seconds)
        with contextlib.closing(Trackers(trackers)) as tracker:
            yield RunningSteps(program, tracker, speedometer, first_metrics)


def _pretrained_model_files(name: str, model: ModelConfig) -> dict[str, bytes]:
    """Those besides the weights, which a run keeps for its exports."""
    return with_special_tokens(companion_files(name, model.revision), pretrained_config(name, model.revision), model)


def _settings_to_record(config: Config, layout: Layout, steps: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """As JSON: those for `config.yaml`, and those for a checkpoint, which have the budget in steps.

    The first keep `mesh.data=auto`, so that the run resumes on any number of devices.
    """
    asked = config.model_dump(mode="json")
    resolved = asked | {"mesh": layout.mesh_settings.model_dump()}
    in_steps = resolved | {"steps": steps, "tokens": None, "epochs": None}
    for_yaml = asked if config.mesh.data == "auto" else resolved
    return for_yaml, in_steps
