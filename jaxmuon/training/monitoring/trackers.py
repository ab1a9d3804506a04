"""Keeps a run's metrics in a file and for TensorBoard."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from jaxmuon.io.writing import writing
from jaxmuon.training.cluster.mesh import is_main_process
from jaxmuon.training.monitoring.console import StepCallback, showing_progress
from jaxmuon.training.monitoring.events import encode_scalars, encode_start, events_file
from jaxmuon.training.run_folder import RunFolder


class Records(NamedTuple):
    """Where a run's metrics go.

    Attributes:
        add: Takes one step's metrics, and further ones for TensorBoard alone.
        sync: Makes those so far outlive the machine.
        elapsed_seconds: The time that the steps on record had taken when this start began.
    """

    add: Callable[[dict[str, float], dict[str, float]], object]
    sync: Callable[[], None]
    elapsed_seconds: float = 0.0


@contextlib.contextmanager
def report_steps(
    folder: RunFolder, done: int, total: int, step_tokens: int, on_step: StepCallback
) -> Iterator[Records]:
    """Metrics that are on record for steps after `done` are dropped first."""
    if not is_main_process():
        yield Records(lambda metrics, details: None, lambda: None)
        return
    with _recording(folder, done, step_tokens) as records, showing_progress(done, total) as show:

        def report(metrics: dict[str, float], details: dict[str, float]) -> None:
            records.add(metrics, details)
            show(metrics)
            on_step(metrics)

        yield records._replace(add=report)


@contextlib.contextmanager
def profiling(folder: Path) -> Iterator[None]:
    jax.profiler.start_trace(folder)
    try:
        yield
    finally:
        try:
            jax.profiler.stop_trace()
        except jax.errors.JaxRuntimeError as error:
            raise OSError(f"Writing the profile in {folder} failed. {error}") from None


@contextlib.contextmanager
def _recording(folder: RunFolder, done: int, step_tokens: int) -> Iterator[Records]:
    def record(metrics: dict[str, float], details: dict[str, float]) -> None:
        finite = _finite(metrics)  # JSON has no NaN.
        add_line(json.dumps(dict.fromkeys(metrics) | finite).encode() + b"\n")
        add_event(encode_scalars(int(finite.pop("step")), finite | _finite(details)))

    def sync() -> None:
        for path in (folder.metrics, events):
            # A mounted bucket uploads a file when it is closed, and may ignore fsync.
            with writing(path), path.open("ab") as again:
                os.fsync(again.fileno())

    with folder.metrics.open("a+b") as file:
        file.seek(0)
        size, elapsed = 0, 0.0
        for line in itertools.takewhile(lambda line: _step_of(line) <= done, file):
            size, elapsed = size + len(line), _elapsed_after(line, elapsed, step_tokens)
        file.truncate(size)
    folder.tensorboard.mkdir(exist_ok=True)
    events = events_file(folder.tensorboard)
    with _appending(folder.metrics) as add_line, _appending(events) as add_event:
        add_event(encode_start(done + 1))
        yield Records(record, sync, elapsed)


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[Callable[[bytes], None]]:
    def append(content: bytes) -> None:
        with writing(path):
            while content:
                content = content[file.write(content) :]

    with path.open("ab", buffering=0) as file:  # Closing a buffer would try again what a full disk has refused.
        yield append


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _elapsed_after(line: bytes, before: float, step_tokens: int) -> float:
    """A run from before the time was logged has only each step's speed."""
    if elapsed := _number(line, b"elapsed_seconds"):
        return elapsed
    speed = _number(line, b"tokens_per_second")
    return before + step_tokens / speed if speed else before


def _step_of(line: bytes) -> float:
    """Infinite for a line that a kill cut short."""
    return _number(line, b"step") if line.endswith(b"\n") else math.inf


def _number(line: bytes, name: bytes) -> float:
    """0 if the line has none. A line that is not valid JSON must not keep a run from resuming."""
    found = re.search(rb'"%s": ?(\d+(?:\.\d+)?(?:e[+-]?\d+)?)' % name, line)
    return float(found[1]) if found else 0
