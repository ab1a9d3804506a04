"""Turns Orbax's failures into one line."""

import contextlib
import logging
import re
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_DETAILS = re.compile(r" \[(?:[\w ]+='|OS error)")  # TensorStore appends its specs and the lines of its source.
_ORBAX_TASK = re.compile("orbax|tensorstore|ocdbt|zarr3|_wrap_awaitable", re.IGNORECASE)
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

    _ignore_abandoned_tasks()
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


def _ignore_abandoned_tasks() -> None:
    """Orbax closes its event loop at the first failure, and each array that was under way then reports itself.

    That comes whenever it is collected, so these filters stay. They let all else through.
    """
    if not isinstance(sys.unraisablehook, _UnlessFromOrbax):
        sys.unraisablehook = _UnlessFromOrbax(sys.unraisablehook)
    logging.getLogger("asyncio").addFilter(_is_of_other_tasks)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning, r"orbax\.")


def _is_of_other_tasks(record: logging.LogRecord) -> bool:
    return not _ORBAX_TASK.search(f"{record.getMessage()} {record.exc_info}")


class _UnlessFromOrbax(NamedTuple):
    report: Callable[[Any], object]

    def __call__(self, unraisable: Any) -> None:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(unraisable.exc_traceback)]
        code = getattr(unraisable.object, "cr_code", None)
        is_late_callback = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if not (is_late_callback or _ORBAX_TASK.search(f"{files} {code}")):
            self.report(unraisable)
