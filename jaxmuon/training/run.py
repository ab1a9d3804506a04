"""A training run: checked first, then started or resumed."""

import contextlib
import functools
import math
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from jaxmuon.data import Samples, describe_ending, held_out_batches, read_ahead, shuffled_batches
from jaxmuon.models.hf import PretrainedWeights, companion_files
from jaxmuon.training.agreement import (
    check_same,
    check_same_folder,
    check_same_settings,
    failing_together,
    main_process_first,
)
from jaxmuon.training.checkpoint.manifest import changed_settings, check_data, check_settings, check_storable
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.checkpoint.save import Saver
from jaxmuon.training.checkpoint.storage import check_path, remove_unfinished, saved_steps
from jaxmuon.training.checks import check_kernels, without_failed
from jaxmuon.training.config.files import ConfigSource, load_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.dataset import Dataset
from jaxmuon.training.folder import RunFolder
from jaxmuon.training.health import diverged, has_overflowed, latest_good, ruined, setback
from jaxmuon.training.mesh import build_mesh, devices_for, for_devices, is_main_process, own_rows
from jaxmuon.training.planning.limits import check_fits
from jaxmuon.training.program_cache import caching_programs
from jaxmuon.training.reporting.log import StepCallback, log, logging_to_console
from jaxmuon.training.reporting.records import profiling, report_steps
from jaxmuon.training.running import RunningSteps
from jaxmuon.training.signals import GuardedCallback, deferred_signals
from jaxmuon.training.state import TrainState
from jaxmuon.training.step import Trainer
from jaxmuon.training.weights import pretrained_stacks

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
    settings = load_config(config, overrides)
    with open_run(settings, None if jax.distributed.is_initialized() else 1) as run:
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
        yield Run(config, mesh, folder)


