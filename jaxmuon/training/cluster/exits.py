"""How a command ends when it is one of several processes."""

import contextlib
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Iterator

import jax

from jaxmuon.training.cluster import relay
from jaxmuon.training.cluster.sync import SharedError

# What Gloo and NCCL say when the other end of a collective has gone.
_BROKEN_COLLECTIVE = re.compile(r"Gloo.*(Connection (reset|closed)|Broken pipe)|NCCL.*remote process exited", re.DOTALL)
_STDERR = 2
_SECONDS_TO_DRAIN = 5


@contextlib.contextmanager
def exiting_with_others() -> Iterator[None]:
    """Processes that end at the same point wait for each other. One that fails alone leaves at once.

    A normal exit would have it wait for the others, which are waiting for it in a collective.
    """
    original, process = os.dup(_STDERR), _start_relay()
    try:
        yield
    except BaseException as error:
        if jax.distributed.is_initialized() and not _is_shared(error):
            status = _report(error)
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            _end_relay(process, os.open(os.devnull, os.O_WRONLY))  # XLA may yet find out, and dump its stack.
            os._exit(status)
        raise
    finally:
        jax.distributed.shutdown()
        _end_relay(process, original)


def _is_shared(error: BaseException) -> bool:
    """A signal that was agreed on, a refusal by all, or divergence, which all see in the same metrics."""
    return isinstance(error, SystemExit) and isinstance(error.__context__, SharedError | FloatingPointError | None)


def _report(error: BaseException) -> int:
    """Prints what Python would, and returns the exit status."""
    if _BROKEN_COLLECTIVE.search(str(error)):
        print(relay.LOST_PROCESS, file=sys.stderr)
    elif not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif isinstance(error.code, int):
        return error.code
    else:
        print(error.code, file=sys.stderr)
    return 1


def _start_relay() -> subprocess.Popen[bytes]:
    """Sends standard error through `relay.py`, for XLA's threads too."""
    reading, writing = os.pipe()
    process = subprocess.Popen([sys.executable, "-I", "-S", relay.__file__], stdin=reading, start_new_session=True)
    os.dup2(writing, _STDERR)
    os.close(reading)
    os.close(writing)
    return process


def _end_relay(process: subprocess.Popen[bytes], stderr: int) -> None:
    """Waits for its last lines, as a container would end it together with this process."""
    sys.stderr.flush()
    os.dup2(stderr, _STDERR)
    os.close(stderr)
    with contextlib.suppress(subprocess.TimeoutExpired):  # A child of ours may still hold the pipe.
        process.wait(_SECONDS_TO_DRAIN)
