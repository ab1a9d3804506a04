"""GLM-5 to and from the folders that transformers reads."""

import json
import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax.typing import DTypeLike

from jaxmuon.models.config import Glm5Config
from jaxmuon.models.glm5 import Glm5, abstract_glm5, weight_dtype
from jaxmuon.models.tensor_files import open_tensors, read_json, write_tensors

# Applied in order to a path. {mtp} is the layer after the last, and {{}} is left for an expert's number.
_RENAMES = (
    (r"/(kernel|scale|embedding)$", "/weight"),
    (r"/router/bias$", "/gate/e_score_correction_bias"),
    (r"/router/", "/gate/"),
    (r"/experts/(\w+)$", r"/experts/{{}}/\1/weight"),
    (r"^mtp/norm/", "layers/{mtp}/shared_head/norm/"),
    (r"^mtp/\w+/", "layers/{mtp}/"),
    (r"^embed/", "embed_tokens/"),
    (r"^(?!head/)", "model/"),
    (r"^head/", "lm_head/"),
)


def load_pretrained(folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32) -> Glm5:
    """Reads a GLM-5 model from a Hugging Face folder, whole or sharded.

    Args:
        folder: Holds `config.json` and safetensors files.
        dtype: The dtype of the weights and the computation. Norms and routers stay float32.

    Raises:
        ValueError: If the config asks for a feature that is not implemented, or the tensors do not fit it.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    folder = Path(folder)
    config, files = _read_config(folder / "config.json"), open_tensors(folder)
    if not any(name.startswith(f"model.layers.{config.num_hidden_layers}.") for name in files):
        # transformers drops this layer when it saves, but keeps the setting.
        config = config.model_copy(update={"num_nextn_predict_layers": 0})
    model = abstract_glm5(config)

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in files:
            raise ValueError(f"{folder} has no tensor {name}, which its config.json calls for.")
        tensor = files.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} in {folder} has shape {tensor.shape}, but config.json calls for {shape}.")
        return tensor

    for path, variable in _variables(model).items():
        name, shape = _tensor_name(path, config), variable.shape
        if "{}" in name:
            array = np.stack([take(name.format(expert), shape[:0:-1]).T for expert in range(shape[0])])
        else:
            array = take(name, shape[::-1]).T if path.endswith("/kernel") else take(name, shape)
        variable.set_value(jnp.asarray(array, weight_dtype(path, dtype)))
    if files:
        raise ValueError(f"{folder} has the tensor {min(files)}, for which its config.json has no place.")
    return model


def save_pretrained(model: Glm5, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5 * 10**9) -> None:
    """Writes a Hugging Face folder, replacing any model in it. Weights keep their dtypes.

    Args:
        model: The model.
        folder: Created if need be.
        max_shard_bytes: Larger models are cut into files of at most this size, or of one tensor.
    """
    folder, config = Path(folder), model.config
    tensors = {}
    for path, variable in _variables(model).items():
        name, array = _tensor_name(path, config), np.asarray(variable[...])
        if "{}" in name:
            tensors |= {name.format(expert): matrix.T for expert, matrix in enumerate(array)}
        else:
            tensors[name] = array.T if path.endswith("/kernel") else array
    settings = config.model_dump() | _fixed_settings(config)
    # transformers warns of YaRN's settings under another type.
    used = None if config.rope_parameters.rope_type == "yarn" else {"rope_type", "rope_theta"}
    settings["rope_parameters"] = config.rope_parameters.model_dump(include=used, exclude_none=True)
    settings |= {"architectures": ["GlmMoeDsaForCausalLM"], "dtype": str(model.embed.embedding.dtype)}
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(tensors, folder, max_shard_bytes)
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _read_config(path: Path) -> Glm5Config:
    settings = read_json(path)
    try:
        config = Glm5Config.model_validate({key: settings[key] for key in settings.keys() & Glm5Config.model_fields})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    unset = dict.fromkeys(["quantization_config", "rope_scaling", "index_topk_pattern"])
    for key, supported in (_fixed_settings(config) | unset | {"index_topk_freq": 1, "moe_layer_freq": 1}).items():
        if settings.get(key) not in (None, supported):
            raise ValueError(f"{path} sets {key} to {settings[key]!r}, but only {supported!r} is implemented.")
    return config


def _fixed_settings(config: Glm5Config) -> dict[str, Any]:
    """Settings of transformers that have one possible value here."""
    layers = range(config.num_hidden_layers)
    return {
        "attention_bias": False,
        "attention_dropout": 0.0,
        "hidden_act": "silu",
        "indexer_rope_interleave": True,
        "indexer_types": ["full" for _ in layers],
        "mlp_bias": False,
        "mlp_layer_types": ["dense" if n < config.first_k_dense_replace else "sparse" for n in layers],
        "num_key_value_heads": config.num_attention_heads,
        "rope_interleave": True,
    }


def _variables(model: Glm5) -> dict[str, nnx.Variable]:
    return {"/".join(map(str, keys)): variable for keys, variable in nnx.to_flat_state(nnx.state(model))}


def _tensor_name(path: str, config: Glm5Config) -> str:
    for pattern, replacement in _RENAMES:
        path = re.sub(pattern, replacement.format(mtp=config.num_hidden_layers), path)
    return path.replace("/", ".")
