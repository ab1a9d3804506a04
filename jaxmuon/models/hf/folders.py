"""Models to and from the folders that transformers reads."""

import functools
import glob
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

from jaxmuon.io.buckets import writing_folder
from jaxmuon.io.hub import fetch
from jaxmuon.io.paths import as_path, is_in_bucket
from jaxmuon.models.axes import UNSHARDED
from jaxmuon.models.family import ModelConfig, abstract_model
from jaxmuon.models.hf.config_json import config_json, read_config
from jaxmuon.models.hf.float8_tensors import float8_block, widened
from jaxmuon.models.hf.generation import GENERATION_CONFIG, generation_config
from jaxmuon.models.hf.json_files import read_json
from jaxmuon.models.hf.tensor_files import INDEX, indexed_files, open_tensors
from jaxmuon.models.hf.writing import Tensor, write_folder
from jaxmuon.models.weights import declaration_of, dtype_of, variables_by_path

SHARD_BYTES = 5 * 10**9
_SETTINGS = ["config.json", INDEX]
_WEIGHTS = ["model*.safetensors"]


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
    companions = companion_files(os.fspath(folder), config.revision)
    return model_with(config, PretrainedWeights(os.fspath(folder), config).read_all(), dtype, companions)


def model_with(
    config: ModelConfig, weights: Iterable[tuple[str, np.ndarray]], dtype: DTypeLike, companions: Mapping[str, bytes]
) -> Any:
    """The model that `load_pretrained` gives, from each of its variables by path."""
    model = abstract_model(config)
    variables = variables_by_path(model)
    for path, weight in weights:
        variables[path].set_value(jnp.asarray(weight, dtype_of(variables[path], dtype)))
        del weight  # Before the next is read.
    if nnx.state(model, nnx.RngState):  # Under `jit`, no weight is drawn on the way to the random streams.
        nnx.update(model, jax.jit(lambda: nnx.state(config.build(nnx.Rngs(0), UNSHARDED), nnx.RngState))())
    model.config = config
    if companions:
        model.companion_files = tuple(companions.items())  # What Flax does not trace must be hashable.
    model.eval()
    return model


def save_pretrained(model: Any, folder: str | os.PathLike[str], *, max_shard_bytes: int = SHARD_BYTES) -> None:
    """Writes a Hugging Face folder, replacing any model in it. Weights keep their dtypes.

    A model from `load_pretrained` keeps its generation config too.

    Args:
        model: As `load_pretrained` gives it, with its settings as `model.config`.
        folder: Created if need be.
        max_shard_bytes: Larger models are cut into files of at most this size, or of one tensor.

    Raises:
        OSError: If the disk is full. Any earlier model in the folder is then as it was.

    Example:
        >>> from jaxmuon.models import load_pretrained, save_pretrained
        >>> save_pretrained(load_pretrained("my-model", dtype="bfloat16"), "my-model-bf16")
    """
    params = variables_by_path(model, nnx.Param).values()
    dtype = next((str(param.dtype) for param in params if not declaration_of(param).float32), "float32")
    variables = variables_by_path(model)
    weights = ((path, np.asarray(variable[...])) for path, variable in variables.items())
    dtypes = {path: variable.dtype for path, variable in variables.items()}
    companions = dict(getattr(model, "companion_files", ()))
    target = as_path(folder)
    if is_in_bucket(target) and (target / "config.json").exists():
        raise ValueError(f"{target} has a model, which a bucket cannot replace as a whole. Name a new folder.")
    with writing_folder(target, last="config.json") as local:
        write_model(model.config, weights, dtypes, dtype, local, max_shard_bytes, companions)


def write_model(
    config: ModelConfig,
    weights: Iterable[tuple[str, np.ndarray]],
    dtypes: Mapping[str, np.dtype],
    dtype: str,
    folder: Path,
    max_shard_bytes: int,
    companions: Mapping[str, bytes] = {},
) -> None:
    """Stores each weight in its one of `dtypes`, and kernels and experts as PyTorch holds them, `[n_out, n_in]`.

    `companions` are further files, by their paths in the folder.
    """

    def tensors(path: str, array: np.ndarray) -> Iterator[Tensor]:
        name = config.tensor_name(path)
        if "{}" in name:
            yield from (Tensor(name.format(expert), matrix.T, dtypes[path]) for expert, matrix in enumerate(array))
        else:
            yield Tensor(name, array.T if path.endswith("/kernel") else array, dtypes[path])

    small_files = {**companions, "config.json": config_json(config, dtype)}
    # A loop's variable would keep each weight alive while the next is read.
    all_tensors = itertools.chain.from_iterable(itertools.starmap(tensors, weights))
    write_folder(all_tensors, small_files, folder, max_shard_bytes)


def pretrained_config(name: str, revision: str | None = None) -> ModelConfig:
    """Its `revision` is the commit that the hub resolved, so that all later files come from the same one."""
    folder, commit = fetch(name, revision, _SETTINGS)

    @functools.cache  # Only if the family asks, since a model without an index must be downloaded to answer.
    def tensor_names() -> Collection[str]:
        return indexed_files(folder) or open_tensors(fetch(name, commit, _WEIGHTS).folder)

    def has_tensor(tensor: str) -> bool:
        return tensor in tensor_names() or tensor.removeprefix("model.") in tensor_names()

    config = read_config(folder / "config.json", name).for_tensors(has_tensor)
    return config.model_copy(update={"revision": commit})


