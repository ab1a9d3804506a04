"""Keeps a schedule that has decayed from rising again when its budget grows."""

import shlex

import numpy as np

from jaxmuon.training.checkpoint.adapters import starting_model
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.checkpoint.storage import saved_steps
from jaxmuon.training.config.specs import StepSpec
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.schedules import build_schedule, updates_before_decay

_LARGEST_RISE = 1.1
_LARGEST_STRETCH = 2  # For a cosine or a line under way, which any longer budget raises somewhat.


def check_rate_does_not_jump(
    saved: CheckpointReader, before: StepSpec, now: StepSpec, folder: RunFolder, *, has_other_changes: bool
) -> None:
    """The error says how to branch instead."""
    old_steps = before.schedule.total_steps or 0
    new_steps = now.schedule.total_steps or 0
    updates = saved.manifest.updates
    scheduled = updates - before.schedule.start
    stable_updates = updates_before_decay(before.optimizer, old_steps)
    if new_steps <= old_steps or stable_updates is None or scheduled <= stable_updates:
        return
    old_rate = _rate_at(updates - 1, before)
    new_rate = _rate_at(updates - 1, now)
    is_stretched = saved.step < old_steps and before.optimizer.schedule != "wsd"
    if new_rate <= old_rate * (_LARGEST_STRETCH if is_stretched else _LARGEST_RISE):
        return

    inherited = scheduled - saved.step  # The schedule's updates before this run's first step.
    stable = [step for step in saved_steps(folder.checkpoints) if inherited + step <= stable_updates]
    step = max(stable, default=saved.step)
    if stable:
        advice = f"Branch from step {step}, before the decay"
        warmup = max(before.optimizer.warmup_steps - inherited - step, 0)
    else:
        advice = "It has no checkpoint from before the decay, as under wsd it would. Branch, and warm up anew"
        warmup = max(before.optimizer.warmup_steps, (new_steps - step) // 10)
    steps = new_steps - step
    if steps == old_steps:  # The branch could take its parent's schedule for its own, and go on with that.
        steps += 1
    words = [f"init_from={folder.checkpoints / str(step)}", f"output_dir={folder.path.resolve()}-longer"]
    words += [f"steps={steps}", f"optimizer.warmup_steps={warmup}"]
    if saved.manifest.config["batch"].get("ramp"):
        words.append("batch.ramp=null")
    if now.batch.is_preference and not now.loss.reference:  # Or it would become the branch's own start.
        start = starting_model(saved, folder)
        words += [f"loss.reference={start[0]}"] if start else []
    if has_other_changes:  # The run's own config lacks those.
        advice += ". In place of its budget, give this command"
    else:
        words = ["jaxmuon", "train", str(folder.config), *words]
    raise ValueError(
        f"The learning rate of {folder.path} has decayed to {old_rate:.2g}, and a budget of {new_steps} steps would "
        f"make it jump to {new_rate:.2g}. {advice}: {shlex.join(words)}"
    )


def _rate_at(count: int, spec: StepSpec) -> float:
    return np.asarray(build_schedule(spec.optimizer, spec.schedule, spec.optimizer.learning_rate)(count)).item()
