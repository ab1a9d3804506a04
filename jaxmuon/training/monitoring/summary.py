"""What a run says of itself before it compiles."""

from collections.abc import Iterable
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxmuon.data import BatchSizes, Tokenizer, describe_ending
from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.config.changes import Changes
from jaxmuon.training.config.specs import StepSpec


def log_notes(notes: Iterable[str]) -> None:
    for note in notes:
        log.warning(f"Note     {note}")


def log_model(spec: StepSpec, parameters: int, in_adapters: int = 0) -> None:
    model = spec.model
    name = model.pretrained or model.model_type
    if model.revision:
        name += f" at {model.revision}"
    log.info(f"Model    {name}, {parameters - in_adapters:,} parameters, {spec.dtype}, {spec.optimizer.name}")
    if in_adapters:
        log.info(f"LoRA     rank {spec.lora.rank}, with {in_adapters:,} parameters. All other weights are frozen.")
    log_notes(model.notes(spec.loss))
    positions = model.max_positions()
    if positions and positions < spec.batch.seq_len:
        log_notes([f"data.seq_len is beyond the model's {positions} positions, so exports will have more."])


def log_devices(layout: Layout, mesh: Mesh) -> None:
    settings = " ".join(layout.mesh_settings.as_overrides())
    log.info(f"Devices  {mesh.size} of {jax.device_count()} ({mesh.devices.flat[0].device_kind}): {settings}")


def log_data(sources: Iterable[str], notes: Iterable[str], tokenizer: Tokenizer | None, is_chat: bool) -> None:
    for source in sources:
        log.info(f"Data     {source}")
    log_notes(notes)
    if tokenizer:
        ending = "in the model's chat template" if is_chat else describe_ending(tokenizer)
        log.info(f"Tokens   {tokenizer.size:,} kinds, {ending}")


def log_budget(steps: int, sizes: BatchSizes, seq_len: int, warmup_steps: int) -> None:
    log.info(f"Budget   {steps:,} steps of {sizes.full * seq_len:,} tokens, {sizes.samples(steps) * seq_len:,} in all")
    if sizes.ramp:
        stages = ", ".join(f"{count:,} steps of {size:,}" for size, count in sizes.ramp)
        log.info(f"Ramp     {stages}, and then {sizes.full:,} samples a step")
    if warmup_steps > steps:
        log_notes([f"optimizer.warmup_steps is {warmup_steps}, so the rate never reaches its peak."])


def log_branch(parent: Path, step: int, updates_behind: int, steps: int, warmup_steps: int) -> None:
    """The schedule has so many `updates_behind` it, and is `steps` long."""
    left = steps - updates_behind
    if not updates_behind:
        schedule = f"The learning rate's schedule starts anew, with {warmup_steps} steps of warm-up."
    elif left <= 0:
        schedule = "Its schedule is unchanged and has ended, so its last rate holds."
    else:
        schedule = (
            f"Its schedule is unchanged, and so goes on: it ends at this run's step {left}, and its last rate then "
            "holds."
        )
    log.info(f"Branch   from step {step} of {parent}. {schedule}")


def log_new_optimizer() -> None:
    log_notes(["The branch has other adapters or another kind of loss, so its optimizer starts afresh."])


def log_new_reference() -> None:
    log_notes(["The reference is now init_from's model. To go on with that run's own, name it with loss.reference."])


def log_changes(changes: Changes) -> None:
    for key, values in changes.items():
        if key == "kernels" and None in values:  # A mapping has lines of its own.
            continue
        before, now = ("unset" if value is None else value for value in values)
        log.info(f"Changed  {key} from {before} to {now}")
