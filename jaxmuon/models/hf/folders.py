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

from jaxmuon.io.buckets import writing_folder
from jaxmuon.io.hub import fetch
from jaxmuon.io.paths import as_path, is_in_bucket
from jaxmuon.models.axes import UNSHARDED
from jaxmuon.models.family import ModelConfig, abstract_model
from jaxmuon.models.hf.config_json import config_json, read_config
from jaxmuon.models.hf.generation import GENERATION_CONFIG, generation_config
from jaxmuon.models.hf.pretrained_weights import SETTINGS, WEIGHTS, PretrainedWeights, adapters_base
from jaxmuon.models.hf.tensor_files import indexed_files, open_tensors
from jaxmuon.models.hf.writing import Tensor, write_folder
from jaxmuon.models.weights import declaration_of, dtype_of, variables_by_path

SHARD_BYTES = 5 * 10**9


def load_pretrained(
    folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32, revision: str | None = None
) -> Any:
    """Reads a model of any registered family, a tensor at a time, as an `nnx.Module` with dropout off.

    Args:
        folder: Holds `config.json` and safetensors files, or a LoRA adapter as PEFT saves one, which is then merged
            into its base. If there is no such folder, a name on the Hugging Face hub.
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
    config: ModelConfig,
    weights: Iterable[tuple[str, np.ndarray]],
    dtype: DTypeLike,
    companions: Mapping[str, bytes],
    shardings: Mapping[str, jax.sharding.Sharding] = {},
) -> Any:
    """The model that `load_pretrained` gives, from each of its variables by path."""
    model = abstract_model(config)
    variables = variables_by_path(model)
    for path, weight in weights:
        variables[path].set_value(
            jax.device_put(np.asarray(weight, dtype_of(variables[path], dtype)), shardings.get(path))
        )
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
    folder, commit = fetch(name, revision, SETTINGS)
    base = adapters_base(name, commit)
    if base:
        return pretrained_config(base.name, base.revision).model_copy(update={"revision": commit})

    @functools.cache  # Only if the family asks, since a model without an index must be downloaded to answer.
    def tensor_names() -> Collection[str]:
        return indexed_files(folder) or open_tensors(fetch(name, commit, WEIGHTS).folder)

    def has_tensor(tensor: str) -> bool:
        return tensor in tensor_names() or tensor.removeprefix("model.") in tensor_names()

    config = read_config(folder / "config.json", name).for_tensors(has_tensor)
    return config.model_copy(update={"revision": commit})


def companion_files(name: str, revision: str | None = None) -> dict[str, bytes]:
    """The model's own files that an export must keep, by name. The tokenizer's are not among them."""
    folder, commit = fetch(name, revision, ["config.json", GENERATION_CONFIG])
    base = None if (folder / GENERATION_CONFIG).exists() else adapters_base(name, commit)
    if base:
        return companion_files(base.name, base.revision)
    content = generation_config(folder)
    return {} if content is None else {GENERATION_CONFIG: content}
