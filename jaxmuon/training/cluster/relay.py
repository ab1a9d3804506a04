"""Passes a process's standard error on, with one line in place of what XLA prints when another process is lost.

XLA then aborts from a thread of its own, after pages of logs and a stack dump, and Python never hears of it. So this
runs as a script in a process of its own, and imports only the standard library.
"""

import re
import signal
import sys
from collections.abc import Iterable, Iterator

LOST_PROCESS = (
    "jaxmuon: Another process of this run has ended or cannot be reached, so this one stops. Its output may say why. "
    "The same command resumes from the latest checkpoint."
)
_NOT_JOINED = (
    "jaxmuon: The processes did not all join ({cause}). Start them within five minutes, with the same --coordinator "
    "and --processes and each its own --process-id, and let them reach that port."
)
_FIRST_SIGN = re.compile(
    rb"[EW]\d{4} .*(Polled an error from coordination service|Use error polling to propagate|"
    rb"Shutdown barrier in coordination service has failed|cluster registration failed)"
)
_FATAL = re.compile(rb"F\d{4} .*Terminating process because the JAX distributed service.*absl::Status: (\w+): (.*)")
_STATUSES_OF_A_LOSS = (b"UNAVAILABLE", b"INTERNAL", b"CANCELLED", b"UNKNOWN")


def condensed(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The lines up to the first sign of a lost process, and then one more."""
    held = []
    for line in lines:
        if fatal := _FATAL.match(line):
            status, cause = fatal[1], fatal[2].decode(errors="replace").partition(". ")[0].rstrip(".")
            yield f"{LOST_PROCESS if status in _STATUSES_OF_A_LOSS else _NOT_JOINED.format(cause=cause)}\n".encode()
            return
        if line.startswith(LOST_PROCESS.encode()):
            yield line
            return
        if held or _FIRST_SIGN.match(line):
            held.append(line)
        else:
            yield line
    yield from held  # The process did not end as expected, so they may be all that explains it.


def _relay() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # The run outlives these, to save its step.
        signal.signal(number, signal.SIG_IGN)
    try:
        for line in condensed(sys.stdin.buffer):
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()
    finally:
        for _ in sys.stdin.buffer:  # Or the run's next write would fail.
            pass


if __name__ == "__main__":
    _relay()
