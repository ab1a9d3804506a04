"""The weights in a Hugging Face folder, by their paths in the model, with any adapter's terms added."""

import copy
import glob
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import xxhash

from jaxmuon.io.hub import fetch
from jaxmuon.models.family import ModelConfig, abstract_model
from jaxmuon.models.hf.float8_tensors import float8_block, widened
from jaxmuon.models.hf.json_files import read_json
from jaxmuon.models.hf.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Base, has_adapter, read_adapter, read_adapter_config
from jaxmuon.models.hf.tensor_files import INDEX, indexed_files, open_tensors
from jaxmuon.models.tensors import LowRank
from jaxmuon.models.weights import variables_by_path

SETTINGS = ["config.json", INDEX, ADAPTER_CONFIG]
WEIGHTS = ["model*.safetensors"]


def adapters_base(name: str, revision: str | None = None) -> Base | None:
    """If the folder is PEFT's, and has no model of its own, the one that it names."""
    folder, _ = fetch(name, revision, SETTINGS)
    if not has_adapter(folder) or (folder / "config.json").exists():
        return None
    adapter = read_adapter_config(folder)
    try:
        base_folder, commit = fetch(adapter.base_model_name_or_path, adapter.revision, SETTINGS)
        if not (base_folder / "config.json").exists():
            raise ValueError(f"{base_folder} has no config.json.")
    except ValueError as error:
        raise ValueError(
            f"{folder / ADAPTER_CONFIG} names a base that cannot be read. Correct its base_model_name_or_path. {error}"
        ) from None
    return Base(adapter.base_model_name_or_path, commit)


class PretrainedWeights:
    """A model's files. Opening them checks every tensor's name, shape and type, and reading is left for later."""

    def __init__(self, name: str, config: ModelConfig) -> None:
        self._config = config
        self._terms: list[Mapping[str, LowRank]] = []
        base = adapters_base(name, config.revision) or Base(name, config.revision)
        self._open(_fetch_weights(base.name, base.revision))
        if has_adapter(fetch(name, config.revision, SETTINGS).folder):
            folder, _ = fetch(name, config.revision, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
            terms, digest = read_adapter(folder)
            if digest and digest != self.digest():
                raise ValueError(
                    f"{folder / ADAPTER_WEIGHTS} is an adapter of another base: the weights in {self._folder} are not "
                    f"those that it was trained on. Name those as base_model_name_or_path in its {ADAPTER_CONFIG}."
                )
            self._check_terms(terms, folder / ADAPTER_WEIGHTS)
            self._terms = [terms]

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

    def plus(self, terms: Mapping[str, LowRank], source: Path) -> Self:
        """The same files, of which each tensor is read with its term of the adapter in `source`."""
        self._check_terms(terms, source)
        merged = copy.copy(self)
        merged._terms = [*self._terms, terms]
        return merged

    def digest(self) -> str:
        """The hash of the tensors as they are stored, however those are cut into files."""
        return as_digest([self.hash_part(0, 1)])

    def hash_part(self, part: int, parts: int) -> int:
        """That of every so many tensors, so that processes can share the reading."""
        total = 0
        for name in sorted(self._stored)[part::parts]:
            terms = [terms[name] for terms in self._terms if name in terms]
            digest = xxhash.xxh3_128(f"{name} {[term.scale for term in terms]}".encode())  # Stored runs rely on this.
            for array in (self._stored[name].read(), *(factor for term in terms for factor in (term.a, term.b))):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            total += digest.intdigest()
        return total

    def _open(self, folder: Path) -> None:
        config = self._config
        self._folder = folder
        settings = read_json(folder / "config.json")
        stored = open_tensors(folder)
        self._stored = config.tensor_views(stored)
        self._files = config.tensor_views(widened(stored, float8_block(settings)))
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
            original: twin
            for twin, original in config.copied_tensors().items()
            if original not in self._files and twin in self._files and not self._is_unused(twin)
        }
        expected = set()
        for path, variable in self._variables.items():
            for tensor, shape in self._tensor_shapes(path).items():
                stored = self._stored_as.get(tensor, tensor)
                self._check(stored, shape, is_float=jnp.issubdtype(variable.dtype, jnp.floating))
                expected.add(stored)
        for tensor in sorted(self._files.keys() - expected):
            self._check_spare(tensor)

    def _tensor(self, name: str) -> np.ndarray:
        tensor = self._files[self._stored_as.get(name, name)].read()
        for terms in self._terms:
            if name in terms:
                tensor = terms[name].added_to(tensor)
        return tensor

    def _tensor_shapes(self, path: str) -> dict[str, tuple[int, ...]]:
        name = self._config.tensor_name(path)
        shape = self._stored_variables[path].shape
        if "{}" in name:
            experts, n_in, n_out = shape
            return {name.format(expert): (n_out, n_in) for expert in range(experts)}
        return {name: shape[::-1] if path.endswith("/kernel") else shape}

    def _check_terms(self, terms: Mapping[str, LowRank], source: Path) -> None:
        shapes = {name: shape for path in self._variables for name, shape in self._tensor_shapes(path).items()}
        for name, term in terms.items():
            shape = len(term.b), term.a.shape[1]
            if shapes.get(name) != shape and not self._is_unused(name):
                found = f"has shape {shapes[name]}" if name in shapes else "is no weight of its own"
                raise ValueError(
                    f"{source} is an adapter of another base: it adds a matrix {shape} to {name}, which in "
                    f"{self._folder} {found}."
                )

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


def as_digest(parts: Iterable[int]) -> str:
    """From each `hash_part`."""
    return f"{sum(parts) % 2**128:032x}"


def _grown(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """New tokens start at the mean of the others, so that none of their logits is above the largest so far."""
    if weight.shape == shape:
        return weight
    padding = [(0, wanted - stored) for stored, wanted in zip(weight.shape, shape, strict=True)]
    return np.pad(weight.astype(np.float32), padding, mode="mean")


def _fetch_weights(name: str, revision: str | None) -> Path:
    """An index may name files of any name, as where multi-token prediction has one of its own."""
    folder, commit = fetch(name, revision, SETTINGS)
    indexed = sorted(set((indexed_files(folder) or {}).values()))
    return fetch(name, commit, [*SETTINGS, *WEIGHTS, *map(glob.escape, indexed)]).folder
