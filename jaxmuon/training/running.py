"""Steps that the devices have been given, and their metrics once they are done."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jaxmuon.models import Batch
from jaxmuon.training.checkpoint.health import diverged
from jaxmuon.training.monitoring.divergence import where_non_finite
from jaxmuon.training.monitoring.speed import Speedometer
from jaxmuon.training.monitoring.trackers import Tracker
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.batches import Samples
from jaxmuon.training.step.by_layer import ByLayer
from jaxmuon.training.step.train_step import Metrics

MOST_SKIPS = 5  # In a row.


class _Running(NamedTuple):
    step: int
    started: float
    outcome: Future[tuple[dict[str, Any], float]]


class RunningSteps:
    """Gives the tracker each step once, in order, and at most one step after it was started.

    `first_metrics` join those of step 1.

    Attributes:
        skips: How many of the latest finished steps were skipped.
    """

    def __init__(
        self,
        program: Callable[..., tuple[TrainState, Metrics]],
        tracker: Tracker,
        speedometer: Speedometer,
        first_metrics: dict[str, float],
    ) -> None:
        self.skips = 0
        self._program = program
        self._tracker = tracker
        self._speedometer = speedometer
        self._first_metrics = first_metrics
        self._running: _Running | None = None
        self._waiter = ThreadPoolExecutor(1)  # Starting a step can block the host, so this notes when the last ends.
        self._last_end = -math.inf
        self._first_fault = ""

    def start(self, step: int, state: TrainState, batch: Samples | Batch) -> TrainState:
        """Queues a step, and only then waits for the one before."""
        started = time.perf_counter()
        state, results = self._program(state, batch)
        outcome = self._waiter.submit(lambda: (jax.device_get(results), time.perf_counter()))
        self.finish()
        self._running = _Running(step, started, outcome)
        return state

    def finish(self, evaluate: Callable[[], dict[str, float]] | None = None) -> dict[str, float]:
        """Waits for the running step, if there is one, and reports and returns its metrics."""
        if self._running is None:
            return {}
        step, started, outcome = self._running
        self._running = None
        results, ended = outcome.result()
        metrics = self._speedometer.metrics(step, max(started, self._last_end), ended)
        metrics |= {name: value.item() for name, value in results.items() if not isinstance(value, ByLayer)}
        self._last_end = ended
        self.skips = self.skips + 1 if metrics["skipped"] else 0
        if not self.skips:
            del metrics["skipped"]
        if evaluate:
            metrics |= evaluate()
        if step == 1:
            metrics |= self._first_metrics
        details = _by_layer(results)
        self._tracker.log(step, metrics, details)
        if self.skips == 1:
            self._first_fault = where_non_finite(metrics, details)
        if self.skips == MOST_SKIPS:
            raise diverged(f"in {self.skips} steps in a row, up to step {step}{self._first_fault}, so the run stops")
        return metrics

    def flush(self) -> None:
        self._tracker.flush()


def _by_layer(results: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{key.removesuffix('/by_layer')}/{layer}": value
        for key, result in results.items()
        if isinstance(result, ByLayer)
        for layer, value in zip(result.layers, result.tolist(), strict=True)
    }
