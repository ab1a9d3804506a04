"""`jaxmuon check`: the results and time of every kernel, then a small step on a mesh against one device's."""

import contextlib
import functools
import math
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pydantic
from jax.sharding import Mesh

from jaxmuon.commands.errors import checking
from jaxmuon.commands.processes import joining, load_config_together
from jaxmuon.data import pack_text, stack
from jaxmuon.io.console import show
from jaxmuon.models.family import family_of
from jaxmuon.training.cluster.launch import load_together
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.cluster.mesh import build_mesh, devices_for, is_main_process, one_device_mesh
from jaxmuon.training.cluster.sync import check_same_settings, raise_on_all_hosts
from jaxmuon.training.config.files import read_settings, revised, validated
from jaxmuon.training.config.settings import Config, MeshConfig, PipelineConfig
from jaxmuon.training.config.specs import step_spec
from jaxmuon.training.kernels.checks import Outcome
from jaxmuon.training.kernels.choice import Chooser, goes_by_time
from jaxmuon.training.step.train_step import TrainStep

# For the loss, the gradient's norm, and the loss after the update. In bfloat16, rounding reroutes some tokens.
STEP_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.03, "float8": 0.1}
# With no config, the full-size recipe's architecture on one device. `_small_config` gives it sizes.
_RECIPE = "glm5-744b-muon"
_DENSE_RECIPE = "llama-1b"  # It uses the kernels that the other does not.
_ONE_DEVICE = (
    "mesh={stage: 1, data: 1, context: 1, tensor: 1, expert: 1}",
    "pipeline={chunks_per_stage: 1, recompute: selective}",
    "loss.mtp_depths=1",
)
_FEWEST_LAYERS = 2


class _Layout(pydantic.BaseModel):
    """The part of a config that a small model's sizes must suit."""

    model: dict[str, Any]
    mesh: MeshConfig
    pipeline: PipelineConfig


def run(arguments: Namespace) -> None:
    name = arguments.config
    overrides = arguments.overrides
    if name and "=" in name and not os.path.isfile(name):  # It is the first override.
        overrides = [name, *overrides]
        name = None
    with checking():
        if name:
            config, processes = load_config_together(name, overrides, arguments)
        else:
            load = functools.partial(machine_config, overrides)
            config, processes = load_together(load, lambda: load().layout, joining(arguments))
        train_steps = start_check(config, processes, at_own_shapes=bool(name))
    if not self_test(*train_steps, at_own_shapes=bool(name)):
        sys.exit(1)


def machine_config(overrides: Sequence[str]) -> Config:
    """Any mesh that the overrides ask for, with a model that divides among it. It does not start JAX."""
    return _small_config(read_settings(_RECIPE, [*_ONE_DEVICE, *overrides]), unit=16)


def start_check(config: Config, processes: int | None, *, at_own_shapes: bool) -> tuple[TrainStep, TrainStep]:
    """Starts JAX, and returns the steps to check on its devices."""
    count = len(devices_for(config.layout, processes))
    check_same_settings(config.model_dump(mode="json"))
    with raise_on_all_hosts():
        if config.mesh.data == "auto" and not at_own_shapes:  # The batch is ours, and must suit any replicas.
            config = revised(config.model_dump(), {"batch": {"size": config.batch.size * count}})
        return steps_to_check(config, *build_mesh(config.layout, processes), at_own_shapes=at_own_shapes)


def steps_to_check(config: Config, layout: Layout, mesh: Mesh, *, at_own_shapes: bool) -> tuple[TrainStep, TrainStep]:
    """One for its kernels alone, and a small one whose step is run too.

    Unless `at_own_shapes`, the config gives only the layout, and the first is a small model of the other kind.
    """
    settings = config.model_dump() | {"mesh": layout.mesh_settings.model_dump()}
    unit = 16 if jax.default_backend() == "cpu" else 128  # Kernels for accelerators have tiles of 128.
    small = _small_config(settings, unit)
    if not at_own_shapes:
        config = _small_config(settings | {"model": read_settings(_DENSE_RECIPE, [])["model"]}, unit)

    def step_of(own: Config) -> TrainStep:
        return TrainStep(step_spec(own), layout._replace(microbatches=own.batch.microbatches), mesh)

    return step_of(config), step_of(small)


