"""How much memory a run may use, and the refusal of one that needs more."""

import math
import os
from typing import Any, NamedTuple

from jaxmuon.training.cluster.devices import FRACTION_VARIABLES, GPU_FRACTION
from jaxmuon.training.cluster.hardware import TARGETS, Target, target_of
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.planning.layouts import LayoutSearch
from jaxmuon.training.planning.memory import bytes_per_device, describe_bytes, estimate_peak, sharding_advice
from jaxmuon.training.step.train_step import TrainStep

_JAX_GPU_FRACTION = 0.75
_LARGEST_GPU_FRACTION = 0.92  # NCCL, cuBLAS and the compiled code need the rest.
_TPU_FRACTION = 0.97
_MOST_DOUBLINGS = 12


class Limit(NamedTuple):
    """The bytes that JAX may use of a device, and the most that a setting could raise them to."""

    bytes: int
    largest: int

    def advice(self, needed: int) -> str:
        """A sentence on that setting, if it would help."""
        if not self.bytes < needed <= self.largest:
            return ""
        variable = next((name for name in FRACTION_VARIABLES if os.environ.get(name)), FRACTION_VARIABLES[0])
        return f"{variable}={_LARGEST_GPU_FRACTION} lets JAX use {describe_bytes(self.largest)}."


def target_limit(target: Target) -> Limit:
    """What a run would take of such a device, in this environment."""
    if target.architecture == "tpu":
        size = int(_TPU_FRACTION * target.memory_bytes)
        return Limit(size, size)
    fraction = _gpu_fraction(otherwise=GPU_FRACTION)
    return Limit(int(fraction * target.memory_bytes), int(_LARGEST_GPU_FRACTION * target.memory_bytes))


def device_limit(devices: list[Any]) -> Limit | None:
    """That of each of this process's devices, if it can be known. Simulated devices share the host's memory."""
    device = devices[0]
    if device.platform == "cpu":
        size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(devices)
        return Limit(size, size)
    size = (device.memory_stats() or {}).get("bytes_limit")
    if size:
        if device.platform != "gpu":
            return Limit(size, size)
        fraction = _gpu_fraction(otherwise=_JAX_GPU_FRACTION)  # A run sets a variable, unless JAX started before it.
        return Limit(size, int(size / fraction * _LARGEST_GPU_FRACTION))
    # An allocator that reserves nothing states no limit, and may take the whole device.
    target = target_of(device)
    return target and Limit(target.memory_bytes, target.memory_bytes)


def check_fits(train_step: TrainStep) -> None:
    """Refuses a run that is certain not to fit, and warns of one that probably will not."""
    devices = train_step.mesh.local_devices
    advice = train_step.layout.fsdp and sharding_advice(train_step)
    if advice:
        log.warning(f"FSDP     {advice}")
    limit = device_limit(devices)
    if limit is None:
        return
    sizes = bytes_per_device(train_step)
    is_cpu = devices[0].platform == "cpu"
    if is_cpu and sizes["total"] <= limit.bytes:  # The estimate is of an accelerator's compiler.
        return
    peak = estimate_peak(train_step)
    if peak <= limit.bytes:
        return
    if is_cpu:
        room = f"the {len(devices)} here share this machine's {describe_bytes(len(devices) * limit.bytes)}"
    else:
        room = f"JAX may use {describe_bytes(limit.bytes)} of each"
    ways_out = f"{limit.advice(peak)} {_layout_that_fits(train_step, limit)}".strip()
    if sizes["total"] <= limit.bytes:
        log.warning(f"Memory   A device needs an estimated {describe_bytes(peak)}, but {room}. {ways_out}")
        return
    total = sizes.pop("total")
    parts = ", ".join(f"{name.replace('_', ' ')} {describe_bytes(size)}" for name, size in sizes.items())
    raise ValueError(
        f"This run cannot fit. A device needs at least {describe_bytes(total)} ({parts}), but {room}. {ways_out}"
    )


def _layout_that_fits(train_step: TrainStep, limit: Limit) -> str:
    """On the run's devices, or else on the fewest more."""
    device = train_step.mesh.local_devices[0]
    count = train_step.mesh.size
    # The speeds of a device that is not known only rank the layouts, so any will do.
    target = target_of(device) or TARGETS["h100"]._replace(architecture=train_step.kernels.architecture or "other")
    search = LayoutSearch(
        train_step.spec, train_step.layout.as_settings(train_step.spec.batch.size), target, limit.bytes
    )
    for doublings in range(1 if device.platform == "cpu" else _MOST_DOUBLINGS):
        devices = count * 2**doublings
        proposals = search.best(devices, 1)
        if proposals:
            ((*_, overrides, peak, _),) = proposals
            subject = f"No layout fits these devices, but on {devices} this" if doublings else "This layout"
            return f"{subject} would fit, at {describe_bytes(peak)}: {' '.join(overrides)}"
    return "No layout fits these devices. `jaxmuon plan --target NAME --devices N` lists those for others."


def _gpu_fraction(otherwise: float) -> float:
    for name in FRACTION_VARIABLES:
        text = os.environ.get(name)
        if text:
            try:
                fraction = float(text)
            except ValueError:
                fraction = math.nan
            if not 0 < fraction < math.inf:
                raise ValueError(f"{name} is {text!r}, but must be a share of a GPU's memory, such as 0.9.")
            return fraction
    return otherwise
