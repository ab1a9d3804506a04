"""Steps that the devices have been given, and their metrics once they are done."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax

from jaxmuon.models import Batch
from jaxmuon.training.batches import Samples
from jaxmuon.training.health import diverged
from jaxmuon.training.planning.targets import peak_flops
from jaxmuon.training.reporting.log import StepCallback
from jaxmuon.training.state import TrainState
from jaxmuon.training.step import Metrics, Trainer

MOST_SKIPS = 5  # In a row.


class _Running(NamedTuple):
    step: int
    started: float
    outcome: Future[tuple[Metrics, float]]


class RunningSteps:
    """Reports each step once, in order, and at most one step after it was started.

    Attributes:
        skips: How many of the latest finished steps were skipped.
    """

    def __init__(self, trainer: Trainer, report: StepCallback, first_metrics: dict[str, float]) -> None:
        config, peak = trainer.config, peak_flops(trainer.mesh.devices.flat[0])
        self.skips = 0
        self._report, self._first_metrics = report, first_metrics
        self._running: _Running | None = None
        # Starting a step can block the host, so a thread notes when the one before ends.
        self._waiter, self._last_end = ThreadPoolExecutor(1), -math.inf
        self._tokens = config.batch.size * config.data.seq_len
        self._peak_tokens_per_second = peak and peak * trainer.mesh.size / trainer.model.flops_per_token

    def start(
        self, step: int, train_step: jax.stages.Compiled, state: TrainState, batch: Samples | Batch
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
        metrics: dict[str, float] = {"step": step}
        metrics |= {name: value.item() for name, value in results.items()}
        metrics["tokens_per_second"] = self._tokens / (ended - max(started, self._last_end))
        self._last_end = ended
        if self._peak_tokens_per_second:
            metrics["mfu"] = metrics["tokens_per_second"] / self._peak_tokens_per_second
        self.skips = self.skips + 1 if metrics["skipped"] else 0
        if not self.skips:
            del metrics["skipped"]
        if evaluate:
            metrics |= evaluate()
        self._report(metrics | self._first_metrics if step == 1 else metrics)
        if self.skips == MOST_SKIPS:
            raise diverged(f"in {self.skips} steps in a row, up to step {step}, so the run stops")
        return metrics
