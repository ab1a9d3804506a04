"""A training run: checked first, then started or resumed."""

import contextlib
import functools
import math
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxmuon.data import Rows, as_weighted, read_ahead
from jaxmuon.training.checkpoint.health import diverged, has_overflowed, latest_good, ruined, setback
from jaxmuon.training.checkpoint.manifest import KernelChoice, check_steps
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.checkpoint.save import Saver
from jaxmuon.training.checkpoint.storage import remove_unfinished, saved_steps
from jaxmuon.training.cluster.compilation_cache import caching_programs
from jaxmuon.training.cluster.launch import load_together
from jaxmuon.training.cluster.mesh import build_mesh, devices_for, for_devices, is_main_process, own_rows
from jaxmuon.training.cluster.signals import GuardedCallback, deferred_signals
from jaxmuon.training.cluster.sync import (
    check_same,
    check_same_folder,
    check_same_settings,
    failing_together,
    main_process_first,
)
from jaxmuon.training.config.files import ConfigSource, load_config, outline_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.extending import check_nothing_is_asked, check_rate_does_not_jump
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.inputs.sources import check_has_path
from jaxmuon.training.kernels.choice import with_chosen_kernels
from jaxmuon.training.monitoring.console import StepCallback, log, logging_to_console, timing_compilation
from jaxmuon.training.monitoring.running import RunningSteps
from jaxmuon.training.monitoring.summary import introduce
from jaxmuon.training.monitoring.trackers import profiling, report_steps
from jaxmuon.training.resume import Start, restore_sound
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.schedules import updates_before_decay
from jaxmuon.training.validation import Validation
from pipeline.checkpoint.paths import check_path

_PROFILED = range(3, 6)  # Steps since the start, by when all has warmed up.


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
    outline = functools.partial(outline_config, config, overrides)
    join = (lambda _: None) if jax.distributed.is_initialized() else None  # The caller has joined any processes.
    settings, processes = load_together(load, outline, join)
    with open_run(settings, processes) as run:
        if (stop := run.train(on_step=on_step)) == signal.SIGINT:
            raise KeyboardInterrupt
        if stop:
            raise SystemExit(128 + stop)
    return RunFolder(settings.output_dir).path


@contextlib.contextmanager
def open_run(config: Config, processes: int | None = 1) -> Iterator["Run"]:
    """Entering raises `ValueError` or `OSError` for a mistake in the config or a file, before anything compiles."""
    devices_for(config, processes)
    check_same_settings(config)
    with logging_to_console(), contextlib.ExitStack() as claim:
        with failing_together():
            mesh, folder = build_mesh(config, processes), RunFolder(config.output_dir)
            check_path(folder.path)
            if is_main_process():
                claim.enter_context(folder.claimed())
        check_same_folder(folder.path)
        start = claim.enter_context(contextlib.closing(Start(config, folder)))
        yield Run(config, mesh, folder, start)


