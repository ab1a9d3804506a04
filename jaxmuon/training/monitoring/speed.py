"""The metrics that the host measures: time, speed and memory."""

import resource
import sys
import time
from typing import Any

from jax.sharding import Mesh

from jaxmuon.data import BatchSizes
from jaxmuon.training.cluster.hardware import peak_flops


class Speedometer:
    """Counts on from the `inherited_tokens` of earlier runs, and the `elapsed_seconds` of this run's earlier starts."""

    def __init__(
        self,
        mesh: Mesh,
        sizes: BatchSizes,
        seq_len: int,
        flops_per_token: float,
        inherited_tokens: int,
        elapsed_seconds: float,
    ) -> None:
        self._devices = mesh.local_devices
        self._sizes = sizes
        self._seq_len = seq_len
        self._inherited_tokens = inherited_tokens
        self._clock_start = time.perf_counter() - elapsed_seconds
        peak = peak_flops(mesh.devices.flat[0])
        self._peak_tokens_per_second = peak and peak * mesh.size / flops_per_token

    def metrics(self, step: int, began: float, ended: float) -> dict[str, float]:
        speed = self._sizes.of_step(step) * self._seq_len / (ended - began)
        metrics = {
            "step": step,
            "tokens_seen": self._inherited_tokens + self._sizes.samples(step) * self._seq_len,
            "elapsed_seconds": ended - self._clock_start,
            "peak_memory_bytes": peak_memory(self._devices),
            "tokens_per_second": speed,
        }
        if self._peak_tokens_per_second:
            metrics["mfu"] = speed / self._peak_tokens_per_second
        return metrics


def peak_memory(devices: list[Any]) -> int:
    """The most bytes that any of them has held so far, or if they do not say, as CPUs do not, that the process has."""
    peak = max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices)
    return peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