def companion_files(name: str, revision: str | None = None) -> dict[str, bytes]:
    """The model's own files that an export must keep, by name. The tokenizer's are not among them."""
    content = generation_config(fetch(name, revision, ["config.json", GENERATION_CONFIG]).folder)
    return {} if content is None else {GENERATION_CONFIG: content}


class PretrainedWeights:
    """A model's files. Opening them checks every tensor's name, shape and type, and reading is left for later."""

    def __init__(self, name: str, config: ModelConfig) -> None:
        self._folder = _fetch_weights(name, config.revision)
        self._config = config
        settings = read_json(self._folder / "config.json")
        self._files = config.tensor_views(widened(open_tensors(self._folder), float8_block(settings)))
        for tensor in config.required_tensors():
            self._check_present(tensor)
        self._variables = variables_by_path(abstract_model(config))
        self._stored_variables = self._variables
        stored_vocab_size = settings.get("vocab_size")
        if isinstance(stored_vocab_size, int) and 0 < stored_vocab_size < config.vocab_size:
            stored_config = config.model_copy(update={"vocab_size": stored_vocab_size})
            self._stored_variables = variables_by_path(abstract_model(stored_config))
        # A tied weight may be stored under any of its names.
        self._stored_as = {
            original: copy
            for copy, original in config.copied_tensors().items()
            if original not in self._files and copy in self._files and not self._is_unused(copy)
        }
        expected = set()
        for path, variable in self._variables.items():
            for tensor, shape in self._tensor_shapes(path).items():
                stored = self._stored_as.get(tensor, tensor)
                self._check(stored, shape, is_float=jnp.issubdtype(variable.dtype, jnp.floating))
                expected.add(stored)
        for tensor in sorted(self._files.keys() - expected):
            self._check_spare(tensor)

    def read(self, path: str, index: tuple[slice, ...] = ()) -> Any:
        """A weight or a shard of it. Of stacked experts, only those in the shard are read."""
        name = self._config.tensor_name(path)
        if "{}" in name:
            experts = range(self._variables[path].shape[0])[index[0] if index else slice(None)]
            return np.stack([self._tensor(name.format(expert)).T[index[1:]] for expert in experts])
        weight = self._tensor(name).T if path.endswith("/kernel") else self._tensor(name)
        return _grown(weight, self._variables[path].shape)[index]

    def read_all(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((path, self.read(path)) for path in self._variables)

    def _tensor(self, name: str) -> np.ndarray:
        return self._files[self._stored_as.get(name, name)].read()

    def _tensor_shapes(self, path: str) -> dict[str, tuple[int, ...]]:
        name = self._config.tensor_name(path)
        shape = self._stored_variables[path].shape
        if "{}" in name:
            experts, n_in, n_out = shape
            return {name.format(expert): (n_out, n_in) for expert in range(experts)}
        return {name: shape[::-1] if path.endswith("/kernel") else shape}

    def _check_present(self, name: str) -> None:
        if name not in self._files:
            raise ValueError(f"{self._folder} has no tensor {name}, which the model's config calls for.")

    def _check(self, name: str, shape: tuple[int, ...], is_float: bool) -> None:
        self._check_present(name)
        found = self._files[name]
        if is_float and found.dtype not in ("BF16", "F16", "F32", "F64"):  # First, as packing changes shapes.
            raise ValueError(f"{name} in {self._folder} is quantised as {found.dtype}. Use an unquantised release.")
        if found.shape != shape:
            raise ValueError(
                f"{name} in {self._folder} has shape {found.shape}, but the model's config calls for {shape}."
            )

    def _is_unused(self, name: str) -> bool:
        return self._config.is_unused_tensor(name, self._files.__contains__)

    def _check_spare(self, name: str) -> None:
        if self._is_unused(name):
            return
        original = self._config.copied_tensors().get(name)
        if original is None:
            shown = name if name.isprintable() else ascii(name)
            raise ValueError(f"{self._folder} has the tensor {shown}, for which the model's config has no place.")
        values = self._tensor(original)
        self._check(name, values.shape, is_float=jnp.issubdtype(values.dtype, jnp.floating))
        if not np.array_equal(self._tensor(name), values):
            raise ValueError(
                f"{self._folder} has the tensor {name}, which differs from {original} although the model's config "
                "ties them. Untie them there, or remove the one that is stale."
            )


def _grown(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """New tokens start at the mean of the others, so that none of their logits is above the largest so far."""
    if weight.shape == shape:
        return weight
    padding = [(0, wanted - stored) for stored, wanted in zip(weight.shape, shape, strict=True)]
    return np.pad(weight.astype(np.float32), padding, mode="mean")


def _fetch_weights(name: str, revision: str | None) -> Path:
    """An index may name files of any name, as where multi-token prediction has one of its own."""
    folder, commit = fetch(name, revision, _SETTINGS)
    indexed = sorted(set((indexed_files(folder) or {}).values()))
    return fetch(name, commit, [*_SETTINGS, *_WEIGHTS, *map(glob.escape, indexed)]).folder
