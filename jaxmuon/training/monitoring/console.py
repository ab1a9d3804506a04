"""A run's messages, which go to the logger `jaxmuon`, and its progress."""

import collections
import contextlib
import datetime
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from jaxmuon.io.console import show
from jaxmuon.training.cluster.mesh import is_main_process

StepCallback = Callable[[dict[str, float]], object]

log = logging.getLogger("jaxmuon")
log.addFilter(lambda record: is_main_process())

_SECONDS_BETWEEN_LINES = 10
_STEPS_TIMED = 50
_SUMMARY = "lm loss {lm_loss:.3f}  grad norm {grad_norm:.2f}  {tokens_per_second:,.0f} tokens/s"


class _Console(logging.Handler):
    """Writes to whatever `sys.stdout` is at the time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        show(self.format(record))


@contextlib.contextmanager
def logging_to_console(to_stderr: bool = False) -> Iterator[None]:
    """Shows the messages, unless the caller has given the logger a level or a handler of their own."""
    if log.handlers or log.level != logging.NOTSET:
        yield
        return
    log.addHandler(handler := logging.StreamHandler() if to_stderr else _Console())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True


@contextlib.contextmanager
def timing_compilation() -> Iterator[None]:
    """A clock runs on a terminal. Anywhere, a line then gives the time."""
    clock = Progress(SpinnerColumn(), TextColumn("Compiling and loading"), TimeElapsedColumn(), transient=True)
    clock.add_task("", total=None)
    began = time.monotonic()
    with clock if _is_shown(clock) else contextlib.nullcontext():
        yield
    log.info(f"Compiled and loaded in {time.monotonic() - began:.1f} s.")


@contextlib.contextmanager
def showing_progress(done: int, total: int) -> Iterator[StepCallback]:
    """Yields a function of each step's metrics. It moves a bar on a terminal, and else logs a line now and then."""
    progress = Progress(BarColumn(12), MofNCompleteColumn(), TextColumn("{task.description}"), transient=True)
    task = progress.add_task("", total=total, completed=done)
    has_bar = _is_shown(progress)
    times, next_line_at = collections.deque([time.monotonic()], _STEPS_TIMED), 0.0

    def update(metrics: dict[str, float]) -> None:
        nonlocal next_line_at
        times.append(now := time.monotonic())
        pace = statistics.median(end - start for start, end in itertools.pairwise(times))
        left = datetime.timedelta(seconds=round(pace * (total - metrics["step"])))
        mfu = f"  MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
        summary = f"{_SUMMARY.format(**metrics)}{mfu}  {left} left"
        progress.update(task, advance=1, description=summary)
        news = _validation_losses(metrics)
        news += "  skipped: the loss or a gradient is not finite" if metrics.get("skipped") else ""
        if news or (not has_bar and now >= next_line_at):
            level = logging.WARNING if metrics.get("skipped") else logging.INFO
            log.log(level, f"step {metrics['step']}/{total}  {summary}{news}")
            next_line_at = now + _SECONDS_BETWEEN_LINES

    with progress if has_bar else contextlib.nullcontext():
        yield update


def _is_shown(progress: Progress) -> bool:
    is_ours = any(isinstance(handler, _Console) for handler in log.handlers)
    return is_ours and progress.console.is_interactive and is_main_process()


def _validation_losses(metrics: dict[str, float]) -> str:
    text = ""
    for key, loss in metrics.items():
        metric, _, source = key.partition("/")
        if metric == "eval_loss":
            text += f"  {source or 'held-out'} loss {loss:.3f}"
    return text
