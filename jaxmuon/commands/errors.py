"""How a command ends when something is wrong."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Here a `ValueError` is the user's mistake. Anywhere else, or in a model's code, it keeps its traceback."""
    try:
        yield
    except ValueError as error:
        fail(error)


@contextlib.contextmanager
def tidying_on_signals() -> Iterator[None]:
    """Has them unwind the stack as Ctrl-C does, so that temporary files are removed."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def fail(error: Exception) -> NoReturn:
    family = sys.modules.get("jaxmuon.models.family")
    if family and family.is_from_model_code(error):
        raise error
    sys.exit(f"jaxmuon: {error}")
