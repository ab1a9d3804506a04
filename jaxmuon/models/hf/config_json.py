"""A model's settings to and from the `config.json` of transformers."""

import contextlib
import os
import re
import reprlib
from pathlib import Path
from typing import Any

import pydantic

from jaxmuon.models.family import SOURCE_FIELDS, ModelConfig, family_of
from jaxmuon.models.hf.float8_tensors import float8_block
from jaxmuon.models.hf.generation import GENERATION_KEYS
from jaxmuon.models.hf.json_files import read_json, to_json

# Keys that do not bear on the logits. Any other unknown key might, so it must be turned off.
_HARMLESS = re.compile(
    "|".join(
        [
            # Where the files came from.
            r"_.*|transformers.*|unsloth.*|name_or_path|architectures|(torch_)?dtype|is_llama_config",
            # How a library runs the model, and what it returns.
            r"use_cache|return_dict|output_(attentions|hidden_states|router_logits|past)|keys_to_ignore_at_inference",
            r"(attn|experts)_implementation|use_flash_att(n|ention)(_2)?|gradient_checkpointing|torchscript|is_decoder",
            r"use_bfloat16|pretraining_tp|ep_size|chunk_size_feed_forward|index_skip_topk_offset|max_window_layers",
            # How it was trained. The section `loss` takes their place.
            r"aux_loss_alpha|seq_aux|router_aux_loss_coef|tf_legacy_loss|loss_type",
            # Heads for other tasks.
            r"id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params|classifier_dropout",
            # The tokenizer.
            r"tokenizer_class|padding_side|prefix|(bos|eos|pad|unk|sep|cls|mask|eod|eot)_token(_ids?)?",
            *sorted(GENERATION_KEYS),
        ]
    )
)
_DROPOUT = re.compile(r".*(dropout|pdrop).*")
_QUANTISED_SUFFIX = re.compile(r"[-_](unsloth-)?(fp8|nvfp4|mxfp4|fp4|awq|gptq|int[48]|w[48]a\d+|bnb|[48]bit).*", re.I)


def read_config(path: Path, name: str) -> ModelConfig:
    """Raises one `ValueError` that names every key that is not implemented. `name` is the user's for the model."""
    if not os.path.lexists(path):
        raise ValueError(f"{path.parent} has no config.json, so it is not a Hugging Face model.")
    settings = read_json(path)
    try:
        float8_block(settings)
    except ValueError as error:
        raise ValueError(f"{name} is quantised ({error}), and only FP8 in blocks is read. {_advice(name)}") from None
    settings.pop("quantization_config", None)
    try:
        family = family_of(settings)
        settings.pop("model_type", None)  # It may be one of the family's other names.
        settings = family.from_transformers(settings)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    fields = {key: settings.pop(key) for key in family.model_fields if key in settings and key not in SOURCE_FIELDS}
    config, problems = _validate(family, fields)
    if config is not None:
        problems += _check_other_keys(settings, config.to_transformers() | {"is_causal": True})
    if config is None or problems:
        raise ValueError(f"{path}: {' '.join(problems)}")
    return config


def config_json(config: ModelConfig, dtype: str) -> bytes:
    """The file's contents. Before version 4.56, transformers knows the dtype only as `torch_dtype`."""
    return to_json(config.to_transformers() | {"dtype": dtype, "torch_dtype": dtype})


def write_config(config: ModelConfig, dtype: str, path: Path) -> None:
    """For settings without weights."""
    path.write_bytes(config_json(config, dtype))


def _validate(family: type[ModelConfig], fields: dict[str, Any]) -> tuple[ModelConfig | None, list[str]]:
    """The config and its problems. Bad fields take their defaults, if they have any, so that checking can go on."""
    try:
        return family.model_validate(fields), []
    except pydantic.ValidationError as error:
        errors = error.errors()
    # A union gives an error for each of its members, and a list for each of its entries.
    by_key = {}
    for details in errors:
        key = details["loc"][: 2 if details["loc"] and isinstance(fields.get(str(details["loc"][0])), dict) else 1]
        by_key.setdefault(key, _describe(".".join(map(_printable, key)), details))
    bad = {key[0] for key in by_key if key}
    config = None
    with contextlib.suppress(pydantic.ValidationError):
        config = family.model_validate({key: value for key, value in fields.items() if key not in bad})
    return config, [*by_key.values()]


def _describe(key: str, details: Any) -> str:
    if details["type"] == "extra_forbidden":
        return f"{key} is not implemented."
    if details["type"] == "missing":
        return f"{key} is missing."
    if details["type"] in ("value_error", "assertion_error"):  # Our own checks, which name their keys.
        return f"{key}{': ' if key else ''}{details['msg'].removeprefix('Value error, ')}"
    return f"{key} is {reprlib.repr(details['input'])}, but {details['msg'].removeprefix('Input ')}."


def _check_other_keys(settings: dict[str, Any], fixed: dict[str, Any]) -> list[str]:
    """The problems with keys that are no fields. `fixed` has the one value that is implemented of some."""
    given = {key: value for key, value in settings.items() if value is not None and not _HARMLESS.fullmatch(key)}
    problems = [
        f"{key} is {reprlib.repr(value)}, but only {reprlib.repr(fixed[key])} is implemented."
        for key, value in given.items()
        if key in fixed and value != fixed[key]
    ]
    unknown = [_printable(key) for key, value in given.items() if key not in fixed and not _is_off(key, value)]
    if unknown:
        problems.append(f"Not implemented: {', '.join(unknown)}. Remove any that change no logit.")
    return problems


def _is_off(key: str, value: Any) -> bool:
    """Zero turns dropout off, but for an unknown key it could be a layer's number or a multiplier."""
    return value is False or (value == {} and key == "pruned_heads") or (value == 0 and bool(_DROPOUT.fullmatch(key)))


def _printable(key: str | int) -> str:
    return str(key) if str(key).isprintable() else ascii(key)


def _advice(name: str) -> str:
    model = Path(name).name
    unquantised = _QUANTISED_SUFFIX.sub("", model)
    if unquantised != model:
        return f"Use the unquantised release, which its makers should have as {unquantised}."
    return "Use an unquantised release, often marked BF16."
