"""Models to and from the folders that transformers reads."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmuon.models.config import ModelConfig
from jaxmuon.models.config_json import read_config, write_config
from jaxmuon.models.decoder import Decoder, abstract_decoder, weight_dtype
from jaxmuon.models.tensor_files import indexed_files, open_tensors, write_tensors

SHARD_BYTES = 5 * 10**9
_SETTINGS, _WEIGHTS = ["config.json", "model.safetensors.index.json"], ["model*.safetensors"]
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


def load_pretrained(folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32) -> Decoder:
    """Reads a GLM-5 or Llama model, a tensor at a time.

    Args:
        folder: Holds `config.json` and safetensors files. If there is no such folder, a name on the Hugging Face hub.
        dtype: The dtype of the weights and the computation. Norms and routers stay float32.

    Raises:
        ValueError: If the config asks for a feature that is not implemented, or the tensors do not fit it.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    config = pretrained_config(os.fspath(folder))
    model, weights = abstract_decoder(config), PretrainedWeights(os.fspath(folder), config)
    for path, variable in _variables(model).items():
        variable.set_value(jnp.asarray(weights.read(path), weight_dtype(path, dtype)))
    return model


def save_pretrained(model: Decoder, folder: str | os.PathLike[str], *, max_shard_bytes: int = SHARD_BYTES) -> None:
    """Writes a Hugging Face folder, replacing any model in it. Weights keep their dtypes.

    Args:
        model: The model.
        folder: Created if need be.
        max_shard_bytes: Larger models are cut into files of at most this size, or of one tensor.
    """
    weights = ((path, np.asarray(variable[...])) for path, variable in _variables(model).items())
    write_model(model.config, weights, str(model.embed.embedding.dtype), Path(folder), max_shard_bytes)


def write_model(
    config: ModelConfig, weights: Iterable[tuple[str, np.ndarray]], dtype: str, folder: Path, max_shard_bytes: int
) -> None:
    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for path, array in weights:
            if "{}" in (name := _tensor_name(path, config)):
                yield from ((name.format(expert), matrix.T) for expert, matrix in enumerate(array))
            else:
                yield name, array.T if path.endswith("/kernel") else array

    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(tensors(), folder, max_shard_bytes)
    write_config(config, dtype, folder / "config.json")


def pretrained_config(name: str) -> ModelConfig:
    folder = _fetch(name, _SETTINGS)
    config = read_config(folder / "config.json")
    if not config.num_nextn_predict_layers:
        return config
    # transformers drops that layer when it saves, but keeps the setting.
    names = indexed_files(folder) or open_tensors(_fetch(name, _WEIGHTS))
    has_layer = any(name.startswith(_mtp_prefix(config)) for name in names)
    return config.model_copy(update={"num_nextn_predict_layers": int(has_layer)})


class PretrainedWeights:
    """A model's files. Opening them checks every tensor's name, shape and type, and reading is left for later."""

    def __init__(self, name: str, config: ModelConfig) -> None:
        self._folder, self._config = _fetch(name, _SETTINGS + _WEIGHTS), config
        self._files = open_tensors(self._folder)
        self._shapes = {path: variable.shape for path, variable in _variables(abstract_decoder(config)).items()}
        expected = {}
        for path, shape in self._shapes.items():
            if "{}" in (tensor := _tensor_name(path, config)):
                expected |= {tensor.format(expert): shape[:0:-1] for expert in range(shape[0])}
            else:
                expected[tensor] = shape[::-1] if path.endswith("/kernel") else shape
        for tensor, shape in expected.items():
            self._check(tensor, shape)
        if extra := [tensor for tensor in self._files if tensor not in expected and not self._is_spare(tensor)]:
            raise ValueError(f"{self._folder} has the tensor {min(extra)}, for which the model's config has no place.")

    def read(self, path: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        """A weight or a shard of it. Of stacked experts, only those in the shard are read."""
        if "{}" in (name := _tensor_name(path, self._config)):
            experts = range(self._shapes[path][0])[index[0]]
            return np.stack([self._tensor(name.format(expert)).T[index[1:]] for expert in experts])
        return (self._tensor(name).T if path.endswith("/kernel") else self._tensor(name))[index]

    def _tensor(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._files:
            raise ValueError(f"{self._folder} has no tensor {name}, which the model's config calls for.")
        header = self._files[name].get_slice(name)
        if (found := tuple(header.get_shape())) != shape:
            raise ValueError(f"{name} in {self._folder} has shape {found}, but the model's config calls for {shape}.")
        if header.get_dtype() not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{name} in {self._folder} is {header.get_dtype()}, and quantisation is not implemented.")

    def _is_spare(self, name: str) -> bool:
        """Frequencies that old versions saved, a copy of a tied embedding, or a prediction layer turned off."""
        if name == "lm_head.weight":
            return np.array_equal(self._tensor(name), self.read("embed/embedding"))
        if name.startswith(_mtp_prefix(self._config)):
            return (
                f"{_mtp_prefix(self._config)}eh_proj.weight" in self._files
                and not self._config.num_nextn_predict_layers
            )
        return name.endswith(".rotary_emb.inv_freq")


def _fetch(name: str, patterns: list[str]) -> Path:
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and the hub did not give it: {str(error).splitlines()[0]}") from None


def _mtp_prefix(config: ModelConfig) -> str:
    return f"model.layers.{config.num_hidden_layers}."


def _variables(model: Decoder) -> dict[str, nnx.Variable]:
    return {"/".join(map(str, keys)): variable for keys, variable in nnx.to_flat_state(nnx.state(model))}


def _tensor_name(path: str, config: ModelConfig) -> str:
    for pattern, replacement in _RENAMES:
        path = re.sub(pattern, replacement.format(mtp=config.num_hidden_layers), path)
    return path.replace("/", ".")
