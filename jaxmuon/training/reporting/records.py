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

from jaxmuon.training.folder import RunFolder
from jaxmuon.training.mesh import is_main_process
from jaxmuon.training.reporting.events import encode_scalars, encode_start, events_file
from jaxmuon.training.reporting.log import StepCallback, showing_progress
from jaxmuon.training.writing import writing


class Records(NamedTuple):
    """Where a run's metrics go.

    Attributes:
        add: Takes one step's metrics.
        sync: Makes those so far outlive the machine.
    """

    add: StepCallback
    sync: Callable[[], None]


@contextlib.contextmanager
def report_steps(folder: RunFolder, done: int, total: int, on_step: StepCallback) -> Iterator[Records]:
    """Metrics that are on record for steps after `done` are dropped first."""
    if not is_main_process():
        yield Records(lambda metrics: None, lambda: None)
        return
    with _recording(folder, done) as records, showing_progress(done, total) as show:

        def report(metrics: dict[str, float]) -> None:
            records.add(metrics)
            show(metrics)
            on_step(metrics)

        yield Records(report, records.sync)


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
def _recording(folder: RunFolder, done: int) -> Iterator[Records]:
    def record(metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN.
        add_line(json.dumps(dict.fromkeys(metrics) | finite).encode() + b"\n")
        add_event(encode_scalars(int(finite.pop("step")), finite))

    def sync() -> None:
        for path in (folder.metrics, events):
            # A mounted bucket uploads a file when it is closed, and may ignore fsync.
            with writing(path), path.open("ab") as again:
                os.fsync(again.fileno())

    with folder.metrics.open("a+b") as file:
        file.seek(0)
        file.truncate(sum(map(len, itertools.takewhile(lambda line: _step_of(line) <= done, file))))
    folder.tensorboard.mkdir(exist_ok=True)
    events = events_file(folder.tensorboard)
    with _appending(folder.metrics) as add_line, _appending(events) as add_event:
        add_event(encode_start(done + 1))
        yield Records(record, sync)


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[Callable[[bytes], None]]:
    def append(content: bytes) -> None:
        with writing(path):
            while content:
                content = content[file.write(content) :]

    with path.open("ab", buffering=0) as file:  # Closing a buffer would try again what a full disk has refused.
        yield append


def _step_of(line: bytes) -> float:
    """Infinite for a line that a kill cut short."""
    found = re.search(rb'"step": ?(\d+)', line)
    return math.inf if not line.endswith(b"\n") else int(found[1]) if found else 0
