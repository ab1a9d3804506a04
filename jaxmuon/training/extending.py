"""Keeps a finished run finished, and a schedule that has decayed from rising again."""

import shlex
from pathlib import Path

import numpy as np

from jaxmuon.training.checkpoint.manifest import NEW_FOLDER, changed_settings
from jaxmuon.training.checkpoint.restore import SavedStep
from jaxmuon.training.checkpoint.storage import saved_steps
from jaxmuon.training.config.settings import Config
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.schedules import build_schedule, updates_before_decay

# These say where the same run lies and how it is computed. Its data is compared by the tokens.
_SAME_RESULT = (
    *("output_dir", "init_from", "kernels", "mesh.", "pipeline.", "batch.microbatches", "checkpoint."),
    *("model.pretrained", "model.revision", "data.path", "data.tokenizer", "data.max_dropped_fraction"),
)
_LARGEST_RISE = 1.1
_LARGEST_STRETCH = 2  # For a cosine or a line under way, which any longer budget raises somewhat.


def check_nothing_is_asked(saved: SavedStep, config: Config, folder: Path) -> None:
    """For a run that has done its steps, and so would apply no other setting."""
    changed = {
        key: x for key, x in changed_settings(saved.manifest, config).items() if not key.startswith(_SAME_RESULT)
    }
    if changed:
        differences = ", ".join(f"{key} is {now} and was {before}" for key, (before, now) in changed.items())
        raise ValueError(
            f"{folder} has done its {saved.step} steps with other settings: {differences}. Undo that, {NEW_FOLDER}"
        )


def check_rate_does_not_jump(saved: SavedStep, config: Config, folder: RunFolder) -> None:
    """`config` gives its budget in steps."""
    before = saved.manifest.stored_config()
    old_steps, new_steps = before.total_steps or 0, config.total_steps or 0
    start, updates = saved.manifest.inherited.schedule_start, saved.manifest.updates
    stable_updates = updates_before_decay(before)
    if new_steps <= old_steps or stable_updates is None or updates - start <= stable_updates:
        return
    old_rate, new_rate = (np.asarray(build_schedule(x, start=start)(updates - 1)).item() for x in (before, config))
    is_stretched = saved.step < old_steps and before.optimizer.schedule != "wsd"
    if new_rate <= old_rate * (_LARGEST_STRETCH if is_stretched else _LARGEST_RISE):
        return
    inherited = updates - start - saved.step  # The schedule's updates before this run's first step.
    stable = [step for step in saved_steps(folder.checkpoints) if inherited + step <= stable_updates]
    step = max(stable, default=saved.step)
    if stable:
        advice = f"Branch from step {step}, before the decay"
        warmup = max(before.optimizer.warmup_steps - inherited - step, 0)
    else:
        advice = "It has no checkpoint from before the decay, as under wsd it would. Branch, and warm up anew"
        warmup = max(before.optimizer.warmup_steps, (new_steps - step) // 10)
    steps = new_steps - step
    steps += steps == old_steps  # Or the branch could take its parent's schedule for its own, and go on with that.
    words = ["jaxmuon", "train", str(folder.config), f"init_from={folder.checkpoints / str(step)}"]
    words += [f"output_dir={folder.path.resolve()}-longer", f"steps={steps}", f"optimizer.warmup_steps={warmup}"]
    raise ValueError(
        f"The learning rate of {folder.path} has decayed to {old_rate:.2g}, and a budget of {new_steps} steps would "
        f"make it jump to {new_rate:.2g}. {advice}: {shlex.join(words)}"
    )
