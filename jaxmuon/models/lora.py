"""Which of a model's weights get adapters, and what those add to the tensors of its files."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxmuon.models.family import ModelConfig, abstract_model
from jaxmuon.models.layers.adapter import Adapter
from jaxmuon.models.layers.experts.moe import Experts
from jaxmuon.models.layers.linear import Linear
from jaxmuon.models.settings import LoraConfig
from jaxmuon.models.tensors import LowRank
from jaxmuon.models.weights import declaration_of, variables_by_path

__all__ = ["add_adapters", "low_rank_terms"]


def add_adapters(model: nnx.Module, lora: LoraConfig) -> dict[str, tuple[str, str]]:
    """Changes an abstract model. Returns, for the path of each weight that has an adapter, the paths of its factors."""
    if lora.rank is None:
        return {}
    owners = _adaptable(model)
    factors = {}
    for path in _targets(owners, lora):
        parent, _, name = path.rpartition("/")
        owner = owners[path]
        weight = getattr(owner, name)
        adapter = Adapter(weight, lora.rank, lora.scale)
        if isinstance(owner, Linear):
            owner.adapter = adapter
            place = f"{parent}/adapter"
        else:
            owner.adapters = nnx.Dict({**owner.adapters, name: adapter})  # pyright: ignore[reportAttributeAccessIssue]
            weight.set_metadata(declaration=dataclasses.replace(declaration_of(weight), in_place=False))
            place = f"{parent}/adapters/{name}"
        factors[path] = f"{place}/lora_a", f"{place}/lora_b"
    return factors


def low_rank_terms(config: ModelConfig, lora: LoraConfig, weights: Mapping[str, np.ndarray]) -> dict[str, LowRank]:
    """By the name of the tensor that each adds to. `weights` has the trained factors, by path."""
    terms = {}
    for path, factors in add_adapters(abstract_model(config), lora).items():
        name = config.tensor_name(path)
        a, b = (weights[factor].mT for factor in factors)
        if "{}" in name:
            terms |= {name.format(expert): LowRank(a[expert], b[expert], lora.scale) for expert in range(len(a))}
        else:
            terms[name] = LowRank(a, b, lora.scale)
    return terms


def _adaptable(model: nnx.Module) -> dict[str, Any]:
    """The module of each weight that can have an adapter, by that weight's path."""
    owners = {}
    for keys, module in nnx.iter_modules(model):
        if isinstance(module, Linear | Experts):
            names = ["kernel"] if isinstance(module, Linear) else variables_by_path(module)
            owners |= {"/".join(map(str, (*keys, name))): module for name in names}
    return owners


def _targets(owners: Mapping[str, Any], lora: LoraConfig) -> list[str]:
    if not owners:
        raise ValueError("lora.rank is set, but this model has none of jaxmuon's own projections. Set it to null.")
    if lora.targets is None:
        return [path for path, module in owners.items() if isinstance(module, Linear)]
    chosen = set()
    for glob in lora.targets:
        matches = _matching(glob, owners)
        if not matches:
            names = sorted({path.removesuffix("/kernel").rpartition("/")[2] for path in owners})
            example = glob if glob in names else names[0]
            raise ValueError(
                f"lora.targets has {glob!r}, which matches no projection. Give globs over whole paths, such as "
                f"'*/{example}'. This model's end in {', '.join(names)}."
            )
        chosen.update(matches)
    return [path for path in owners if path in chosen]


def _matching(glob: str, paths: Collection[str]) -> list[str]:
    """A glob may name a projection or its kernel."""
    return [path for path in paths if any(fnmatch.fnmatchcase(x, glob) for x in (path, path.removesuffix("/kernel")))]
