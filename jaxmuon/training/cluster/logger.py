"""A run's messages, which go to the logger `jaxmuon` from the main process alone."""

import contextlib
import logging
from collections.abc import Iterator

from jaxmuon.io.console import show
from jaxmuon.training.cluster.mesh import is_main_process

log = logging.getLogger("jaxmuon")
log.addFilter(lambda record: is_main_process())


class ConsoleHandler(logging.Handler):
    """Writes to whatever `sys.stdout` is at the time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        show(self.format(record))


@contextlib.contextmanager
def logging_to_console(to_stderr: bool = False) -> Iterator[None]:
    """Shows the messages, unless the caller has given the logger a level or a handler of their own."""
    if log.handlers or log.level != logging.NOTSET:
        yield
        return
    handler = logging.StreamHandler() if to_stderr else ConsoleHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
