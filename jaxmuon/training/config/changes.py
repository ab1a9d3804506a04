"""How a run's settings may differ from a checkpoint's: on resuming, in a branch, and once the run is finished."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxmuon.models import ModelConfig
from jaxmuon.training.config.files import dotted, stored_config, validated
from jaxmuon.training.run_folder import NEW_FOLDER

Changes = Mapping[str, tuple[Any, Any]]
"""By dotted key, each value as it was and as it is."""

# What the weights' and moments' meaning and the position in the data depend on. All else may change on resuming.
_FIXED = (
    *("init_from", "seed", "model.", "optimizer.name", "lora."),
    *("data.format", "data.seq_len", "data.held_out", "batch.size", "batch.ramp"),
)
_MAY_BE_UNSET = ("init_from", "model.pretrained", "model.revision")
# These change no weight's shape or meaning, or are changed on purpose for a longer context.
_FREE_IN_A_BRANCH = (
    "model.rope_parameters",
    "model.max_position_embeddings",
    "model.serving.",
    "model.revision",
    "model.eos_token_id",
    "model.bos_token_id",
    "model.pad_token_id",
)
# These say where the same run lies and how it is computed. Its data is compared by the tokens.
_SAME_RESULT = (
    *("output_dir", "init_from", "kernels", "mesh.", "pipeline.", "batch.microbatches", "checkpoint."),
    *("model.pretrained", "model.revision", "data.path", "data.tokenizer"),
    *("data.max_dropped_fraction", "data.assume_unseen", "trackers"),
)


def changed_settings(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Changes:
    """Both are JSON."""
    before = dotted(stored_config(stored).model_dump(mode="json"))
    now = dotted(settings)
    pairs = {key: (before.get(key), now.get(key)) for key in before | now}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new and {} not in (old, new)}


def check_can_resume(changes: Changes, folder: Path) -> None:
    for key, (before, now) in changes.items():
        is_harmless = key.startswith("model.serving.") or (key in _MAY_BE_UNSET and not now)
        is_harmless |= key == "init_from" and bool(before) and os.path.abspath(before) == os.path.abspath(now or "")
        if key.startswith(_FIXED) and not is_harmless:
            before = "null" if before is None else before
            raise ValueError(
                f"{key} is {now}, but the checkpoint in {folder} has {before}. Set {key} to {before}, {NEW_FOLDER}"
            )


def check_can_branch(changes: Changes, *, keeps_optimizer: bool) -> None:
    for key, (before, now) in changes.items():
        if key == "optimizer.name" and keeps_optimizer:
            raise ValueError(
                f"optimizer.name is {now}, but init_from carries over the state of {before}. Set it to {before}, or to "
                "take the weights alone, export that run and set model.pretrained."
            )
        if key == "model.pretrained" and now:
            raise ValueError(f"model.pretrained is {now}, but the weights come from init_from. Leave one of them out.")
        if key == "model.vocab_size" and now > before:
            raise ValueError(
                f"model.vocab_size is {now}, but the checkpoint of init_from has {before}. To grow the vocabulary, "
                "export that run and set model.pretrained. An export does not know what it was trained on."
            )
        if key.startswith("model.") and key != "model.pretrained" and not key.startswith(_FREE_IN_A_BRANCH):
            raise ValueError(f"{key} is {now}, but the checkpoint of init_from has {before}. Set {key} to {before}.")


def of_the_result(changes: Changes) -> Changes:
    """Those that would give another model."""
    return {key: values for key, values in changes.items() if not key.startswith(_SAME_RESULT)}


def check_nothing_is_asked(changes: Changes, folder: Path, steps: int) -> None:
    """For a run that has done its steps, and so would apply no other setting."""
    ignored = [f"{key} is {now} and was {before}" for key, (before, now) in of_the_result(changes).items()]
    if ignored:
        raise ValueError(
            f"{folder} has done its {steps} steps with other settings: {', '.join(ignored)}. Undo that, {NEW_FOLDER}"
        )


def check_storable(model: ModelConfig) -> None:
    """Or a run could train, and then be neither resumed nor exported."""
    try:
        stored = validated(type(model), model.model_dump(mode="json"))
        problem = next((f"{name} comes back changed." for name, value in model if getattr(stored, name) != value), "")
    except ValueError as error:
        problem = str(error)
    if problem:
        raise ValueError(
            f"A checkpoint stores settings as JSON, and those of {model.model_type} do not survive that: {problem} "
            "Use numbers, text, Literal, and lists, dicts or flat tuples of them."
        )
