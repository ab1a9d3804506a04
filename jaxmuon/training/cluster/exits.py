"""How a command ends when it is one of several processes."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator

import jax

from jaxmuon.training.cluster.sync import SharedError

# What Gloo and NCCL say when the other end of a collective has gone.
_BROKEN_COLLECTIVE = re.compile(r"Gloo.*(Connection (reset|closed)|Broken pipe)|NCCL.*remote process exited", re.DOTALL)
LOST_PROCESS = (
    "jaxmuon: Another process of this run has ended or cannot be reached, so this one stops. Its output may say why. "
    "The same command resumes from the latest checkpoint."
)


@contextlib.contextmanager
def exiting_with_others() -> Iterator[None]:
    """Processes that end at the same point wait for each other. One that fails alone leaves at once.

    A normal exit would have it wait for the others, which are waiting for it in a collective.
    """
    try:
        yield
    except BaseException as error:
        if jax.distributed.is_initialized() and not _is_shared(error):
            status = _report(error)
            with contextlib.suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)
        raise
    finally:
        jax.distributed.shutdown()


def _is_shared(error: BaseException) -> bool:
    """A signal that was agreed on, a refusal by all, or divergence, which all see in the same metrics."""
    return isinstance(error, SystemExit) and isinstance(error.__context__, SharedError | FloatingPointError | None)


def _report(error: BaseException) -> int:
    """Prints what Python would, and returns the exit status."""
    if _BROKEN_COLLECTIVE.search(str(error)):
        print(LOST_PROCESS, file=sys.stderr)
    elif not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif isinstance(error.code, int):
        return error.code
    else:
        print(error.code, file=sys.stderr)
    return 1
