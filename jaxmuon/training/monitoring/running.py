"""Steps that the devices have been given, and their metrics once they are done."""

import math
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jaxmuon.models import Batch
from jaxmuon.training.checkpoint.health import diverged
from jaxmuon.training.monitoring.routing_watch import RoutingWatch
from jaxmuon.training.monitoring.trackers import Records
from jaxmuon.training.planning.targets import peak_flops
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.batches import Samples
from jaxmuon.training.step.norms import BY_LAYER
from jaxmuon.training.step.train_step import Metrics, Trainer

MOST_SKIPS = 5  # In a row.


class _Running(NamedTuple):
    step: int
    started: float
    outcome: Future[tuple[dict[str, Any], float]]


class RunningSteps:
    """Reports each step once, in order, and at most one step after it was started.

    `first_metrics` join those of step 1, and `inherited_tokens` are those that the weights had seen before it.

    Attributes:
        skips: How many of the latest finished steps were skipped.
    """

    def __init__(
        self, trainer: Trainer, records: Records, first_metrics: dict[str, float], inherited_tokens: int = 0
    ) -> None:
        config, peak = trainer.config, peak_flops(trainer.mesh.devices.flat[0])
        self.skips = 0
        self._records, self._first_metrics, self._inherited_tokens = records, first_metrics, inherited_tokens
        self._layers, self._devices = trainer.norms.layers, trainer.mesh.local_devices
        self._routing = RoutingWatch(config, trainer.model.routers)
        self._clock_start = time.perf_counter() - records.elapsed_seconds
        self._running: _Running | None = None
        # Starting a step can block the host, so a thread notes when the one before ends.
        self._waiter, self._last_end = ThreadPoolExecutor(1), -math.inf
        self._tokens = config.batch.size * config.data.seq_len
        self._peak_tokens_per_second = peak and peak * trainer.mesh.size / trainer.model.flops_per_token

    def start(
        self,
        step: int,
        train_step: Callable[..., tuple[TrainState, Metrics]],
        state: TrainState,
        batch: Samples | Batch,
    ) -> TrainState:
        """Queues a step, and only then waits for the one before."""
        started = time.perf_counter()
        state, results = train_step(state, batch)
        outcome = self._waiter.submit(lambda: (jax.device_get(results), time.perf_counter()))
        self.finish()
        self._running = _Running(step, started, outcome)
        return state

    def finish(self, evaluate: Callable[[], dict[str, float]] | None = None) -> dict[str, float]:
        """Waits for the running step, if there is one, and reports and returns its metrics."""
        if self._running is None:
            return {}
        (step, started, outcome), self._running = self._running, None
        results, ended = outcome.result()
        metrics = self._host_metrics(step, max(started, self._last_end), ended)
        metrics |= {name: value.item() for name, value in results.items() if name not in BY_LAYER}
        self._last_end = ended
        self.skips = self.skips + 1 if metrics["skipped"] else 0
        if not self.skips:
            del metrics["skipped"]
        if evaluate:
            metrics |= evaluate()
        self._records.add(metrics | self._first_metrics if step == 1 else metrics, self._by_layer(results))
        self._routing.observe(metrics)
        if self.skips == MOST_SKIPS:
            raise diverged(f"in {self.skips} steps in a row, up to step {step}, so the run stops")
        return metrics

    def _host_metrics(self, step: int, began: float, ended: float) -> dict[str, float]:
        speed = self._tokens / (ended - began)
        return {
            "step": step,
            "tokens_seen": self._inherited_tokens + step * self._tokens,
            "elapsed_seconds": ended - self._clock_start,
            "peak_memory_bytes": peak_memory(self._devices),
            "tokens_per_second": speed,
        } | ({"mfu": speed / self._peak_tokens_per_second} if self._peak_tokens_per_second else {})

    def _by_layer(self, results: Mapping[str, Any]) -> dict[str, float]:
        return {
            f"{name}/{layer}": value
            for key, name in BY_LAYER.items()
            for layer, value in zip(self._layers, results[key].tolist(), strict=True)
        }


def peak_memory(devices: list[Any]) -> int:
    """The most bytes that any of them has held so far, or if they do not say, as CPUs do not, that the process has."""
    if peak := max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices):
        return peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
