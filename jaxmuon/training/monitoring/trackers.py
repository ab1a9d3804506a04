"""Where a run's metrics go. Each place is a `Tracker`."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from jaxmuon.io.paths import reason
from jaxmuon.training.cluster.logger import log

_MOST_WAITING = 10_000
_SECONDS_TO_CATCH_UP = 30

StepCallback = Callable[[dict[str, float]], object]


@runtime_checkable
class Tracker(Protocol):
    """Gets every step in order. After a rollback it is closed, and a new one gets the steps from there on."""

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
            for tracker in reversed(self._trackers):  # So that they close in order.
                closing.callback(tracker.close)


class BackgroundTracker:
    """Opens and feeds a tracker in a thread, so that one which fails or hangs costs a warning and not the run."""

    def __init__(self, name: str, open_tracker: Callable[[], Tracker]) -> None:
        self._name = name
        self._has_warned = False
        self._calls: queue.SimpleQueue[Callable[[Tracker], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[open_tracker], daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        self._send(lambda tracker: tracker.log(step, metrics, details))

    def flush(self) -> None:
        self._send(lambda tracker: tracker.flush())

    def close(self) -> None:
        self._calls.put(lambda tracker: tracker.close())
        self._calls.put(None)
        self._thread.join(_SECONDS_TO_CATCH_UP)
        if self._thread.is_alive():
            self._warn("It has not caught up.")

    def _send(self, call: Callable[[Tracker], None]) -> None:
        if self._calls.qsize() < _MOST_WAITING:
            self._calls.put(call)
        else:
            self._warn("It has fallen far behind.")

    def _serve(self, open_tracker: Callable[[], Tracker]) -> None:
        with self._warning_of_errors():
            tracker = open_tracker()
            for call in iter(self._calls.get, None):
                with self._warning_of_errors():  # A server may come back.
                    call(tracker)

    @contextlib.contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(reason(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"The tracker {self._name} will lack some steps, all of which are in metrics.jsonl. {cause}")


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
