"""Where a run's metrics go. Each place is a `Tracker`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

StepCallback = Callable[[dict[str, float]], object]


@runtime_checkable
class Tracker(Protocol):
    """Gets every step once, in order."""

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        """`details` are too many for a line, such as each layer's norms."""

    def flush(self) -> None:
        """Makes what it has been given outlive the machine. A resumed run never gives it those steps again."""

    def close(self) -> None: ...


class Trackers:
    """Several as one."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = trackers

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log(step, metrics, details)

    def flush(self) -> None:
        for tracker in self._trackers:
            tracker.flush()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for tracker in self._trackers:
                closing.callback(tracker.close)


class CallbackTracker:
    """Calls `on_step` until it raises, and keeps that `error` for when the step has been saved."""

    def __init__(self, on_step: StepCallback | None) -> None:
        self._on_step = on_step
        self.error: Exception | None = None

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        if self._on_step and not self.error:
            try:
                self._on_step(dict(metrics))
            except Exception as error:
                self.error = error

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
