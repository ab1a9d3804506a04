"""What a run says of itself before it compiles."""

import jax

from jaxmuon.data import describe_ending
from jaxmuon.training.checkpoint.health import ruined
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.monitoring.console import log
from jaxmuon.training.resume import Start
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.train_step import Trainer


def introduce(trainer: Trainer, data: Dataset, start: Start, folder: RunFolder) -> None:
    config, devices = trainer.config, trainer.mesh.devices
    name = config.model.pretrained or config.model.model_type
    name += f" at {config.model.revision}" if config.model.revision else ""
    log.info(f"Model    {name}, {trainer.model.parameter_count:,} parameters, {config.dtype}, {config.optimizer.name}")
    for note in config.model.notes(config.loss):
        log.warning(f"Note     {note}")
    positions = config.model.max_positions()
    if positions and positions < config.data.seq_len:
        log.warning(f"Note     data.seq_len is beyond the model's {positions} positions, so exports will have more.")
    mesh = " ".join(config.mesh.as_overrides())
    log.info(f"Devices  {devices.size} of {jax.device_count()} ({devices.flat[0].device_kind}): {mesh}")
    for description in data.descriptions:
        log.info(f"Data     {description}")
    for warning in data.warnings:
        log.warning(f"Note     {warning}")
    if tokenizer := data.tokenizer:
        ending = "in the model's chat template" if config.data.format == "chat" else describe_ending(tokenizer)
        log.info(f"Tokens   {tokenizer.size:,} kinds, {ending}")
    step_tokens = config.batch.size * config.data.seq_len
    log.info(f"Budget   {data.steps:,} steps of {step_tokens:,} tokens, {data.steps * step_tokens:,} in all")
    if (warmup := config.optimizer.warmup_steps) > data.steps:
        log.warning(f"Note     optimizer.warmup_steps is {warmup}, so the rate never reaches its peak.")
    if parent := start.parent:
        log.info(f"Branch   from step {parent.saved.step} of {parent.folder.path}. {_schedule(trainer, start)}")
    for key, (before, now) in start.changes(config).items():
        if key != "kernels" or None not in (before, now):  # A mapping has lines of its own.
            log.info(
                f"Changed  {key} from {'unset' if before is None else before} to {'unset' if now is None else now}"
            )
    if start.saved and start.saved.manifest.ruined:
        log.warning(ruined(start.done))
    log.info(f"{f'Resuming from step {start.done}' if start.done else 'Starting'} in {folder.path}. Compiling...")


def _schedule(trainer: Trainer, start: Start) -> str:
    behind = start.parent.saved.manifest.updates - trainer.schedule_start if start.parent else 0
    if not behind:
        return (
            f"The learning rate's schedule starts anew, with {trainer.config.optimizer.warmup_steps} steps of warm-up."
        )
    if (left := (trainer.config.total_steps or 0) - behind) <= 0:
        return "Its schedule is unchanged and has ended, so its last rate holds."
    return (
        f"Its schedule is unchanged, and so goes on: it ends at this run's step {left}, and its last rate then holds."
    )
