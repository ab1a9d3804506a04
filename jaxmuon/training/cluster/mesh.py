"""Lays out the devices of a run, in one process or several."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxtyping import Int, PyTree

from jaxmuon.training.cluster.devices import MAX_CPU_DEVICES, start_devices
from jaxmuon.training.config.files import validated
from jaxmuon.training.config.settings import Config

AXES = ("stage", "data", "expert", "tensor")
BATCH_AXES = ("data", "expert")
_AUTO_STAGES = 2
_AUTO = (AxisType.Auto,) * len(AXES)


def abstract_mesh(config: Config) -> AbstractMesh:
    """The mesh that a config asks for, and with `mesh.data=auto` the smallest that it allows.

    `mesh.expert` takes the tensor axis, and the rest from the data axis.
    """
    stages, replicas, tensor = config.mesh.stage, config.mesh.replicas, config.mesh.tensor
    if stages == "auto":
        stages = max(min(_AUTO_STAGES, config.blocks // config.pipeline.chunks_per_stage), 1)
    expert = max(config.mesh.expert // tensor, 1)
    return AbstractMesh((stages, replicas // expert, expert, tensor), AXES, _AUTO)


def for_devices(config: Config, count: int) -> Config:
    """The config with each `auto` of its mesh resolved for `count` devices. Only `mesh.data=auto` takes them all."""
    mesh, stages = config.mesh, abstract_mesh(config).shape["stage"]
    if mesh.data != "auto":
        is_too_many = mesh.stage == "auto" and stages * mesh.data * mesh.tensor > count
        return _with_mesh(config, 1 if is_too_many else stages, mesh.data)
    if mesh.stage != "auto":
        return _filling(config, stages, count)
    try:
        return _filling(config, stages, count)
    except ValueError:
        return _filling(config, 1, count)


def _filling(config: Config, stages: int, count: int) -> Config:
    replicas, spare = divmod(count, stages * config.mesh.tensor)
    if spare or not replicas:
        raise ValueError(
            f"mesh.data is auto, but {count} devices do not divide into replicas of mesh.stage = {stages} times "
            f"mesh.tensor = {config.mesh.tensor}. Set those two to multiply to a divisor of {count}."
        )
    try:
        return _with_mesh(config, stages, replicas)
    except ValueError as error:
        raise ValueError(f"On {count} devices mesh.data=auto is {replicas}, and then {error}") from None


def _with_mesh(config: Config, stages: int, replicas: int) -> Config:
    return validated(Config, dict(config) | {"mesh": dict(config.mesh) | {"stage": stages, "data": replicas}})


def devices_for(config: Config, processes: int | None = 1) -> list[Any]:
    """Starts JAX. On a machine with only a CPU it makes the devices, a share for each of the `processes` if known."""
    if processes is None:
        return start_devices(1)
    wanted = abstract_mesh(config).size
    if config.mesh.data == "auto":
        wanted = math.lcm(wanted, processes)
    return start_devices(math.ceil(wanted / processes))


def build_mesh(config: Config, processes: int | None = 1) -> Mesh:
    """Lays the devices out on `AXES`. It may have to make them, so call it before JAX is used."""
    devices = devices_for(config, processes)
    config = for_devices(config, len(devices))
    shape = abstract_mesh(config).axis_sizes
    # Every process must take part in every step, so together they use all their devices.
    if len(devices) < (count := math.prod(shape)) or (jax.process_count() > 1 and len(devices) > count):
        own = math.ceil(count / jax.process_count())
        can_simulate = devices[0].platform == "cpu" and len(devices) < count and own <= MAX_CPU_DEVICES
        advice = f" Or set JAX_NUM_CPU_DEVICES={own} before JAX is first used." if can_simulate else ""
        raise ValueError(
            f"mesh.stage = {shape[0]}, mesh.data = {config.mesh.data} and mesh.tensor = {shape[-1]} make {count} "
            f"devices, but there are {len(devices)} ({devices[0].platform}). Set them to multiply to {len(devices)}."
            f"{advice}"
        )
    return Mesh(arrange_devices(shape, devices), AXES, _AUTO)


def arrange_devices(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """As many of the devices as `shape` holds, with the axes that exchange the most on the fastest links."""
    used = devices[: math.prod(shape)]
    # GPUs have a slice for each host, but their order already keeps a host's together.
    slices = len({getattr(device, "slice_index", 0) for device in used}) if used[0].platform == "tpu" else 1
    try:
        if slices == 1:
            return mesh_utils.create_device_mesh(shape, used, allow_split_physical_axes=True)
        across = _across_slices(shape, slices)
        within = [size // parts for size, parts in zip(shape, across, strict=True)]
        return mesh_utils.create_hybrid_device_mesh(within, across, used, allow_split_physical_axes=True)
    except AssertionError:  # This is how JAX says that the chips are not a cuboid.
        raise ValueError(
            f"The mesh takes {len(used)} of the {len(devices)} TPU devices, and they do not form a block of the "
            f"slice's grid. Set mesh.stage, mesh.data and mesh.tensor to multiply to {len(devices)}, or to a power "
            "of two below that."
        ) from None


def _across_slices(shape: tuple[int, ...], slices: int) -> tuple[int, ...]:
    """The network between slices is slow. Stages cross it first, as they pass only activations, and then replicas."""
    stages, replicas, expert, tensor = shape
    by_stage = math.gcd(stages, slices)
    if replicas % (slices // by_stage):
        raise ValueError(
            f"There are {slices} TPU slices of {math.prod(shape) // slices} devices, and only stages and replicas may "
            f"cross them, but a layer is split among {expert * tensor}. Set mesh.tensor and mesh.expert to divisors "
            f"of {math.prod(shape) // slices}."
        )
    return by_stage, slices // by_stage, 1, 1


def linked_neighbours(mesh: Mesh | AbstractMesh) -> int:
    """The size of the largest even groups of the mesh's neighbours that have no network within them."""
    if isinstance(mesh, AbstractMesh):
        return mesh.size
    return math.gcd(*(len(list(devices)) for _, devices in itertools.groupby(mesh.devices.flat, _island)))


def _island(device: Any) -> int:
    """A GPU's slice is its host, or its rack if NVLink joins that. It may hold several processes."""
    return device.process_index if device.platform == "cpu" else getattr(device, "slice_index", 0)


def is_main_process() -> bool:
    """Of several processes, only one logs and writes the run's own files."""
    return jax.process_index() == 0


def own_rows(abstract_batch: PyTree) -> Int[np.ndarray, " rows"]:
    """The rows of a batch that this process's devices hold."""
    batch = jax.tree.leaves(abstract_batch)[0]
    held = batch.sharding.addressable_devices_indices_map(batch.shape).values()
    return np.unique([np.arange(batch.shape[0])[index[0]] for index in held if index])
