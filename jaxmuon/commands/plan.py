"""Will a run fit, how long will it take, and which layout would be better? Answered from shapes alone."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxmuon.commands.errors import checking
from jaxmuon.io.console import show
from jaxmuon.io.writing import writing
from jaxmuon.training.cluster.devices import start_devices
from jaxmuon.training.cluster.hardware import Target
from jaxmuon.training.cluster.layout import Layout, resolve_layout
from jaxmuon.training.cluster.mesh import abstract_mesh, mesh_for
from jaxmuon.training.config.files import load_config, revised
from jaxmuon.training.config.settings import Config, LayoutSettings
from jaxmuon.training.config.specs import StepSpec, step_spec
from jaxmuon.training.kernels.checks import kernel_names
from jaxmuon.training.planning.costs import CostModel
from jaxmuon.training.planning.layouts import LayoutSearch, Proposal, target_step
from jaxmuon.training.planning.limits import target_limit
from jaxmuon.training.planning.memory import (
    bytes_per_device,
    checkpoint_bytes,
    compiled_bytes,
    estimate_peak,
    sharding_advice,
)
from jaxmuon.training.planning.report import describe_plan
from jaxmuon.training.planning.targets import Figures, absent_mesh, described_target, find_target
from jaxmuon.training.step.compiler import ABSENT_GPU_OPTIONS
from jaxmuon.training.step.optimizer import describe_weights
from jaxmuon.training.step.train_step import TrainStep, available_kernels

MAX_DEVICES = 2**17
_MFU = 0.4
_PROPOSALS = 3
_UNNAMED = "custom"


def run(arguments: Namespace) -> None:
    with checking():
        plan = plan_run(
            load_config(arguments.config, arguments.overrides),
            arguments.target,
            figures=Figures(*(getattr(arguments, name) for name in Figures._fields)),
            devices=arguments.devices,
            compile=arguments.compile or bool(arguments.hlo),
            hlo=arguments.hlo,
            weights=arguments.weights,
        )
    show(json.dumps(plan) if arguments.json else describe_plan(plan))


def plan_run(
    config: Config,
    target: str | None = None,
    *,
    figures: Figures | None = None,
    devices: int | None = None,
    compile: bool = False,
    hlo: Path | None = None,
    weights: bool = False,
) -> dict[str, Any]:
    """What `jaxmuon plan --json` prints. It leaves any accelerator alone, so call it before JAX is used."""
    if devices is not None and not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"--devices is {devices}, but must be from 1 to {MAX_DEVICES:,}.")
    figures = figures or Figures()
    if figures.are_given:
        target = target or _UNNAMED
    if devices and not target:
        raise ValueError("--devices needs to know their memory. Give their kind too, as in --target h100.")
    kind = described_target(target, figures, needs_links=bool(devices)) if target else None
    spec = step_spec(config)
    proposals = []
    if devices and kind:
        asked = config.model_dump(include={"batch", "mesh", "pipeline"})
        proposals = LayoutSearch(spec, asked, kind, target_limit(kind).bytes).best(devices, _PROPOSALS)
    layout, batch_size, mesh_note = _choose_layout(config.layout, devices, proposals)
    if batch_size != config.batch.size:  # A budget in tokens then takes other steps.
        spec = step_spec(revised(config.model_dump(), layout.as_settings(batch_size)))
    train_step = planned_step(spec, layout, target, compile, kind)
    plan = _on_any_device(train_step, kind.links.group_size if kind else train_step.mesh.size)
    plan["notes"] = [note for note in (mesh_note, sharding_advice(train_step)) if note]
    if weights:
        plan["weights"] = describe_weights(spec, train_step.model).splitlines()
    if compile:
        if hlo:
            _check_hlo_path(hlo)
        step = train_step.compile_step(ABSENT_GPU_OPTIONS if target else None).program
        if hlo:
            with writing(hlo):
                hlo.write_text(step.as_text() or "", encoding="utf-8")
        plan["compiled"] = {"platform": train_step.mesh.devices.flat[0].platform} | compiled_bytes(step)
    if kind is None:
        return plan
    peak = estimate_peak(train_step)
    limit = target_limit(kind)
    step_seconds = plan["flops_per_step"] / (_MFU * kind.peak_flops * (devices or plan["devices"]))
    plan |= {
        "target": target,
        "kernels": kernel_names(train_step),
        "estimated_peak_bytes": peak,
        "limit_bytes": limit.bytes,
        "largest_limit_bytes": limit.largest,
        "fits": devices in (None, plan["devices"]) and (plan["compiled"]["total"] if compile else peak) <= limit.bytes,
        "assumed_mfu": _MFU,
        "step_seconds": step_seconds,
        "run_seconds": plan["steps"] and plan["steps"] * step_seconds,
    }
    if devices:
        plan |= {"searched_devices": devices, "layouts": list(map(_as_json, proposals))}
    return plan


def planned_step(
    spec: StepSpec, layout: Layout, target: str | None, compile: bool, kind: Target | None = None
) -> TrainStep:
    """A step for devices that this machine need not have. Their `kind` is by default the known `target`."""
    jax.config.update("jax_platforms", "cpu")
    mesh = abstract_mesh(layout)
    if target is None:
        own = mesh_for(layout, start_devices(layout.devices)) if compile else mesh
        return TrainStep(spec, layout, own, kernels=available_kernels(spec.kernels, "cpu"))
    return target_step(spec, layout, absent_mesh(target, mesh) if compile else mesh, kind or find_target(target))


def _choose_layout(
    asked: LayoutSettings, devices: int | None, proposals: Sequence[Proposal]
) -> tuple[Layout, int, str]:
    """The config's own if that takes the `devices`, and else the best that does. Then its batch size, and a note."""
    size = asked.batch.size
    fewest = resolve_layout(asked, Layout.smallest(asked).devices)
    if devices is None:
        note = "mesh.data is auto, so this plan is for the fewest devices. Give --devices N."
        return fewest, size, note if asked.mesh.data == "auto" else ""
    try:
        own = resolve_layout(asked, devices)
    except ValueError as error:
        problem = str(error)
    else:
        if own.devices == devices:
            return own, size, ""
        problem = f"The config's mesh has {own.devices} devices, and not {devices}."
    if not proposals:
        return fewest, size, f"{problem} The memory above is that of its own {fewest.devices}."
    best = proposals[0]
    note = f"{problem} This plan is for the best layout of {devices}: {' '.join(best.overrides)}"
    return best.layout, best.batch_size, note


