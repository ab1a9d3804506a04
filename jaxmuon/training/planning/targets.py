"""The device that a plan is for, and stand-ins for those that a step can be compiled for without having one."""

import importlib.util
import logging
import math
from typing import NamedTuple, get_args

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh

from jaxmuon.models.ops import Architecture
from jaxmuon.training.cluster.hardware import TARGETS, Links, Target


class Figures(NamedTuple):
    """What `plan`'s flags of these names say of a device, in the `_UNITS`. None is a flag that was not given."""

    memory: float | None = None
    peak: float | None = None
    link: float | None = None
    link_group: int | None = None
    network: float | None = None
    architecture: str | None = None

    @property
    def are_given(self) -> bool:
        return any(value is not None for value in self)


_LARGEST_FIGURE = 1e9  # Far above any device's, in the flags' units, so that a figure in bytes or FLOPs is refused.
_UNITS = {"memory": "GiB", "peak": "TFLOP/s", "link": "GB/s", "network": "GB/s"}

_GPUS_A_HOST = 8
# The chip of the H100 and the H200, in the form of XLA's GpuTargetConfigProto.
_HOPPER = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 29 }}
gpu_device_info {{
  name: "{name}"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {memory}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_interconnect_info {{ active_links: 18 }}
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.29.0"  cub_version: "3.1.2"
}}
"""


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(
            f"--target is {name!r}, but must be one of {', '.join(TARGETS)}. For another device, give --memory and "
            "--peak."
        )
    return TARGETS[name]


def described_target(name: str, figures: Figures, *, needs_links: bool) -> Target:
    """A known target with the `figures` in place of its own, or else a device of which they are all that is known."""
    if not figures.are_given:
        return find_target(name)
    _check_figures(figures)
    target = TARGETS.get(name)
    if target is None:
        needed = _UNITS if needs_links else ("memory", "peak")
        missing = [f"--{flag} ({_UNITS[flag]})" for flag in needed if getattr(figures, flag) is None]
        if missing:
            raise ValueError(f"This device is none of {', '.join(TARGETS)}, so give its {' and '.join(missing)} too.")
        target = Target((), "other", 0, 0.0, TARGETS["h100"].links)  # Only the search for a layout reads the links.
    links = Links(
        fast=_in_base_units(figures.link, 1e9, target.links.fast),
        group_size=figures.link_group or target.links.group_size,
        network=_in_base_units(figures.network, 1e9, target.links.network),
    )
    return target._replace(
        architecture=figures.architecture or target.architecture,
        memory_bytes=math.ceil(_in_base_units(figures.memory, 2**30, target.memory_bytes)),
        peak_flops=_in_base_units(figures.peak, 1e12, target.peak_flops),
        links=links,
    )


def _check_figures(figures: Figures) -> None:
    for flag, unit in _UNITS.items():
        value = getattr(figures, flag)
        if value is not None and not 1 / _LARGEST_FIGURE < value < _LARGEST_FIGURE:
            raise ValueError(f"--{flag} is {value:g}, but must be a positive number of {unit}, such as 80.")
    if figures.link_group is not None and figures.link_group < 1:
        raise ValueError(f"--link-group is {figures.link_group}, but must be a count of devices, such as 8.")
    architectures = [name for name in get_args(Architecture) if name != "cpu"]
    if figures.architecture not in (None, *architectures):
        raise ValueError(f"--architecture is {figures.architecture!r}, but must be one of {', '.join(architectures)}.")


def _in_base_units(figure: int | float | None, unit: int | float, otherwise: int | float) -> float:
    return float(otherwise if figure is None else figure * unit)


def absent_mesh(name: str, shape: AbstractMesh) -> Mesh:
    """A mesh of GPUs that need not exist, for XLA's GPU compiler. Compile for it with `ABSENT_GPU_OPTIONS`."""
    target = TARGETS.get(name)
    if target is None or target.architecture != "hopper":
        raise ValueError(
            f"--compile cannot compile for {name}. Leave out one of the two, or use --target h100 or h200."
        )
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise ValueError(f"Compiling for {name} needs no GPU, but it needs the GPU compiler: pip install '.[cuda]'.")
    # Without a driver the plugin logs a traceback as it loads, and its compiler works all the same.
    logging.disable(logging.ERROR)
    try:
        jax.devices()
    finally:
        logging.disable(logging.NOTSET)
    each = math.gcd(shape.size, _GPUS_A_HOST)
    description = _HOPPER.format(name=target.device_kinds[0], memory=target.memory_bytes)
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"{shape.size // each}x1x{each}"
    )
    return Mesh(np.reshape(topology.devices, shape.axis_sizes), shape.axis_names, shape.axis_types)
