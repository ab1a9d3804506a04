"""A run's checkpoint as a Hugging Face folder."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from flax import nnx

from jaxmuon.data import ChatTemplate, load_tokenizer
from jaxmuon.io.buckets import files_in, writing_folder
from jaxmuon.io.paths import as_path
from jaxmuon.models import ModelConfig
from jaxmuon.models.family import SOURCE_FIELDS, abstract_model
from jaxmuon.models.hf import ADAPTER_CONFIG, SHARD_BYTES, adapters_base, pretrained_config, write_adapter, write_model
from jaxmuon.models.weights import dtype_of, variables_by_path
from jaxmuon.training.checkpoint.adapters import adapter_terms, find_base, merged_weights
from jaxmuon.training.checkpoint.finding import chosen_step, held_checkpoint
from jaxmuon.training.checkpoint.health import loss_spike_warning
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.logger import log, logging_to_console
from jaxmuon.training.config.files import stored_config, trained_model
from jaxmuon.training.run_folder import RunFolder

_GENERATION_CONFIG = "generation_config.json"
# A base may differ in these from the model that an adapter was trained in, and still give the same logits.
_NO_LOGITS = {
    *SOURCE_FIELDS,
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("serving", "num_nextn_predict_layers", "mtp_input"),
}
_LARGEST_SOUND = float(np.sqrt(np.finfo(np.float32).max))


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    step: int | None = None,
    ema: bool = False,
    adapter: bool = False,
) -> None:
    """Writes a run's model and tokenizer as a Hugging Face folder, as `jaxmuon export` does. The run may be live.

    A LoRA run's adapters are merged into its base.

    Args:
        run: The run's `output_dir`, or one of its checkpoints.
        out: A new or empty folder.
        dtype: `"float32"` or `"bfloat16"`. Weights that are declared float32 stay so.
        step: Which checkpoint, even a ruined one. By default the latest, which is refused if it is ruined.
        ema: Whether to take the average of the weights that `optimizer.ema` has kept.
        adapter: Whether to write a LoRA run's adapters alone, as a folder that PEFT loads.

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
        if step is None and saved.manifest.ruined:
            raise _ruined(saved)
        if adapter:
            _write_adapter(saved, folder, target, dtype, ema=ema)
        else:
            write_merged(saved, folder, target, dtype, refuse_ruined=step is None, ema=ema)
    missing = "" if files_in(folder.tokenizer) else " It has no tokenizer, as the run's folder has none."
    with logging_to_console():
        log.info(f"Exported step {saved.step} of {run} to {target}, in {dtype}.{missing}")
        warning = loss_spike_warning(saved.manifest.good_step, saved.step, saved.manifest.loss)
        if warning:
            log.warning(f"{warning} --step chooses it.")


def write_merged(
    saved: CheckpointReader, folder: RunFolder, out: Path, dtype: str, *, refuse_ruined: bool = False, ema: bool = False
) -> None:
    model, companions = _described(saved, folder)
    variables = variables_by_path(abstract_model(model))
    if saved.manifest.base:
        weights = merged_weights(saved, find_base(saved, folder).checked(together=False), ema=ema).read_all()
    else:
        changed = variables.keys() ^ saved.manifest.places.keys()
        if changed:
            raise ValueError(
                f"{min(changed)} is not in both {saved.path} and the model. Undo the change to the model's code."
            )
        weights = saved.weights(ema=ema)
    if refuse_ruined:
        params = {path for path, variable in variables.items() if isinstance(variable, nnx.Param)}
        weights = _unless_non_finite(weights, params, _ruined(saved))
    dtypes = {path: dtype_of(variable, dtype) for path, variable in variables.items()}
    with writing_folder(out, last="config.json") as local:
        write_model(model, weights, dtypes, dtype, local, SHARD_BYTES, companions)


def _write_adapter(saved: CheckpointReader, folder: RunFolder, out: Path, dtype: str, *, ema: bool) -> None:
    if not saved.manifest.base:
        raise ValueError(f"{folder.path} has no adapters, as it had no lora.rank. Leave --adapter out.")
    base = find_base(saved, folder).checked(together=False).source
    if adapters_base(base.name, base.revision):
        raise ValueError(f"The run's base {base.name} is an adapter too, which PEFT cannot load. Leave --adapter out.")
    settings = stored_config(saved.manifest.config)
    of_base = pretrained_config(base.name, base.revision)
    own = settings.model.as_trained(of_base.max_positions() or 0, settings.loss).model_dump()  # As a base of ours is.
    for key, value in of_base.model_dump(exclude=_NO_LOGITS).items():
        if own.get(key) != value:
            raise ValueError(f"The run changed model.{key}, which an adapter's folder cannot say. Leave --adapter out.")
    _, companions = _described(saved, folder)
    companions.pop("config.json", None)  # With that, it would pass for a whole model.
    with writing_folder(out, last=ADAPTER_CONFIG) as local:
        write_adapter(adapter_terms(saved, ema=ema), base, dtype, local, companions)


def _described(saved: CheckpointReader, folder: RunFolder) -> tuple[ModelConfig, dict[str, bytes]]:
    """The model's config, and its files besides the weights."""
    kept = folder.kept_files(folder.tokenizer) | folder.kept_files(folder.model_files)
    model = _with_end_token(trained_model(saved.manifest.config), folder)
    if stored_config(saved.manifest.config).data.is_chat:
        kept |= _stopping_after_a_turn(model, kept.get(_GENERATION_CONFIG), folder)
    return model, kept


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


def _ruined(saved: CheckpointReader) -> ValueError:
    return ValueError(
        f"{saved.path} may be ruined, as a loss, a gradient or a weight was not finite. Choose a checkpoint with "
        f"--step: an earlier one, or {saved.step} to export this one all the same."
    )


def _unless_non_finite(
    weights: Iterable[tuple[str, np.ndarray]], params: set[str], refusal: ValueError
) -> Iterator[tuple[str, np.ndarray]]:
    """Looks at the weights, since the manifests of version 1 do not say. Damage is named first."""
    is_sound = True
    for path, weight in weights:
        if path in params and not -_LARGEST_SOUND < weight.min(initial=0) <= weight.max(initial=0) < _LARGEST_SOUND:
            is_sound = False
        yield path, weight
        del weight  # Before the next is read.
    if not is_sound:
        raise refusal