class Run:
    def __init__(self, config: Config, mesh: jax.sharding.Mesh, folder: RunFolder) -> None:
        asked, config = config, for_devices(config, mesh.size)
        self._config, self._folder = config, folder
        # The run's config.yaml keeps `mesh.data=auto`, so that it resumes on any number of devices.
        self._to_record = asked if asked.mesh.data == "auto" else config
        check_same_folder(folder.path)
        steps = saved_steps(folder.checkpoints)
        self._done = max(steps, default=0)
        check_same({"The latest checkpoint": self._done or None}, "Turn off the caches of output_dir's file system.")
        with failing_together():
            self._saved = SavedStep(steps[self._done]) if steps else None
            self._open_model(mesh)
        self._last_good = self._saved.manifest.good_step if self._saved else None
        with main_process_first(folder.path):  # It tokenises for all.
            self._data = Dataset(config, folder, self._saved.manifest if self._saved else None)
        check_same(self._data.summary(), "Give every process the same data.path, with the same files in it.")
        rows = own_rows(self._trainer.abstract_batch)
        with failing_together():
            if self._saved:
                check_data(self._saved.manifest, self._data.identity, folder.path)
            self._batches = shuffled_batches(self._data.training, config.batch.size, config.seed, rows)
            self._held_out = held_out_batches(self._data.held_out, config.batch.size, config.eval.batches, rows)
        self._held_out_tokens = config.data.seq_len * sum(int(np.count_nonzero(x.weights)) for x in self._held_out)

    def _open_model(self, mesh: jax.sharding.Mesh) -> None:
        config, folder, saved = self._config, self._folder, self._saved
        check_storable(config.model)
        if saved:
            check_settings(saved.manifest, saved.step, config, folder.path)
        updates, moments_since = (saved.manifest.updates, saved.manifest.moments_since) if saved else (0, {})
        self._trainer = Trainer(config, mesh, updates, moments_since)
        if saved:
            saved.check_matches(self._trainer)
        check_fits(self._trainer)
        name = None if saved else config.model.pretrained
        self._pretrained = PretrainedWeights(name, config.model) if name else None
        self._model_files = companion_files(name, config.model.revision) if name else {}

    def train(self, *, profile: bool = False, on_step: StepCallback | None = None) -> int:
        """Trains to the last step, from the latest checkpoint. Returns the signal that stopped it, or 0."""
        config, folder = self._config, self._folder
        if self._saved and self._done == config.steps:
            self._report_done(self._saved)
            return 0
        self._introduce()
        if is_main_process():
            self._prepare_folder()
        callback = GuardedCallback(on_step)
        with caching_programs(folder.compiled):
            last, stop = self._loop(profile, callback)
        if callback.error:
            log.warning(f"on_step raised an error: saved step {last['step']}. The same call resumes.")
            raise callback.error
        if stop:
            log.warning(f"{signal.Signals(stop).name}: saved step {last['step']}. The same command resumes.")
            return stop
        if self._held_out:
            log.info(
                f"Held-out loss {last['eval_loss']:.3f} nats over {self._held_out_tokens:,} tokens; token frequencies "
                f"alone give {self._data.entropy:.3f}."
            )
        log.info(f"The config, metrics and checkpoints are in {folder.path}.")
        return 0

    def _report_done(self, saved: SavedStep) -> None:
        """Only once its checkpoint has been read, so that exit status 0 always means a model that can be used."""
        self._restore(saved)
        if saved.manifest.ruined:
            raise ruined(saved.step)
        if warning := setback(saved.manifest.good_step, saved.step, saved.manifest.loss):
            log.warning(warning)
        if is_main_process():
            remove_unfinished(self._folder.checkpoints)
        log.info(f"{self._folder.path} has already done its {saved.step} steps.")
        log.info("Raise steps to go on, or set output_dir to a new folder to start again.")

    def _prepare_folder(self) -> None:
        folder, tokenizer = self._folder, self._data.tokenizer
        folder.describe_run(self._to_record)
        folder.keep_files(folder.tokenizer, tokenizer.files if tokenizer else {})
        if not self._saved:
            folder.keep_files(folder.model_files, self._model_files)
            if folder.metrics.exists():
                log.info(f"There is no checkpoint, so the metrics so far go to {folder.set_metrics_aside()}.")
        self._data.drop_unused_tokens()

    def _check_kernels(self) -> None:
        outcomes = list(check_kernels(self._trainer))
        self._trainer = without_failed(self._trainer, outcomes)
        problems = {outcome.name: outcome.problem for outcome in outcomes if outcome.problem}
        if passed := [name for name in dict.fromkeys(outcome.name for outcome in outcomes) if name not in problems]:
            log.info(f"Kernels  {', '.join(passed)}: each agrees with its reference")
        for name, problem in problems.items():
            log.warning(f"Kernels  {name} {problem}, so its reference runs in its place")

    def _loop(self, profile: bool, on_step: GuardedCallback) -> tuple[dict[str, float], int]:
        """Returns the last step's metrics, and the signal that stopped the run early, or 0.

        The host starts a step before it reads the metrics of the one before, so that the devices do not wait for it.
        A step consumes its state, so the host catches up wherever it needs one: to evaluate, to save or to stop.
        """
        config, done = self._config, self._done
        train_step, state = self._compile_and_start()
        first_metrics = self._assess_start(state)
        with (
            deferred_signals(on_step) as pending_signal,
            contextlib.closing(Saver(self._folder.checkpoints, self._trainer)) as saver,
            report_steps(self._folder, done, config.steps, on_step) as records,
            contextlib.ExitStack() as profiler,
        ):
            steps, metrics, is_due = RunningSteps(self._trainer, records.add, first_metrics), {}, False
            for step, rows in enumerate(read_ahead(self._batches, done, config.steps), done + 1):
                if profile and step == min(done + _PROFILED[0], config.steps):
                    steps.finish()
                    profiler.enter_context(profiling(self._folder.tensorboard))
                state = steps.start(step, train_step, state, self._place(rows))
                is_last, stop = step == config.steps, pending_signal()
                is_due = is_due or step % config.checkpoint.every == 0
                evaluates = bool(self._held_out) and (is_last or step % config.eval.every == 0)
                ends_profile = profile and step == done + _PROFILED[-1]
                if is_last or stop or is_due or evaluates or ends_profile:
                    metrics = steps.finish(functools.partial(self._evaluate, state) if evaluates else None)
                if ends_profile:
                    profiler.close()
                if is_last or stop or is_due:
                    records.sync()  # A run resumes after its checkpoint, so it would never write those steps again.

                if is_last or stop:
                    self._save_at_end(saver, step, state, rows, was_skipped=bool(steps.skips))
                    return metrics, 0 if is_last else stop
                if is_due and has_overflowed(state):
                    raise diverged(f"at step {step}, so the run stops")
                if is_due and not steps.skips and math.isfinite(loss := self._judge(step, state, rows)):
                    saver.save(step, state, self._data.after(step), loss=loss, last_good=self._last_good)
                    is_due = False
                saver.check()
        return metrics, 0

    def _assess_start(self, state: TrainState) -> dict[str, float]:
        """Returns the metrics from before the first step."""
        if self._saved and (self._last_good is None or self._last_good.step != self._done):
            (rows,) = read_ahead(self._batches, self._done, self._done + 1)
            self._judge(self._done, state, rows)
        if not (self._pretrained and self._held_out):
            return {}
        loss = self._evaluate(state)["eval_loss"]
        log.info(f"Held-out loss before training {loss:.3f} nats over {self._held_out_tokens:,} tokens.")
        return {"initial_eval_loss": loss}

    def _save_at_end(self, saver: Saver, step: int, state: TrainState, rows: Samples, was_skipped: bool) -> None:
        """Saves any state. A signal leaves no time to compile the evaluation, so resuming judges that one."""
        is_last = step == self._config.steps
        is_ruined = was_skipped or has_overflowed(state)
        loss = self._judge(step, state, rows) if is_last and not is_ruined else None
        is_ruined = is_ruined or (loss is not None and not math.isfinite(loss))
        saver.save(step, state, self._data.after(step), ruined=is_ruined, loss=loss, last_good=self._last_good)
        if is_ruined and is_last:
            raise ruined(step)
        if is_ruined:
            log.warning(ruined(step))

    def _judge(self, step: int, state: TrainState, rows: Samples) -> float:
        """Notes whether a state is good, and returns its loss. A step whose own loss was finite may have ruined it."""
        size = self._config.batch.size
        loss = self._trainer.weighted_loss(state, [(self._place(rows), np.full(size, 1 / size))])
        self._last_good = latest_good(self._last_good, step, loss)
        if warning := setback(self._last_good, step, loss):
            log.warning(warning)
        return loss

    def _restore(self, saved: SavedStep) -> TrainState:
        state = saved.restore(self._trainer)
        if has_overflowed(state):
            raise ruined(saved.step)
        return state

    def _compile_and_start(self) -> tuple[jax.stages.Compiled, TrainState]:
        """The compiled step, and the state that it starts from."""
        self._check_kernels()  # While the devices' memory is still free.
        trainer = self._trainer
        if self._saved:
            state = self._restore(self._saved)
        elif self._pretrained:
            state = trainer.start(*pretrained_stacks(trainer.pipe, self._pretrained))
        else:
            with ThreadPoolExecutor(1) as pool:  # For the first third of its work, the compiler uses only one core.
                compiling = pool.submit(trainer.lower_step().compile, trainer.compiler_options)
                init = trainer.compile_init()
                return compiling.result(), init()
        return trainer.compile_step(), state

    def _evaluate(self, state: TrainState) -> dict[str, float]:
        batches = ((self._place(samples), weights) for samples, weights in self._held_out)
        return {"eval_loss": self._trainer.weighted_loss(state, batches), "eval_tokens": self._held_out_tokens}

    def _place(self, rows: Samples) -> jax.Array:
        batch = self._trainer.abstract_batch
        return jax.make_array_from_process_local_data(batch.sharding, rows, batch.shape)

    def _introduce(self) -> None:
        config, devices = self._config, self._trainer.mesh.devices
        count = self._trainer.model.parameter_count
        name = config.model.pretrained or config.model.model_type
        name += f" at {config.model.revision}" if config.model.revision else ""
        log.info(f"Model    {name}, {count:,} parameters, {config.dtype}, {config.optimizer.name}")
        for note in config.model.notes(config.loss):
            log.warning(f"Note     {note}")
        mesh = " ".join(config.mesh.as_overrides())
        log.info(f"Devices  {devices.size} of {jax.device_count()} ({devices.flat[0].device_kind}): {mesh}")
        for description in self._data.descriptions:
            log.info(f"Data     {description}")
        if tokenizer := self._data.tokenizer:
            log.info(f"Tokens   {tokenizer.size:,} kinds, {describe_ending(tokenizer)}")
        for key, (before, now) in (changed_settings(self._saved.manifest, config) if self._saved else {}).items():
            log.info(
                f"Changed  {key} from {'unset' if before is None else before} to {'unset' if now is None else now}"
            )
        if self._saved and self._saved.manifest.ruined:
            log.warning(ruined(self._done))
        start = f"Resuming from step {self._done}" if self._done else "Starting"
        log.info(f"{start} in {self._folder.path}. Compiling...")
