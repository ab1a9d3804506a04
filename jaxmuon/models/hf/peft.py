"""LoRA adapters to and from the folders that PEFT reads."""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic
import safetensors.numpy
from pydantic import Field, PositiveInt

from jaxmuon.io.writing import write_atomic
from jaxmuon.models.hf.json_files import read_json, to_json
from jaxmuon.models.hf.tensor_files import open_file
from jaxmuon.models.tensors import LowRank

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_BASE_DIGEST = "jaxmuon_base"  # In the file's metadata, since PEFT warns of a setting that it does not know.
_MAX_CONFIG_BYTES = 2**25  # It may name every expert.
# They say how an adapter was trained, or which tensors its file has. Any other setting must be turned off.
_HARMLESS = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("qalora_group_size", "eva_config", "runtime_config"),
}
_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others, such as PiSSA, change the base.
}


class Base(NamedTuple):
    """The model that adapters were trained on: a folder or a name on the hub, and the hash of its tensors if known."""

    name: str
    revision: str | None = None
    digest: str | None = None


class AdapterConfig(pydantic.BaseModel):
    """What changes the logits, under its names in PEFT."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict)
    alpha_pattern: dict[str, float] = Field(default_factory=dict)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, module, self.r)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @pydantic.model_validator(mode="after")
    def _check_patterns(self) -> Self:
        try:
            self.rank_and_scale("")
        except re.error as error:
            raise ValueError(
                f"rank_pattern or alpha_pattern has a key that is no regular expression: {error}"
            ) from None
        return self


def has_adapter(folder: Path) -> bool:
    return os.path.lexists(folder / ADAPTER_CONFIG)


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Raises one `ValueError` that names every setting that is not implemented."""
    path = folder / ADAPTER_CONFIG
    settings = {key: value for key, value in read_json(path, _MAX_CONFIG_BYTES).items() if value is not None}
    refused = [
        f"{key}={reprlib.repr(value)}"
        for key, value in settings.items()
        if value and key not in (*_HARMLESS, *AdapterConfig.model_fields) and value not in _IMPLEMENTED.get(key, ())
    ]
    if refused:
        raise ValueError(
            f"{path} has {', '.join(refused)}, which is not implemented. Merge it with PEFT's merge_and_unload, and "
            "name the saved model."
        )
    try:
        return AdapterConfig.model_validate(settings)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        raise ValueError(": ".join(map(str, [path, *details["loc"][:1], details["msg"]]))) from None


def read_adapter(folder: Path) -> tuple[dict[str, LowRank], str | None]:
    """Its terms by the names of their tensors, and the hash of its base if the file has it."""
    config = read_adapter_config(folder)
    path = folder / ADAPTER_WEIGHTS
    file = open_file(folder, ADAPTER_WEIGHTS)
    factors: dict[str, dict[str, np.ndarray]] = {}
    for name in file.keys():  # noqa: SIM118  It is no dict.
        match = _FACTOR.fullmatch(name)
        if not match:
            raise ValueError(f"{path} has the tensor {name!a}, but only lora_A and lora_B of linear layers are read.")
        factors.setdefault(match["module"], {})[match["factor"]] = file.get_tensor(name)
    if not factors:
        raise ValueError(f"{path} has no tensors, so it would change nothing. Save the adapter again.")
    terms = {}
    for module, pair in factors.items():
        rank, scale = config.rank_and_scale(module)
        shapes = {factor: tensor.shape for factor, tensor in pair.items()}
        if (shapes.get("A", ())[:-1], shapes.get("B", ())[1:]) != ((rank,), (rank,)):
            raise ValueError(f"{path}: {module} has the factors {shapes}, but {ADAPTER_CONFIG} gives it rank {rank}.")
        terms[f"{module}.weight"] = LowRank(pair["A"], pair["B"], scale)
    return terms, (file.metadata() or {}).get(_BASE_DIGEST)


def write_adapter(
    terms: Mapping[str, LowRank], base: Base, dtype: str, folder: Path, companions: Mapping[str, bytes]
) -> None:
    """The `terms` have one rank and scale. The config comes last, so a folder that has it is whole."""
    by_module = {name.removesuffix(".weight"): term for name, term in terms.items()}
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": np.asarray(factor, dtype, order="C")
        for module, term in by_module.items()
        for letter, factor in (("A", term.a), ("B", term.b))
    }
    first = next(iter(terms.values()))
    alpha = round(first.scale * len(first.a), 9)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": len(first.a),
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        # transformers 5 holds a layer's experts as one module. PEFT would leave out any that are named by number.
        "target_modules": list(dict.fromkeys(re.sub(r"\.experts\.\d+\.", ".experts.", name) for name in by_module)),
    }
    weights = safetensors.numpy.save(tensors, metadata={"format": "pt", _BASE_DIGEST: base.digest or ""})
    for name, content in {**companions, ADAPTER_WEIGHTS: weights, ADAPTER_CONFIG: to_json(settings)}.items():
        with write_atomic(folder / name) as file:
            file.write(content)


def _by_pattern(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """As in PEFT, the first key that matches the end of the name counts."""
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)