def self_test(first: TrainStep, small: TrainStep, *, at_own_shapes: bool) -> bool:
    """Prints each row of the table as it comes, and returns whether all passed."""
    mesh = small.mesh
    problems = []

    def report(outcome: Outcome) -> None:
        problems.append(outcome.problem)
        _print_outcome(outcome)

    with contextlib.nullcontext() if is_main_process() else contextlib.redirect_stdout(None):
        kind = mesh.devices.flat[0].device_kind
        show(f"{mesh.size} of {jax.device_count()} devices ({kind}), {small.spec.dtype}, jax {jax.__version__}\n")
        _print_row("Op", "Kernel", "Shapes", ["Forward", "Backward", "Kernel ms", "XLA ms"], "Result")
        chooser = Chooser(first, "by time" if goes_by_time(first) else "timed", report)
        chooser.choose()
        # By time, shapes as small as these would leave the step without the kernels that it is there to test.
        kernels = Chooser(small, "timed", report).choose()
        report(_check_step(small.with_kernels(kernels)))
        choices = chooser.describe()
        if choices and at_own_shapes:
            show("\n  ".join(["\nA run would take", *choices]))
    return not any(problems)


def _small_config(settings: dict[str, Any], unit: int) -> Config:
    """The same architecture and layout, with widths that are small multiples of `unit`. Nothing is frozen."""
    layout = validated(_Layout, settings)
    mesh = layout.mesh
    stages = 1 if mesh.stage == "auto" else mesh.stage
    layers = max(stages * layout.pipeline.chunks_per_stage, _FEWEST_LAYERS)
    model = family_of(layout.model).small_sizes(unit, mesh.tensor, mesh.expert)
    microbatches = 2
    changes = {
        "model": model | {"pretrained": None, "num_hidden_layers": layers},
        "data": {"seq_len": math.lcm(8 * unit, mesh.context * mesh.tensor)},
        "batch": {"size": microbatches * mesh.replicas, "microbatches": microbatches},
        "optimizer": {"learning_rate": 3e-3, "warmup_steps": 0, "lr_ratio": {}, "frozen": {}},
        "lora": {"targets": None},
    }
    return revised(settings, changes)


def _check_step(train_step: TrainStep) -> Outcome:
    spec = train_step.spec
    plain = Layout(microbatches=spec.batch.size, schedule=train_step.layout.schedule)
    got = _two_steps(train_step)
    expected = _two_steps(TrainStep(spec._replace(kernels="xla"), plain, one_device_mesh()))
    loss, norm, next_loss = np.nan_to_num(np.abs(got / expected - 1), nan=np.inf).tolist()
    errors = (max(loss, next_loss), norm)
    limit = STEP_TOLERANCES[spec.dtype]
    problem = f"differs from one device's by {max(errors):.1e}, where rounding explains {limit:.0e}"
    shapes = " ".join(override.removeprefix("mesh.") for override in train_step.layout.mesh_settings.as_overrides())
    return Outcome("a small step", "", shapes, errors, problem if max(errors) > limit else "")


def _two_steps(train_step: TrainStep) -> np.ndarray:
    """The loss and the gradient's norm on a batch, and its loss again after the update."""
    spec = train_step.spec
    seq_len = spec.batch.seq_len
    samples = np.random.default_rng(0).integers(spec.model.vocab_size, size=(spec.batch.size, seq_len + 1))
    own = samples[train_step.own_rows()].astype(np.int32)
    in_two = [pack_text(np.split(sample, [seq_len // 3]), seq_len) for sample in own]
    rows = stack(in_two)
    if spec.batch.is_preference:
        rows = rows._replace(reference=np.zeros_like(rows.weights))
    tokens = train_step.shard_batch(rows if spec.batch.has_documents else own)
    state, first = train_step.step(train_step.init(), tokens)
    _, second = train_step.step(state, tokens)
    return np.array([first["loss"], first["grad_norm"], second["loss"]])


def _print_outcome(outcome: Outcome) -> None:
    errors = [f"{error:.1e}" for error in outcome.errors]
    errors += [""] * (2 - len(errors))
    times = [f"{1e3 * seconds:.3f}" for seconds in outcome.seconds] or ["", ""]
    result = f"FAILED: it {outcome.problem}" if outcome.problem else "ok"
    _print_row(outcome.op, outcome.name, outcome.shapes, errors + times, result)


def _print_row(op: str, kernel: str, shapes: str, figures: list[str], result: str) -> None:
    show(f"{op:<18}  {kernel:<24}  {shapes:<34} {' '.join(f'{figure:>9}' for figure in figures)}  {result}")
