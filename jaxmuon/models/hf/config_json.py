"""A model's settings to and from the `config.json` of transformers."""

import json
import re
from pathlib import Path
from typing import Any

import pydantic

from jaxmuon.models.family import SOURCE_FIELDS, ModelConfig, family_of
from jaxmuon.models.hf.json_files import read_json

# Keys that do not bear on the logits. Any other unknown key might, so it must be null or false.
_HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|architectures|(torch_)?dtype|is_llama_config|use_cache|return_dict|id2label|label2id"
    r"|output_(attentions|hidden_states|router_logits)|pretraining_tp|ep_size|chunk_size_feed_forward|do_sample"
    r"|temperature|top_[kp]|max_(sequence_)?length|repetition_penalty|index_skip_topk_offset"
)
_QUANTISED_SUFFIX = re.compile(r"[-_](unsloth-)?(fp8|nvfp4|mxfp4|fp4|awq|gptq|int[48]|w[48]a\d+|bnb|[48]bit).*", re.I)


def read_config(path: Path, name: str) -> ModelConfig:
    """Raises `ValueError`, naming the key, for anything that is not implemented. `name` is the user's for the model."""
    if not path.is_file():
        raise ValueError(f"{path.parent} has no config.json, so it is not a Hugging Face model.")
    settings = read_json(path)
    if settings.get("quantization_config"):
        raise ValueError(
            f"{name} is quantised (it sets quantization_config), and so cannot be trained. {_advice(name)}"
        )
    try:
        family = family_of(settings)
        settings.pop("model_type", None)  # It may be one of the family's other names.
        settings = family.from_transformers(settings)
        fields = family.model_fields.keys() - SOURCE_FIELDS
        config = family.model_validate({key: settings.pop(key) for key in fields & settings.keys()})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = "This is not implemented" if first["type"] == "extra_forbidden" else first["msg"]
        given = f" is {first['input']!r}" if first["type"] == "literal_error" else ""
        raise ValueError(f"{path}: {'.'.join(map(str, first['loc']))}{given}: {problem}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    _check_other_keys(path, settings, config.to_transformers() | {"is_causal": True})
    return config


def write_config(config: ModelConfig, dtype: str, path: Path) -> None:
    path.write_text(json.dumps(config.to_transformers() | {"dtype": dtype}, indent=2, sort_keys=True) + "\n")


def _check_other_keys(path: Path, settings: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, value in settings.items():
        if value is None or _HARMLESS.fullmatch(key):
            continue
        if key in fixed and value != fixed[key]:
            raise ValueError(f"{path} sets {key} to {value!r}, but only {fixed[key]!r} is implemented.")
        if key not in fixed and value is not False:
            raise ValueError(f"{path} sets {key}, which is not implemented. If it changes no logit, remove it.")


def _advice(name: str) -> str:
    model = Path(name).name
    if (unquantised := _QUANTISED_SUFFIX.sub("", model)) != model:
        return f"Use the unquantised release, which its makers should have as {unquantised}."
    return (
        "Use an unquantised release, often marked BF16. DeepSeek-V3 and Kimi K2 come only in FP8: convert them with "
        "inference/fp8_cast_bf16.py from DeepSeek-V3's repository, and leave that key out of the new config.json."
    )
