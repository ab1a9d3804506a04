"""Where each weight lies, for a model that is larger than one device. The compiler adds the collectives."""

import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmuon.models import ModelConfig
from jaxmuon.models.axes import MeshAxes
from jaxmuon.models.decoder.model import Decoder
from jaxmuon.models.family import abstract_model
from jaxmuon.models.generation.cached import ROWS_AXIS
from jaxmuon.models.weights import declaration_of, variables_by_path
from jaxmuon.training.cluster.devices import start_devices
from jaxmuon.training.cluster.mesh import arrange_devices
from jaxmuon.training.config.settings import MeshConfig

_WEIGHTS_AXIS = "weights"


def stage_meshes(asked: MeshConfig) -> list[Mesh]:
    """One for each stage, or none for one device. It starts JAX, so call it before JAX is used."""
    if asked.context > 1:
        raise ValueError("mesh.context is for training. Give those devices to mesh.tensor.")
    stages = 1 if asked.stage == "auto" else asked.stage
    replicas = asked.replicas
    devices = start_devices(stages * replicas * asked.tensor)
    if asked.data == "auto":
        replicas = max(len(devices) // (stages * asked.tensor), replicas)
    elif asked.stage == "auto":
        stages = max(len(devices) // (replicas * asked.tensor), 1)
    splits_weights = asked.fsdp or asked.expert > asked.tensor
    shape = (stages, 1, replicas * asked.tensor) if splits_weights else (stages, replicas, asked.tensor)
    count = math.prod(shape)
    if count > len(devices):
        raise ValueError(f"The mesh has {count} devices, but there are {len(devices)} ({devices[0].platform}).")
    if count == 1:
        return []
    return [Mesh(own, (ROWS_AXIS, _WEIGHTS_AXIS), (AxisType.Auto,) * 2) for own in arrange_devices(shape, devices)]


def weight_shardings(config: ModelConfig, meshes: list[Mesh]) -> dict[str, jax.sharding.Sharding]:
    """The stages share out the blocks, and the first has the embedding and the head too."""
    if not meshes:
        return {}
    model = abstract_model(config, MeshAxes(tensor=(_WEIGHTS_AXIS,)))
    if not isinstance(model, Decoder):
        raise ValueError(f"{config.model_type} writes on one device only. Leave the mesh out.")
    if len(meshes) > len(model.layers):
        raise ValueError(f"mesh.stage is {len(meshes)}, but the model has only {len(model.layers)} layers.")
    stage_of = {
        f"layers/{n}/{path}": n * len(meshes) // len(model.layers)
        for n, block in enumerate(model.layers)
        for path in variables_by_path(block)
    }
    parts = meshes[0].shape[_WEIGHTS_AXIS]
    return {
        path: NamedSharding(meshes[stage_of.get(path, 0)], _spec(path, variable, parts))
        for path, variable in variables_by_path(model).items()
    }


def _spec(path: str, variable: Any, parts: int) -> PartitionSpec:
    """As under tensor parallelism, if the weight divides. So is each expert, as a few tokens use few of them."""
    declared = declaration_of(variable)
    spec = declared.sharding
    if variable.ndim == 3:
        spec = (
            PartitionSpec(None, _WEIGHTS_AXIS)
            if path.endswith("down_proj")
            else PartitionSpec(None, None, _WEIGHTS_AXIS)
        )
    divides = all(size % parts == 0 for size, axes in zip(variable.shape, spec, strict=False) if axes)
    return spec if divides else PartitionSpec()
