"""TensorBoard's events and profiles. tensorboardX's `SummaryWriter` has a thread that hangs a run on a full disk."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
from tensorboardX.proto.event_pb2 import Event, SessionLog  # pyright: ignore[reportAttributeAccessIssue]
from tensorboardX.proto.summary_pb2 import Summary  # pyright: ignore[reportAttributeAccessIssue]
from tensorboardX.record_writer import RecordWriter

from jaxmuon.io.writing import writing
from jaxmuon.training.monitoring.metrics_file import upload

_SECONDS_BETWEEN_WRITES = 5


class TensorBoardTracker:
    """Has TensorBoard forget what earlier files say of the steps after those that are `done`."""

    def __init__(self, folder: Path, done: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = events_file(folder)
        self._writer = RecordWriter(str(self._path.absolute()))
        self._next_write_at = 0.0
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=done + 1, session_log=SessionLog(status=SessionLog.START)))

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        scalars = {name: value for name, value in {**metrics, **details}.items() if name != "step"}
        values = [
            Summary.Value(tag=name, simple_value=value) for name, value in scalars.items() if math.isfinite(value)
        ]
        self._write(Event(step=step, summary=Summary(value=values)))
        if time.monotonic() >= self._next_write_at:
            self._empty_buffer()

    def flush(self) -> None:
        self._empty_buffer()
        upload(self._path)

    def close(self) -> None:
        with writing(self._path):
            self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with writing(self._path):
            self._writer.write(event.SerializeToString())

    def _empty_buffer(self) -> None:
        with writing(self._path):
            self._writer.flush()
        self._next_write_at = time.monotonic() + _SECONDS_BETWEEN_WRITES


def events_file(folder: Path) -> Path:
    """A new one. TensorBoard reads them in the order of their names."""
    return folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"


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
