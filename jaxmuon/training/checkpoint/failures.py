"""Turns Orbax's failures into one line."""

import contextlib
import logging
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_DETAILS = re.compile(r" \[(?:[\w ]+='|OS error)")  # TensorStore appends its specs and the lines of its source.
_MOST_CHARACTERS = 400
_SECONDS_TO_SETTLE = 30


def one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    reason = _DETAILS.split(text)[0]
    if len(reason) > _MOST_CHARACTERS:  # The system's own words come last.
        reason = f"{reason[: _MOST_CHARACTERS // 2]}...{reason[-_MOST_CHARACTERS // 2 :]}"
    return f"{type(error).__name__}: {reason}"


@contextlib.contextmanager
def without_orbax_logs() -> Iterator[None]:
    """Each of its threads logs the traceback of an error that is also raised, once for each array."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or "orbax" not in Path(record.pathname).parts

    if not isinstance(sys.unraisablehook, _IgnoreLateCallbacks):  # It stays, as they may come at any later time.
        sys.unraisablehook = _IgnoreLateCallbacks(sys.unraisablehook)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning, r"orbax\.")
    loggers = logging.getLogger(), logging.getLogger("absl")
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


def wait_for_orbax_threads() -> None:
    """When one of a save's threads fails, Orbax leaves the others writing and logging."""
    deadline = time.monotonic() + _SECONDS_TO_SETTLE
    for thread in threading.enumerate():
        if thread.is_alive() and type(thread).__module__.startswith("orbax."):
            threading.Thread.join(thread, max(deadline - time.monotonic(), 0))  # Its own would raise its error.


class _IgnoreLateCallbacks(NamedTuple):
    """Orbax closes its event loop at the first failure, and TensorStore then reports each array that was under way."""

    report: Callable[[Any], object]

    def __call__(self, unraisable: Any) -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            self.report(unraisable)
