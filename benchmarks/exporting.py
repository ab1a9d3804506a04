"""The host memory and the time of `export`, for Llamas that differ tenfold in size.

Each is saved with random weights, on one stage. A fresh process exports it, and the figure is that process's peak
resident memory above what it held once it had imported jaxmuon and started JAX. Output shards are made small, to match
the models. It needs Linux. To measure another version, put it first in PYTHONPATH.
"""

import argparse
import contextlib
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from measuring import print_header, print_row

from jaxmuon.training import export
from jaxmuon.training.checkpoint.save import CheckpointWriter
from jaxmuon.training.cluster.mesh import build_mesh
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.step.train_step import TrainStep


def save(run: Path, layers: int, hidden: int) -> tuple[float, float]:
    """Returns the size in MB of the model, and of its largest weight."""
    model = {"model_type": "llama", "vocab_size": 256, "num_attention_heads": 8, "num_hidden_layers": layers}
    model |= {"hidden_size": hidden, "intermediate_size": 7 * hidden // 2}
    config = load_config({"extends": "glm5-tiny", "model": model, "output_dir": str(run)}, ["mesh.stage=1"])
    train_step, random = TrainStep(step_spec(config), *build_mesh(config.layout)), np.random.default_rng(0)
    shapes = train_step.abstract_state
    state = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), shapes._replace(params={}))
    params = jax.tree.map(lambda x: jax.device_put(random.random(x.shape, np.float32), x.sharding), shapes.params)
    settings = config.model_dump(mode="json")
    with contextlib.closing(CheckpointWriter(run / "checkpoints", train_step.state_spec, settings, keep=1)) as writer:
        writer.save(1, state._replace(params=params), [])
    sizes = [4 * weight.size / 1e6 for weight in jax.tree.leaves(train_step.model.abstract_params)]
    return sum(sizes), max(sizes)


def measure(run: Path, dtype: str, shard_bytes: int) -> tuple[float, float]:
    """Returns the peak in MB above the start, and the seconds."""

    def status_mb(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    jax.devices()
    module = import_module("jaxmuon.training.checkpoint.export")
    with tempfile.TemporaryDirectory(dir=run) as out, mock.patch.object(module, "SHARD_BYTES", shard_bytes):
        before, start = status_mb("VmRSS"), time.perf_counter()
        with contextlib.redirect_stdout(None):
            export(run, out, dtype=dtype)
        return status_mb("VmHWM") - before, time.perf_counter() - start


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--shard-mb", type=int, default=100)
    options = parser.parse_args()
    title = f"Exporting in shards of {options.shard_mb} MB"
    print_header(title, "Layers", "Model, MB", "Largest weight, MB", "dtype", "Peak, MB", "Seconds")
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as run:
            total, largest = in_fresh_process(save, Path(run), layers, options.hidden)
            for dtype in ("float32", "bfloat16"):
                peak, seconds = in_fresh_process(measure, Path(run), dtype, options.shard_mb * 10**6)
                print_row(layers, f"{total:.0f}", f"{largest:.0f}", dtype, f"{peak:.0f}", f"{seconds:.1f}")


if __name__ == "__main__":
    main()
