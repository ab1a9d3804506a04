"""Finds a checkpoint of a run that may be live."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.checkpoint.storage import holding, saved_steps
from jaxmuon.training.run_folder import RunFolder, is_saved_config, run_and_step

_ATTEMPTS = 5  # A run may drop a checkpoint between our finding it and our holding it.


def find_run(name: str, step: int | None, ema: bool = False) -> tuple[RunFolder | None, int | None]:
    """The run that a command's MODEL names, with the step that it or `--step` names. None is a Hugging Face model."""
    path, step = chosen_step(name, step)
    folder = RunFolder(path)
    if folder.checkpoints.is_dir() or is_saved_config(folder.config):
        return folder, step
    if step is not None:
        raise ValueError(f"--step chooses among a run's checkpoints, but {name} is not a run's folder.")
    if ema:
        raise ValueError(f"--ema takes a run's average of its weights, but {name} is not a run's folder.")
    return None, None


def chosen_step(name: str, step: int | None) -> tuple[Path, int | None]:
    """A run's folder, and the step that either `name` or `--step` gives."""
    path, named_step = run_and_step(name)
    if None not in (step, named_step) and step != named_step:
        raise ValueError(f"{name} is the checkpoint of step {named_step}, but --step is {step}. Leave one out.")
    return path, named_step if step is None else step


@contextlib.contextmanager
def held_checkpoint(folder: RunFolder, step: int | None) -> Iterator[CheckpointReader]:
    """By default the latest. The run does not drop it meanwhile."""
    with held_path(folder, step) as path:
        yield CheckpointReader(path)


@contextlib.contextmanager
def held_path(folder: RunFolder, step: int | None) -> Iterator[Path]:
    """The same, unopened, since Orbax starts JAX."""
    for _ in range(_ATTEMPTS):
        steps = saved_steps(folder.checkpoints)
        chosen = max(steps, default=0) if step is None else step
        if chosen not in steps:
            continue
        with holding(steps[chosen]):
            if chosen not in saved_steps(folder.checkpoints):
                continue
            try:
                yield steps[chosen]
            except OSError:
                if chosen in saved_steps(folder.checkpoints):
                    raise
                raise OSError(
                    f"The run dropped checkpoint {chosen} while it was read, as this file system's locks do not reach "
                    "it. Read it on the run's first host, or raise checkpoint.keep."
                ) from None
            return
    steps = saved_steps(folder.checkpoints)
    if not steps:
        raise ValueError(f"{folder.path} has no checkpoint. Name a run's output_dir.")
    raise ValueError(f"{folder.path} has no checkpoint of step {step}, only of {', '.join(map(str, sorted(steps)))}.")
