"""Lays out the devices of a run, in one process or several."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxmuon.training.cluster.devices import MAX_CPU_DEVICES, start_devices
from jaxmuon.training.cluster.layout import AXES, AXIS_NAMES, Layout, resolve_layout
from jaxmuon.training.config.settings import LayoutSettings

_AUTO = (AxisType.Auto,) * len(AXES)


def abstract_mesh(layout: Layout) -> AbstractMesh:
    return AbstractMesh(layout.shape, AXIS_NAMES, _AUTO)


def one_device_mesh() -> Mesh:
    """Of this process's first."""
    return Mesh(np.reshape(jax.local_devices()[:1], Layout().shape), AXIS_NAMES, _AUTO)


def devices_for(asked: LayoutSettings, processes: int | None = 1) -> list[Any]:
    """Starts JAX. On a machine with only a CPU it makes the devices, a share for each of the `processes` if known."""
    if processes is None:
        return start_devices(1)
    wanted = Layout.smallest(asked).devices
    if asked.mesh.data == "auto":
        wanted = math.lcm(wanted, processes)
    return start_devices(math.ceil(wanted / processes))


def build_mesh(asked: LayoutSettings, processes: int | None = 1) -> tuple[Layout, Mesh]:
    """Lays the devices out on `AXES`. It may have to make them, so call it before JAX is used."""
    devices = devices_for(asked, processes)
    layout = resolve_layout(asked, len(devices))
    return layout, mesh_for(layout, devices)


def mesh_for(layout: Layout, devices: list[Any]) -> Mesh:
    is_too_few = len(devices) < layout.devices
    # Every process must take part in every step, so together they use all their devices.
    if is_too_few or (jax.process_count() > 1 and len(devices) > layout.devices):
        own = math.ceil(layout.devices / jax.process_count())
        can_simulate = devices[0].platform == "cpu" and is_too_few and own <= MAX_CPU_DEVICES
        advice = f" Or set JAX_NUM_CPU_DEVICES={own} before JAX is first used." if can_simulate else ""
        context = f", mesh.context = {layout.context}" if layout.context > 1 else ""
        raise ValueError(
            f"mesh.stage = {layout.stage}, mesh.data = {layout.data}{context} and mesh.tensor = {layout.tensor} make "
            f"{layout.devices} devices, but there are {len(devices)} ({devices[0].platform}). Set them to multiply to "
            f"{len(devices)}.{advice}"
        )
    return Mesh(arrange_devices(layout.shape, devices), AXIS_NAMES, _AUTO)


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
    across = []
    left = slices
    for axis, size in zip(AXES, shape, strict=True):
        across.append(math.gcd(size, left) if axis.may_cross_slices else 1)
        left //= across[-1]
    if left > 1:
        layer_parts = math.prod(size for axis, size in zip(AXES, shape, strict=True) if not axis.may_cross_slices)
        raise ValueError(
            f"There are {slices} TPU slices of {math.prod(shape) // slices} devices, and only stages and replicas may "
            f"cross them, but a layer is split among {layer_parts}. Set mesh.tensor and mesh.expert to divisors "
            f"of {math.prod(shape) // slices}."
        )
    return tuple(across)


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
