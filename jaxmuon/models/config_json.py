"""A model's settings to and from the `config.json` of transformers."""

import json
import re
from pathlib import Path
from typing import Any

import pydantic

from jaxmuon.models.config import Glm5Config, ModelConfig, model_class
from jaxmuon.models.tensor_files import read_json

_ARCHITECTURES = {"glm_moe_dsa": "GlmMoeDsaForCausalLM", "llama": "LlamaForCausalLM"}
# Keys that do not bear on the logits. Any other unknown key might, so it must be null or false.
_HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|architectures|(torch_)?dtype|is_llama_config|use_cache|return_dict|id2label|label2id"
    r"|output_(attentions|hidden_states|router_logits)|pretraining_tp|ep_size|chunk_size_feed_forward|do_sample"
    r"|temperature|top_[kp]|max_(sequence_)?length|repetition_penalty|index_skip_topk_offset"
)


def read_config(path: Path) -> ModelConfig:
    """Raises `ValueError`, naming the key, for anything that is not implemented."""
    if not path.is_file():
        raise ValueError(f"{path.parent} has no config.json, so it is not a Hugging Face model.")
    settings = read_json(path)
    try:
        kind = model_class(settings)
        fields = kind.model_fields.keys() - {"pretrained"}
        rope = _take_rope(settings)
        config = kind.model_validate(
            {key: settings.pop(key) for key in fields & settings.keys()} | {"rope_parameters": rope}
        )
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = "This is not implemented" if first["type"] == "extra_forbidden" else first["msg"]
        given = f" is {first['input']!r}" if first["type"] == "literal_error" else ""
        raise ValueError(f"{path}: {'.'.join(map(str, first['loc']))}{given}: {problem}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    supported = _fixed_settings(config) | _implied_settings(config) | {"is_causal": True}
    for key, value in settings.items():
        if key in supported and value not in (None, supported[key]):
            raise ValueError(f"{path} sets {key} to {value!r}, but only {supported[key]!r} is implemented.")
        if key not in supported and value is not None and value is not False and not _HARMLESS.fullmatch(key):
            raise ValueError(f"{path} sets {key}, which is not implemented. If it changes no logit, remove it.")
    return config


def write_config(config: ModelConfig, dtype: str, path: Path) -> None:
    settings = config.model_dump(exclude={"pretrained"}) | _fixed_settings(config)
    settings["rope_parameters"] = rope = config.rope_parameters.used()
    # Loaders from before transformers 5 know only these two, and would silently take a theta of 10,000.
    settings["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        settings["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    settings |= {"architectures": [_ARCHITECTURES[config.model_type]], "dtype": dtype}
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _take_rope(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the rotary settings, old or new, and joins them as transformers does."""
    old, new = (settings.pop(key, None) or {} for key in ("rope_scaling", "rope_parameters"))
    if not isinstance(given := old or new, dict):
        raise ValueError("rope_scaling and rope_parameters must be objects.")
    rope = {"rope_theta": settings.pop("rope_theta", 1e4)} | {k: v for k, v in given.items() if v is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return {
        key: value for key, value in rope.items() if (key, value) not in (("truncate", 1), ("partial_rotary_factor", 1))
    }


def _fixed_settings(config: ModelConfig) -> dict[str, Any]:
    """Settings of transformers that have one possible value here."""
    common = {"attention_bias": False, "attention_dropout": 0.0, "hidden_act": "silu", "mlp_bias": False}
    if not isinstance(config, Glm5Config):
        return common
    layers = range(config.num_hidden_layers)
    return common | {
        "indexer_rope_interleave": True,
        "indexer_types": ["full" for _ in layers],
        "mlp_layer_types": ["dense" if config.is_dense(n) else "sparse" for n in layers],
        "num_key_value_heads": config.num_attention_heads,
        "rope_interleave": True,
    }


def _implied_settings(config: ModelConfig) -> dict[str, Any]:
    """More of them, which need not be written."""
    layers = config.num_hidden_layers
    if not isinstance(config, Glm5Config):
        return {"layer_types": ["full_attention"] * layers, "partial_rotary_factor": 1}
    return {
        "head_dim": config.qk_rope_head_dim,
        "index_topk_freq": 1,
        "layer_types": ["indexed_attention"] * layers,
        "moe_layer_freq": 1,
        "qk_head_dim": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