def _as_json(proposal: Proposal) -> dict[str, Any]:
    return {key: value for key, value in proposal._asdict().items() if key not in ("layout", "batch_size")}


def _on_any_device(train_step: TrainStep, devices_per_host: int) -> dict[str, Any]:
    model = train_step.model
    layout = train_step.layout
    batch = train_step.spec.batch
    return {
        "parameters": model.parameter_count,
        "active_parameters": model.active_parameters,
        "devices": layout.devices,
        "mesh": layout.mesh_settings.model_dump(),
        "microbatches": layout.microbatches,
        "idle_fraction": train_step.pipe.idle_fraction,
        "layers_per_stage": [model.chunks[stage :: layout.stage] for stage in range(layout.stage)],
        "bytes_per_device": bytes_per_device(train_step),
        "steps": train_step.spec.schedule.total_steps,
        "tokens_per_step": batch.tokens,
        "flops_per_step": batch.tokens * model.flops_per_token,
        "traffic_bytes": CostModel(train_step).traffic(layout, batch.size, devices_per_host),
        "checkpoint_bytes": checkpoint_bytes(train_step),
    }


def _check_hlo_path(path: Path) -> None:
    """Only an earlier program may be replaced."""
    path.open("a").close()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(b"HloModule")) not in (b"", b"HloModule"):
                raise ValueError(f"--hlo would replace {path}, which is not a compiled program. Give a new name.")
