"""A training run: checked first, then started or resumed."""

import contextlib
import hashlib
import math
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np

from jaxmuon.data.batches import Batch, shuffled_batches, split_samples, spread_batches
from jaxmuon.data.text import Bytes, byte_entropy, read_standard_library, read_text
from jaxmuon.training.checkpoints import Checkpoints
from jaxmuon.training.config import Config, DataConfig
from jaxmuon.training.config_files import is_saved_config, save_config
from jaxmuon.training.mesh import build_mesh, own_rows
from jaxmuon.training.planning import check_fits
from jaxmuon.training.reporting import is_leader, report_steps
from jaxmuon.training.step import Trainer, TrainState


class Run:
    """Making one raises `ValueError` for any mistake in the config or the data, before anything compiles."""

    def __init__(self, config: Config, processes: int = 1) -> None:
        self._text = _read(config.data)
        self._mesh = build_mesh(config, processes)
        stages = config.mesh.model_copy(update={"stage": self._mesh.shape["stage"]})
        self._config = config = config.model_copy(update={"mesh": stages})
        self._trainer = Trainer(config, self._mesh)
        check_fits(self._trainer)
        rows = own_rows(self._trainer.abstract_batch)
        training, held_out = split_samples(self._text, config.data.seq_len, config.data.held_out)
        self._batches = shuffled_batches(training, config.batch.size, config.seed, rows)
        self._held_out = spread_batches(held_out, config.batch.size, config.eval.batches, rows)
        self._folder = Path(os.path.expanduser(config.output_dir))
        _check_replaceable(self._folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"output_dir is {self._folder}: {error.strerror}. Set it to a new folder.") from None
        digest = hashlib.sha256(self._text.data).hexdigest()
        self._checkpoints = Checkpoints(self._folder / "checkpoints", config, self._trainer, digest)

    def train(self) -> None:
        """Trains to the last step, from the latest checkpoint if there is one."""
        with contextlib.closing(self._checkpoints), contextlib.redirect_stdout(sys.stdout if is_leader() else None):
            if self._checkpoints.step == self._config.steps:
                print(f"{self._folder} has already done its {self._config.steps} steps.")
                print("Raise steps to go on, or set output_dir to a new folder to start again.")
                return
            self._introduce()
            if is_leader():
                save_config(self._config, self._folder / "config.yaml")
            loss = self._loop(self._checkpoints.restore() if self._checkpoints.step else self._trainer.init())
            if self._held_out:
                print(f"Held-out loss {loss:.3f} nats; byte frequencies alone give {byte_entropy(self._text):.3f}.")
            print(f"The config, metrics and checkpoints are in {self._folder}.")

    def _loop(self, state: TrainState) -> float:
        config, done = self._config, self._checkpoints.step
        batch = self._place(self._batches[done])
        train_step = self._trainer.compile_step()
        eval_loss = math.nan
        with report_steps(self._folder / "metrics.jsonl", done, config.steps) as report:
            for step in range(done + 1, config.steps + 1):
                started = time.perf_counter()
                state, results = train_step(state, batch)
                batch = self._place(self._batches[step])  # While the devices work.
                metrics = {"step": step} | {name: float(value) for name, value in jax.device_get(results).items()}
                metrics["tokens_per_second"] = config.batch.size * config.data.seq_len / (time.perf_counter() - started)
                is_last = step == config.steps
                if self._held_out and (is_last or step % config.eval.every == 0):
                    metrics["eval_loss"] = eval_loss = self._held_out_loss(state)
                self._check_finite(metrics)
                report(metrics)
                if is_last or step % config.checkpoint.every == 0:
                    self._checkpoints.save(step, state)
        return eval_loss

    def _held_out_loss(self, state: TrainState) -> float:
        return float(np.mean([float(self._trainer.evaluate(state, self._place(rows))) for rows in self._held_out]))

    def _place(self, rows: Batch) -> jax.Array:
        batch = self._trainer.abstract_batch
        return jax.make_array_from_process_local_data(batch.sharding, rows, batch.shape)

    def _check_finite(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise FloatingPointError(
                    f"{name} is {value} at step {metrics['step']}, so the run stops without saving that step. "
                    "A lower optimizer.learning_rate may help."
                )

    def _introduce(self) -> None:
        config, devices = self._config, self._mesh.devices
        count = sum(leaf.size for leaf in jax.tree.leaves(self._trainer.pipe.abstract_params()))
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        source = config.data.path or f"Python {version}'s standard library sources, as data.path is not set"
        print(f"Model    GLM-5, {count:,} parameters, {config.dtype}, {config.optimizer.name}")
        mesh = " ".join(f"mesh.{axis}={size}" for axis, size in config.mesh)
        print(f"Devices  {devices.size} of {jax.device_count()} ({devices.flat[0].device_kind}): {mesh}")
        print(f"Text     {len(self._text):,} bytes of {source}")
        start = f"Resuming from step {self._checkpoints.step}" if self._checkpoints.step else "Starting"
        print(f"{start} in {self._folder}. Compiling...", flush=True)


def _check_replaceable(folder: Path) -> None:
    if is_saved_config(folder / "config.yaml"):
        return
    for path in (folder / "config.yaml", folder / "metrics.jsonl"):
        if path.exists():
            raise ValueError(f"output_dir holds {path}, which the run would overwrite. Set output_dir to a new folder.")


def _read(data: DataConfig) -> Bytes:
    try:
        text = read_standard_library() if data.path is None else read_text(Path(os.path.expanduser(data.path)))
    except (ValueError, OSError) as error:
        raise ValueError(
            f"data.path: {error} Name a UTF-8 text file, or set data.path=null for Python's standard library."
        ) from None
    if len(text) <= 2 * data.seq_len:
        shorter = f", or set data.seq_len to {(len(text) - 1) // 2}" if len(text) > 4 else ""
        raise ValueError(
            f"data.path has {len(text)} bytes, but one sample to train on and one to hold out need "
            f"{2 * data.seq_len + 1}. Name a longer text{shorter}."
        )
    return text
