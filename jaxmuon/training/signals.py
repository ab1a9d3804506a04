"""Turns SIGTERM, Ctrl-C and a hang-up into a request to stop between two steps."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Yields a function for all processes to call together. It gives the signal that any of them has had, or 0."""
    received = [0]

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A further Ctrl-C ends the process at once.

    def agreed() -> int:
        if jax.process_count() == 1:
            return received[-1]
        return int(multihost_utils.process_allgather(np.int32(received[-1])).max())

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # `nohup` ignores it.
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
    try:
        yield agreed
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
