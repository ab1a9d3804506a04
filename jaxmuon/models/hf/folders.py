"""Models to and from the folders that transformers reads."""

import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmuon.models.axes import UNSHARDED
from jaxmuon.models.family import ModelConfig, abstract_model
from jaxmuon.models.hf.config_json import read_config, write_config
from jaxmuon.models.hf.generation import GENERATION_CONFIG, generation_config
from jaxmuon.models.hf.hub import fetch
from jaxmuon.models.hf.tensor_files import Tensor, indexed_files, open_tensors, write_tensors
from jaxmuon.models.weights import declaration_of, dtype_of, variables_by_path

SHARD_BYTES = 5 * 10**9
_SETTINGS, _WEIGHTS = ["config.json", "model.safetensors.index.json"], ["model*.safetensors"]


def load_pretrained(
    folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32, revision: str | None = None
) -> Any:
    """Reads a model of any registered family, a tensor at a time, as an `nnx.Module` with dropout off.

    Args:
        folder: Holds `config.json` and safetensors files. If there is no such folder, a name on the Hugging Face hub.
        dtype: The dtype of the weights and the computation. Norms and routers stay float32.
        revision: A branch, tag or commit of a model on the hub. By default, its main branch.

    Raises:
        ValueError: If the config asks for a feature that is not implemented, or the tensors do not fit it.

    Example:
        >>> from jaxmuon.models import load_pretrained
        >>> model = load_pretrained("my-model", dtype="bfloat16")
        >>> model([[1, 2, 3]]).shape  # Logits, as [batch, seq, vocab].
        (1, 3, 256)
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    config = pretrained_config(os.fspath(folder), revision)
    model, weights = abstract_model(config), PretrainedWeights(os.fspath(folder), config)
    for path, variable in variables_by_path(model).items():
        variable.set_value(jnp.asarray(weights.read(path), dtype_of(variable, dtype)))
    if nnx.state(model, nnx.RngState):  # Under `jit`, no weight is drawn on the way to the random streams.
        nnx.update(model, jax.jit(lambda: nnx.state(config.build(nnx.Rngs(0), UNSHARDED), nnx.RngState))())
    model.config = config
    model.eval()
    return model


def save_pretrained(model: Any, folder: str | os.PathLike[str], *, max_shard_bytes: int = SHARD_BYTES) -> None:
    """Writes a Hugging Face folder, replacing any model in it. Weights keep their dtypes.

    Args:
        model: As `load_pretrained` gives it, with its settings as `model.config`.
        folder: Created if need be.
        max_shard_bytes: Larger models are cut into files of at most this size, or of one tensor.

    Example:
        >>> from jaxmuon.models import load_pretrained, save_pretrained
        >>> save_pretrained(load_pretrained("my-model", dtype="bfloat16"), "my-model-bf16")
    """
    params = variables_by_path(model, nnx.Param).values()
    dtype = next((str(param.dtype) for param in params if not declaration_of(param).float32), "float32")
    variables = variables_by_path(model)
    weights = ((path, np.asarray(variable[...])) for path, variable in variables.items())
    dtypes = {path: variable.dtype for path, variable in variables.items()}
    write_model(model.config, weights, dtypes, dtype, Path(folder).expanduser(), max_shard_bytes)


def write_model(
    config: ModelConfig,
    weights: Iterable[tuple[str, np.ndarray]],
    dtypes: Mapping[str, np.dtype],
    dtype: str,
    folder: Path,
    max_shard_bytes: int,
) -> None:
    """Stores each weight in its one of `dtypes`, and kernels and experts as PyTorch holds them, `[n_out, n_in]`."""

    def tensors(path: str, array: np.ndarray) -> Iterator[Tensor]:
        if "{}" in (name := config.tensor_name(path)):
            yield from (Tensor(name.format(expert), matrix.T, dtypes[path]) for expert, matrix in enumerate(array))
        else:
            yield Tensor(name, array.T if path.endswith("/kernel") else array, dtypes[path])

    folder.mkdir(parents=True, exist_ok=True)
    # A loop's variable would keep each weight alive while the next is read.
    write_tensors(itertools.chain.from_iterable(itertools.starmap(tensors, weights)), folder, max_shard_bytes)
    write_config(config, dtype, folder / "config.json")


def pretrained_config(name: str, revision: str | None = None) -> ModelConfig:
    """Its `revision` is the commit that the hub resolved, so that all later files come from the same one."""
    folder, commit = fetch(name, revision, _SETTINGS)

    @functools.cache  # Only if the family asks, since a model without an index must be downloaded to answer.
    def tensor_names() -> Collection[str]:
        return indexed_files(folder) or open_tensors(fetch(name, commit, _WEIGHTS).folder)

    config = read_config(folder / "config.json", name).for_tensors(lambda tensor: tensor in tensor_names())
    return config.model_copy(update={"revision": commit})


def companion_files(name: str, revision: str | None = None) -> dict[str, bytes]:
    """The model's own files that an export must keep, by name. The tokenizer's are not among them."""
    content = generation_config(fetch(name, revision, ["config.json", GENERATION_CONFIG]).folder)
    return {} if content is None else {GENERATION_CONFIG: content}


class PretrainedWeights:
    """A model's files. Opening them checks every tensor's name, shape and type, and reading is left for later."""

    def __init__(self, name: str, config: ModelConfig) -> None:
        self._folder, self._config = fetch(name, config.revision, _SETTINGS + _WEIGHTS).folder, config
        self._files = open_tensors(self._folder)
        self._variables = variables_by_path(abstract_model(config))
        expected = set()
        for path, variable in self._variables.items():
            for tensor, shape in self._tensor_shapes(path).items():
                self._check(tensor, shape, is_float=jnp.issubdtype(variable.dtype, jnp.floating))
                expected.add(tensor)
        if extra := [tensor for tensor in self._files if tensor not in expected and not self._is_spare(tensor)]:
            raise ValueError(f"{self._folder} has the tensor {min(extra)}, for which the model's config has no place.")

    def read(self, path: str, index: tuple[slice, ...] = ()) -> Any:
        """A weight or a shard of it. Of stacked experts, only those in the shard are read."""
        if "{}" in (name := self._config.tensor_name(path)):
            experts = range(self._variables[path].shape[0])[index[0] if index else slice(None)]
            return np.stack([self._tensor(name.format(expert)).T[index[1:]] for expert in experts])
        return (self._tensor(name).T if path.endswith("/kernel") else self._tensor(name))[index]

    def _tensor(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)

    def _tensor_shapes(self, path: str) -> dict[str, tuple[int, ...]]:
        name, shape = self._config.tensor_name(path), self._variables[path].shape
        if "{}" in name:
            experts, n_in, n_out = shape
            return {name.format(expert): (n_out, n_in) for expert in range(experts)}
        return {name: shape[::-1] if path.endswith("/kernel") else shape}

    def _check(self, name: str, shape: tuple[int, ...], is_float: bool) -> None:
        if name not in self._files:
            raise ValueError(f"{self._folder} has no tensor {name}, which the model's config calls for.")
        header = self._files[name].get_slice(name)
        if is_float and header.get_dtype() not in ("BF16", "F16", "F32", "F64"):  # First, as packing changes shapes.
            raise ValueError(
                f"{name} in {self._folder} is quantised as {header.get_dtype()}. Use an unquantised release."
            )
        if (found := tuple(header.get_shape())) != shape:
            raise ValueError(f"{name} in {self._folder} has shape {found}, but the model's config calls for {shape}.")

    def _is_spare(self, name: str) -> bool:
        if self._config.is_unused_tensor(name, self._files.__contains__):
            return True
        original = self._config.copied_tensors().get(name)
        return original is not None and np.array_equal(self._tensor(name), self._tensor(original))
