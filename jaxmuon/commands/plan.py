"""Will a run fit, how long will it take, and which layout would be better? Answered from shapes alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxmuon.io.writing import writing
from jaxmuon.training.cluster.mesh import abstract_mesh, build_mesh, for_devices
from jaxmuon.training.config.files import read_overrides, revised
from jaxmuon.training.config.settings import Config
from jaxmuon.training.kernels.checks import kernel_names
from jaxmuon.training.planning.costs import CostModel, Layout
from jaxmuon.training.planning.layouts import LayoutSearch, Proposal, target_trainer
from jaxmuon.training.planning.limits import target_limit
from jaxmuon.training.planning.memory import (
    bytes_per_device,
    checkpoint_bytes,
    compiled_bytes,
    estimate_peak,
    sharding_advice,
)
from jaxmuon.training.planning.targets import Figures, Target, absent_mesh, described_target, find_target
from jaxmuon.training.step.compiler import ABSENT_GPU_OPTIONS
from jaxmuon.training.step.optimizer import describe_weights
from jaxmuon.training.step.train_step import Trainer, available_kernels

MAX_DEVICES = 2**17
_MFU = 0.4
_PROPOSALS = 3
_UNNAMED = "custom"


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
    proposals = (
        LayoutSearch(config, kind, target_limit(kind).bytes).best(devices, _PROPOSALS) if devices and kind else []
    )
    resolved, mesh_note = _resolve_mesh(config, devices, proposals)
    trainer = planned_trainer(resolved, target, compile, kind)
    plan = _on_any_device(trainer, kind.links.group_size if kind else trainer.mesh.size)
    plan["notes"] = [note for note in (mesh_note, sharding_advice(trainer)) if note]
    if weights:
        plan["weights"] = describe_weights(resolved, trainer.model).splitlines()
    if compile:
        if hlo:
            _check_hlo_path(hlo)
        step = trainer.compile_step(ABSENT_GPU_OPTIONS if target else None).program
        if hlo:
            with writing(hlo):
                hlo.write_text(step.as_text() or "", encoding="utf-8")
        plan["compiled"] = {"platform": trainer.mesh.devices.flat[0].platform} | compiled_bytes(step)
    if kind is None:
        return plan
    peak = estimate_peak(trainer)
    limit = target_limit(kind)
    step_seconds = plan["flops_per_step"] / (_MFU * kind.peak_flops * (devices or plan["devices"]))
    plan |= {
        "target": target,
        "kernels": kernel_names(trainer),
        "estimated_peak_bytes": peak,
        "limit_bytes": limit.bytes,
        "largest_limit_bytes": limit.largest,
        "fits": devices in (None, plan["devices"]) and (plan["compiled"]["total"] if compile else peak) <= limit.bytes,
        "assumed_mfu": _MFU,
        "step_seconds": step_seconds,
        "run_seconds": plan["steps"] and plan["steps"] * step_seconds,
    }
    if devices:
        plan |= {"searched_devices": devices, "layouts": [proposal._asdict() for proposal in proposals]}
    return plan


def planned_trainer(config: Config, target: str | None, compile: bool, kind: Target | None = None) -> Trainer:
    """A trainer for devices that this machine need not have. Their `kind` is by default the known `target`."""
    jax.config.update("jax_platforms", "cpu")
    if target is None:
        mesh = build_mesh(config) if compile else abstract_mesh(config)
        return Trainer(config, mesh, kernels=available_kernels(config, "cpu"))
    mesh = absent_mesh(target, abstract_mesh(config)) if compile else abstract_mesh(config)
    return target_trainer(config, mesh, kind or find_target(target))


def _resolve_mesh(config: Config, devices: int | None, proposals: Sequence[Proposal]) -> tuple[Config, str]:
    """The config's own layout if that takes the `devices`, and else the best that does, with a note."""
    fewest = for_devices(config, abstract_mesh(config).size)
    if devices is None:
        is_auto = config.mesh.data == "auto"
        return fewest, "mesh.data is auto, so this plan is for the fewest devices. Give --devices N." if is_auto else ""
    try:
        own = for_devices(config, devices)
    except ValueError as error:
        problem = str(error)
    else:
        if abstract_mesh(own).size == devices:
            return own, ""
        problem = f"The config's mesh has {abstract_mesh(own).size} devices, and not {devices}."
    if not proposals:
        return fewest, f"{problem} The memory above is that of its own {abstract_mesh(fewest).size}."
    overrides = proposals[0].overrides
    best = revised(config.model_dump(), read_overrides(overrides))
    return best, f"{problem} This plan is for the best layout of {devices}: {' '.join(overrides)}"


def _on_any_device(trainer: Trainer, devices_per_host: int) -> dict[str, Any]:
    config, model, stages = trainer.config, trainer.model, trainer.mesh.shape["stage"]
    tokens = config.batch.size * config.data.seq_len
    return {
        "parameters": model.parameter_count,
        "active_parameters": model.active_parameters,
        "devices": trainer.mesh.size,
        "mesh": config.mesh.model_dump(),
        "microbatches": config.batch.microbatches,
        "idle_fraction": trainer.pipe.idle_fraction,
        "layers_per_stage": [model.chunks[stage::stages] for stage in range(stages)],
        "bytes_per_device": bytes_per_device(trainer),
        "steps": config.total_steps,
        "tokens_per_step": tokens,
        "flops_per_step": tokens * model.flops_per_token,
        "traffic_bytes": CostModel(trainer).traffic(Layout.of(config), config.batch.size, devices_per_host),
        "checkpoint_bytes": checkpoint_bytes(trainer),
    }


def _check_hlo_path(path: Path) -> None:
    """Only an earlier program may be replaced."""
    path.open("a").close()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(b"HloModule")) not in (b"", b"HloModule"):
                raise ValueError(f"--hlo would replace {path}, which is not a compiled program. Give a new name.")
