"""A run's checkpoint as a Hugging Face folder."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flax import nnx

from jaxmuon.data import ChatTemplate, load_tokenizer
from jaxmuon.io.buckets import files_in, writing_folder
from jaxmuon.io.paths import as_path
from jaxmuon.models import ModelConfig
from jaxmuon.models.family import abstract_model
from jaxmuon.models.hf import SHARD_BYTES, write_model
from jaxmuon.models.weights import dtype_of, variables_by_path
from jaxmuon.training.checkpoint.finding import chosen_step, held_checkpoint
from jaxmuon.training.checkpoint.health import loss_spike_warning
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.logger import log, logging_to_console
from jaxmuon.training.config.files import trained_model
from jaxmuon.training.run_folder import RunFolder

_GENERATION_CONFIG = "generation_config.json"
_LARGEST_SOUND = float(np.sqrt(np.finfo(np.float32).max))


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    step: int | None = None,
    ema: bool = False,
) -> None:
    """Writes a run's model and tokenizer as a Hugging Face folder, as `jaxmuon export` does. The run may be live.

    Args:
        run: The run's `output_dir`, or one of its checkpoints.
        out: A new or empty folder.
        dtype: `"float32"` or `"bfloat16"`. Weights that are declared float32 stay so.
        step: Which checkpoint, even a ruined one. By default the latest, which is refused if it is ruined.
        ema: Whether to take the average of the weights that `optimizer.ema` has kept.

    Example:
        >>> from jaxmuon.training import export
        >>> export("my-run", "my-export", dtype="bfloat16")
        Exported step 2 of my-run to my-export, in bfloat16...
    """
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f"dtype is {dtype!r}, but must be 'float32' or 'bfloat16'.")
    path, step = chosen_step(str(as_path(run)), step)
    folder = RunFolder(path)
    target = as_path(out)
    with held_checkpoint(folder, step) as saved:
        if target.exists() and (not target.is_dir() or any(not x.name.startswith(".") for x in target.iterdir())):
            raise ValueError(f"{target} is not an empty folder, and nothing is overwritten. Name a new one.")
        if ema:
            saved.check_has_average()
        with writing_folder(target, last="config.json") as local:
            _write(saved, folder, local, dtype, refuse_ruined=step is None, ema=ema)
    missing = "" if files_in(folder.tokenizer) else " It has no tokenizer, as the run's folder has none."
    with logging_to_console():
        log.info(f"Exported step {saved.step} of {run} to {target}, in {dtype}.{missing}")
        warning = loss_spike_warning(saved.manifest.good_step, saved.step, saved.manifest.loss)
        if warning:
            log.warning(f"{warning} --step chooses it.")


def _write(
    saved: CheckpointReader, folder: RunFolder, out: Path, dtype: str, *, refuse_ruined: bool, ema: bool
) -> None:
    kept = folder.kept_files(folder.tokenizer) | folder.kept_files(folder.model_files)
    model = _with_end_token(trained_model(saved.manifest.config), folder)
    variables = variables_by_path(abstract_model(model))
    changed = variables.keys() ^ saved.manifest.places.keys()
    if changed:
        raise ValueError(
            f"{min(changed)} is not in both {saved.path} and the model. Undo the change to the model's code."
        )
    dtypes = {path: dtype_of(variable, dtype) for path, variable in variables.items()}
    params = {path for path, variable in variables.items() if isinstance(variable, nnx.Param)}
    weights = _unless_non_finite(saved, params, ema) if refuse_ruined else saved.weights(ema=ema)
    if saved.manifest.config["data"].get("format") == "chat":
        kept |= _stopping_after_a_turn(model, kept.get(_GENERATION_CONFIG), folder)
    write_model(model, weights, dtypes, dtype, out, SHARD_BYTES, kept)


def _with_end_token(model: ModelConfig, folder: RunFolder) -> ModelConfig:
    """Or generation would never stop."""
    lacks_end = model.model_dump(include={"eos_token_id"}) == {"eos_token_id": None}
    if not (lacks_end and files_in(folder.tokenizer)):
        return model
    end = load_tokenizer(str(folder.tokenizer)).end
    return model.model_copy(update={"eos_token_id": end[-1]}) if end else model


def _stopping_after_a_turn(model: ModelConfig, kept: bytes | None, folder: RunFolder) -> dict[str, bytes]:
    """A generation config, if need be. A base model's stops at the end of a document, which no chat has taught."""
    settings = (
        json.loads(kept) if kept else model.model_dump(include={"bos_token_id", "pad_token_id"}, exclude_none=True)
    )
    stops = settings.get("eos_token_id", model.model_dump().get("eos_token_id"))
    stops = [] if stops is None else np.atleast_1d(stops).tolist()
    missing = [token for token in ChatTemplate(load_tokenizer(str(folder.tokenizer))).end_of_turn if token not in stops]
    content = json.dumps(settings | {"eos_token_id": [*missing, *stops]}, indent=2) + "\n"
    return {_GENERATION_CONFIG: content.encode()} if missing else {}


def _unless_non_finite(saved: CheckpointReader, params: set[str], ema: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Looks at the weights too, since the manifests of version 1 do not say. Damage is named first."""
    refusal = ValueError(
        f"{saved.path} may be ruined, as a loss, a gradient or a weight was not finite. Choose a checkpoint with "
        f"--step: an earlier one, or {saved.step} to export this one all the same."
    )
    if saved.manifest.ruined:
        raise refusal
    is_sound = True
    for path, weight in saved.weights(ema=ema):
        if path in params and not -_LARGEST_SOUND < weight.min(initial=0) <= weight.max(initial=0) < _LARGEST_SOUND:
            is_sound = False
        yield path, weight
        del weight  # Before the next is read.
    if not is_sound:
        raise refusal
