"""Starts JAX's devices: the machine's accelerators, or simulated ones on its CPU."""

import contextlib
import glob
import importlib.metadata
import os
from typing import Any

import jax

MAX_CPU_DEVICES = 2048  # Each simulated device takes threads.
# JAX takes either name, and refuses to have both.
FRACTION_VARIABLES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
GPU_FRACTION = 0.9  # JAX's own 75% would leave the full-size recipe too little of an H100.
_NVIDIA_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX looks for these. The last is WSL's.
_ASK_FOR_CPU = "To run on the CPU instead, set JAX_PLATFORMS=cpu."


def start_devices(simulated: int) -> list[Any]:
    """The devices of all processes. If JAX has not started yet, this process's CPU counts as so many `simulated` ones.

    Raises:
        ValueError: If an accelerator fails to start. For a GPU, JAX would only log that, and go on with the CPU.
    """
    raise_gpu_fraction()
    simulated = min(simulated, MAX_CPU_DEVICES)
    if max(jax.config.values["jax_num_cpu_devices"], 1) < simulated:
        with contextlib.suppress(RuntimeError):  # JAX has started already, as it may have in a notebook.
            jax.config.update("jax_num_cpu_devices", simulated)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it is told to use a GPU and there is none.
        cause = " ".join(str(error).split()).rstrip(".") or "There are none of the kind that JAX_PLATFORMS names"
        raise ValueError(f"The devices failed to start: {cause}. {_ASK_FOR_CPU}") from None
    if devices[0].platform == "cpu" and _wants_gpu() and _has_cuda_plugin():
        raise ValueError(
            "This machine has an NVIDIA GPU, but JAX failed to start it, and has logged why. The cuda extra needs "
            f"driver 580 or later, and the cuda12 extra 525. {_ASK_FOR_CPU}"
        )
    return devices


def raise_gpu_fraction() -> None:
    """Has JAX take `GPU_FRACTION` of each GPU when it starts, unless the user has chosen a share."""
    # Once JAX has started, the variable would only misstate what it took.
    if not any(map(os.environ.get, FRACTION_VARIABLES)) and not _has_started():
        os.environ[FRACTION_VARIABLES[0]] = str(GPU_FRACTION)


def visible_gpus() -> int:
    """How many NVIDIA GPUs this process may use, without starting them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return 0 if listed in ("", "-1") else len(listed.split(","))
    return len(glob.glob("/dev/nvidia[0-9]*"))


def _has_started() -> bool:
    """JAX has no public name for this, but it refuses another count of CPU devices once it has."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _wants_gpu() -> bool:
    """Whether there is one, and the user has neither chosen a platform nor hidden it."""
    is_chosen = jax.config.values["jax_platforms"] or jax.config.values.get("jax_platform_name")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_chosen and not is_hidden and any(map(os.path.exists, _NVIDIA_DRIVER_FILES))


def _has_cuda_plugin() -> bool:
    return any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))
