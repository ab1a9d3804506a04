"""A training run: checked first, then started or resumed."""

import contextlib
import functools
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxmuon.data import Samples, describe_ending, evenly_spaced_batches, read_ahead, shuffled_batches
from jaxmuon.models.hf import PretrainedWeights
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
from jaxmuon.training.checkpoint.storage import saved_steps
from jaxmuon.training.checks import check_kernels, without_failed
from jaxmuon.training.config.files import ConfigSource, load_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.dataset import Dataset
from jaxmuon.training.folder import RunFolder
from jaxmuon.training.mesh import build_mesh, devices_for, for_devices, is_main_process, own_rows
from jaxmuon.training.planning.limits import check_fits
from jaxmuon.training.reporting.log import StepCallback, log, logging_to_console
from jaxmuon.training.reporting.records import report_steps
from jaxmuon.training.running import RunningSteps, diverged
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
        with main_process_first(folder.path):  # It tokenises for all.
            self._data = Dataset(config, folder, self._saved.manifest if self._saved else None)
        check_same(self._data.summary(), "Give every process the same data.path, with the same files in it.")
        rows = own_rows(self._trainer.abstract_batch)
        with failing_together():
            if self._saved:
                check_data(self._saved.manifest, self._data.identity, folder.path)
            self._batches = shuffled_batches(self._data.training, config.batch.size, config.seed, rows)
            self._held_out = evenly_spaced_batches(self._data.held_out, config.batch.size, config.eval.batches, rows)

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

    def train(self, *, profile: bool = False, on_step: StepCallback | None = None) -> int:
        """Trains to the last step, from the latest checkpoint. Returns the signal that stopped it, or 0."""
        config, folder = self._config, self._folder
        if self._done == config.steps:
            log.info(f"{folder.path} has already done its {config.steps} steps.")
            log.info("Raise steps to go on, or set output_dir to a new folder to start again.")
            return 0
        self._introduce()
        if is_main_process():
            folder.describe_run(self._to_record, self._data.tokenizer.files if self._data.tokenizer else {})
            if not self._done and folder.metrics.exists():
                log.info(f"There is no checkpoint, so the metrics so far go to {folder.set_metrics_aside()}.")
            self._data.drop_unused_tokens()
        callback = GuardedCallback(on_step)
        # On the CPU only process 0 ever finds its programs in a cache, and on jax 0.12 one that it loads can deadlock
        # with the one that the others compile.
        is_cpu_cluster = jax.process_count() > 1 and jax.default_backend() == "cpu"
        with _caching_nothing() if is_cpu_cluster else _caching_programs(folder.compiled):
            last, stop = self._loop(profile, callback)
        if callback.error:
            log.warning(f"on_step raised an error: saved step {last['step']}. The same call resumes.")
            raise callback.error
        if stop:
            log.warning(f"{signal.Signals(stop).name}: saved step {last['step']}. The same command resumes.")
            return stop
        if self._held_out:
            log.info(
                f"Held-out loss {last['eval_loss']:.3f} nats; token frequencies alone give {self._data.entropy:.3f}."
            )
        log.info(f"The config, metrics and checkpoints are in {folder.path}.")
        return 0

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
        config, done, before = self._config, self._done, {}
        train_step, state = self._compile_and_start()
        if self._pretrained and self._held_out:
            before["initial_eval_loss"] = self._held_out_loss(state)
            log.info(f"Held-out loss before training {before['initial_eval_loss']:.3f} nats.")
        with (
            deferred_signals(on_step) as pending_signal,
            contextlib.closing(Saver(self._folder.checkpoints, self._trainer)) as saver,
            report_steps(self._folder, done, config.steps, on_step) as records,
            contextlib.ExitStack() as profiler,
        ):
            steps, metrics, is_due = RunningSteps(self._trainer, records.add, before), {}, False
            for step, rows in enumerate(read_ahead(self._batches, done, config.steps), done + 1):
                if profile and step == min(done + _PROFILED[0], config.steps):
                    steps.finish()
                    profiler.enter_context(jax.profiler.trace(self._folder.tensorboard))
                state = steps.start(step, train_step, state, self._place(rows))
                is_last, stop = step == config.steps, pending_signal()
                is_due = is_due or step % config.checkpoint.every == 0
                evaluates = bool(self._held_out) and (is_last or step % config.eval.every == 0)
                ends_profile = profile and step == done + _PROFILED[-1]
                if is_last or stop or is_due or evaluates or ends_profile:
                    metrics = steps.finish(functools.partial(self._held_out_loss, state) if evaluates else None)
                if ends_profile:
                    profiler.close()
                if is_last or stop or is_due:
                    records.sync()  # A run resumes after its checkpoint, so it would never write those steps again.

                if is_last:
                    is_good = not steps.skips and self._is_sound(state, rows)
                    saver.save(step, state, self._data.after(step), drop_old=is_good)
                    if not is_good:
                        raise diverged(f"at the last step, so checkpoint {step} may be ruined")
                elif stop:
                    saver.save(step, state, self._data.after(step), drop_old=not steps.skips)
                    return metrics, stop
                elif is_due and not steps.skips and self._is_sound(state, rows):
                    saver.save(step, state, self._data.after(step), drop_old=True)
                    is_due = False
                saver.check()
        return metrics, 0

    def _is_sound(self, state: TrainState, rows: Samples) -> bool:
        """A finite step may still ruin the weights, which must not then push out the checkpoints from before it."""
        return bool(np.isfinite(self._trainer.evaluate(state, self._place(rows))))

    def _compile_and_start(self) -> tuple[jax.stages.Compiled, TrainState]:
        """The compiled step, and the state that it starts from."""
        self._check_kernels()  # While the devices' memory is still free.
        trainer = self._trainer
        if self._saved:
            state = self._saved.restore(trainer)
        elif self._pretrained:
            state = trainer.start(*pretrained_stacks(trainer.pipe, self._pretrained))
        else:
            with ThreadPoolExecutor(1) as pool:  # For the first third of its work, the compiler uses only one core.
                compiling = pool.submit(trainer.lower_step().compile, trainer.compiler_options)
                init = trainer.compile_init()
                return compiling.result(), init()
        return trainer.compile_step(), state

    def _held_out_loss(self, state: TrainState) -> float:
        return float(np.mean([float(self._trainer.evaluate(state, self._place(rows))) for rows in self._held_out]))

    def _place(self, rows: Samples) -> jax.Array:
        batch = self._trainer.abstract_batch
        return jax.make_array_from_process_local_data(batch.sharding, rows, batch.shape)

    def _introduce(self) -> None:
        config, devices = self._config, self._trainer.mesh.devices
        count = self._trainer.model.parameter_count
        name = config.model.pretrained or config.model.model_type
        log.info(f"Model    {name}, {count:,} parameters, {config.dtype}, {config.optimizer.name}")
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
        start = f"Resuming from step {self._done}" if self._done else "Starting"
        log.info(f"{start} in {self._folder.path}. Compiling...")


@contextlib.contextmanager
def _caching_nothing() -> Iterator[None]:
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def _caching_programs(folder: Path) -> Iterator[None]:
    """Unless the user has a cache of their own. Whatever else the process compiles later stays out of this one."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    compilation_cache.set_cache_dir(str(folder.absolute()))
    compilation_cache.reset_cache()  # JAX may have compiled already, and so have settled on having none.
    try:
        yield
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