class Run:
    def __init__(self, config: Config, mesh: jax.sharding.Mesh, folder: RunFolder, start: Start) -> None:
        check_has_path(config.data)
        asked, config = config, for_devices(config, mesh.size)
        # The run's config.yaml keeps `mesh.data=auto`, so that it resumes on any number of devices.
        self._to_record = asked if asked.mesh.data == "auto" else config
        self._folder, self._start = folder, start
        self._last_good = start.saved.manifest.good_step if start.saved else None
        # Tokenising takes long, so a mistake in the model is found first, unless the data gives the number of steps.
        data = self._open_data(config) if config.epochs else None
        self._steps = config.total_steps or (data.steps if data else 0)
        self._config = config.with_steps(self._steps)
        with failing_together():
            check_steps(start.done, self._steps, config.budget, folder.path)
            if start.saved and start.done == self._steps:
                check_nothing_is_asked(start.saved, self._config, folder.path)
            elif start.saved:
                check_rate_does_not_jump(start.saved, self._config, folder)
            self._trainer = start.open_trainer(self._config, mesh)
        with main_process_first(folder.path):  # Where hosts share the hub's cache, it downloads for all.
            start.open_pretrained(self._config)
        self._data = data or self._open_data(config)
        self._origin = start.origin(self._config, self._data)
        rows = own_rows(self._trainer.abstract_batch)
        with failing_together():
            self._batches = self._data.batches(rows)
            self._validation = Validation(config, self._data, rows)

    def _open_data(self, config: Config) -> Dataset:
        resumed = self._start.saved and self._start.saved.manifest
        with main_process_first(self._folder.path):  # It tokenises for all.
            data = Dataset(config, self._folder, resumed, self._start.parent)
        check_same(data.summary(), "Give every process the same data.path, with the same files in it.")
        return data

    def train(self, *, profile: bool = False, on_step: StepCallback | None = None) -> int:
        """Trains to the last step, from the latest checkpoint. Returns the signal that stopped it, or 0."""
        folder, start = self._folder, self._start
        if start.saved and start.done == self._steps:
            self._report_done(start.saved)
            return 0
        introduce(self._trainer, self._data, start, folder)
        if is_main_process():
            self._prepare_folder()
        callback = GuardedCallback(on_step)
        with caching_programs():
            last, stop = self._loop(profile, callback)
        if callback.error:
            log.warning(f"on_step raised an error: saved step {last['step']}. The same call resumes.")
            raise callback.error
        if stop:
            log.warning(f"{signal.Signals(stop).name}: saved step {last['step']}. The same command resumes.")
            return stop
        for line in self._validation.describe(last, entropy=self._data.entropy):
            log.info(line)
        log.info(f"The config, metrics and checkpoints are in {folder.path}.")
        return 0

    def _report_done(self, saved: SavedStep) -> None:
        """Only once its checkpoint has been read, so that exit status 0 always means a model that can be used."""
        restore_sound(saved, self._trainer)
        if saved.manifest.ruined:
            raise ruined(saved.step)
        if warning := setback(saved.manifest.good_step, saved.step, saved.manifest.loss):
            log.warning(warning)
        if is_main_process():
            remove_unfinished(self._folder.checkpoints)
            self._folder.keep_catalogs(self._data.place.catalogs)
        log.info(f"{self._folder.path} has already done its {saved.step} steps.")
        log.info("Set output_dir to a new folder to start again, and with init_from to go on from this one.")

    def _prepare_folder(self) -> None:
        folder, tokenizer = self._folder, self._data.tokenizer
        folder.describe_run(self._to_record)
        folder.keep_catalogs(self._data.place.catalogs)
        if tokenizer or not self._start.saved:  # A user may have given a run of ready-made tokens its tokenizer.
            folder.keep_files(folder.tokenizer, tokenizer.files if tokenizer else {})
        if not self._start.saved:
            folder.keep_files(folder.model_files, self._start.model_files)
            if folder.metrics.exists():
                log.info(f"There is no checkpoint, so the metrics so far go to {folder.set_metrics_aside()}.")
        self._data.drop_unused_tokens()

    def _loop(self, profile: bool, on_step: GuardedCallback) -> tuple[dict[str, float], int]:
        """Returns the last step's metrics, and the signal that stopped the run early, or 0.

        The host starts a step before it reads the metrics of the one before, so that the devices do not wait for it.
        A step consumes its state, so the host catches up wherever it needs one: to evaluate, to save or to stop.
        """
        config, done, total = self._config, self._start.done, self._steps
        stored = self._start.saved.manifest.kernel_choice if self._start.saved else None
        self._trainer, choice = with_chosen_kernels(self._trainer, stored)  # While the devices' memory is still free.
        with timing_compilation():
            train_step, state = self._start.compile_and_load(self._trainer)
        first_metrics = self._assess_start(state)
        last_stable_step = self._last_stable_step()
        with (
            deferred_signals(on_step) as pending_signal,
            contextlib.closing(self._open_saver(choice)) as saver,
            report_steps(self._folder, done, total, config.batch.size * config.data.seq_len, on_step) as records,
            contextlib.ExitStack() as profiler,
        ):
            steps, metrics = RunningSteps(self._trainer, records, first_metrics, self._origin.tokens), {}
            is_due = is_milestone = False  # After a skipped step, they stay set until there is a sound state to save.
            for step, rows in enumerate(read_ahead(self._batches, done, total), done + 1):
                if profile and step == min(done + _PROFILED[0], total):
                    steps.finish()
                    profiler.enter_context(profiling(self._folder.tensorboard))
                state = steps.start(step, train_step, state, self._trainer.place(rows))
                is_last, stop = step == total, pending_signal()
                is_milestone = is_milestone or config.checkpoint.is_milestone(step) or step == last_stable_step
                is_due = is_due or is_milestone or step % config.checkpoint.every == 0
                evaluates = bool(self._validation) and (is_last or step % config.eval.every == 0)
                ends_profile = profile and step == done + _PROFILED[-1]
                if is_last or stop or is_due or evaluates or ends_profile:
                    score = functools.partial(self._validation.score, self._trainer, state)
                    metrics = steps.finish(score if evaluates else None)
                if ends_profile:
                    profiler.close()
                if is_last or stop or is_due:
                    records.sync()  # A run resumes after its checkpoint, so it would never write those steps again.

                if is_last or stop:
                    self._save_at_end(saver, step, state, rows, bool(steps.skips), is_milestone)
                    return metrics, 0 if is_last else stop
                if is_due and has_overflowed(state):
                    raise diverged(f"at step {step}, so the run stops")
                if is_due and not steps.skips and math.isfinite(loss := self._judge(step, state, rows)):
                    self._save(saver, step, state, loss=loss, is_milestone=is_milestone)
                    is_due = is_milestone = False
                saver.check()
        return metrics, 0

    def _assess_start(self, state: TrainState) -> dict[str, float]:
        """Returns the metrics from before the first step."""
        done = self._start.done
        if done and (self._last_good is None or self._last_good.step != done):
            (rows,) = read_ahead(self._batches, done, done + 1)
            self._judge(done, state, rows)
        if not self._start.is_trained_elsewhere:
            return {}
        scores = self._validation.score(self._trainer, state)
        for line in self._validation.describe(scores, " before training"):
            log.info(line)
        return {f"initial_{name}": loss for name, loss in scores.items() if name.startswith("eval_loss")}

    def _last_stable_step(self) -> int | None:
        """Under `wsd` it is a milestone, from which a longer run can branch."""
        updates = updates_before_decay(self._config)
        if self._config.optimizer.schedule != "wsd" or updates is None:
            return None
        return self._start.done + self._trainer.schedule_start + updates - self._start.updates

    def _open_saver(self, choice: KernelChoice) -> Saver:
        """A milestone stays one whatever `checkpoint.keep_every` becomes. So does the end of a shorter budget."""
        saved, checkpoints = self._start.saved, self._folder.checkpoints
        milestones = [*filter(self._config.checkpoint.is_milestone, saved_steps(checkpoints))]
        if saved:
            milestones += saved.manifest.milestones
            if saved.step == saved.manifest.stored_config().total_steps and not saved.manifest.ruined:
                milestones.append(saved.step)
        return Saver(checkpoints, self._trainer, self._origin, milestones, choice)

    def _save(self, saver: Saver, step: int, state: TrainState, **verdict: Any) -> None:
        saver.save(step, state, self._data.after(step), last_good=self._last_good, **verdict)

    def _save_at_end(
        self, saver: Saver, step: int, state: TrainState, rows: Rows, was_skipped: bool, is_milestone: bool
    ) -> None:
        """Saves any state. A signal leaves no time to compile the evaluation, so resuming judges that one."""
        is_last = step == self._steps
        is_ruined = was_skipped or has_overflowed(state)
        loss = self._judge(step, state, rows) if is_last and not is_ruined else None
        is_ruined = is_ruined or (loss is not None and not math.isfinite(loss))
        self._save(saver, step, state, ruined=is_ruined, loss=loss, is_milestone=is_milestone)
        if is_ruined and is_last:
            raise ruined(step)
        if is_ruined:
            log.warning(ruined(step))

    def _judge(self, step: int, state: TrainState, rows: Rows) -> float:
        """Notes whether a state is good, and returns its loss. A step whose own loss was finite may have ruined it."""
        loss = self._trainer.weighted_loss(state, [as_weighted(rows)])
        self._last_good = latest_good(self._last_good, step, loss)
        if warning := setback(self._last_good, step, loss):
            log.warning(warning)
        return loss
