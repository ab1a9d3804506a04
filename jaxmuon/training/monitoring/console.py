"""A run's progress on the console: bars on a terminal, and else a line now and then."""

import collections
import contextlib
import datetime
import itertools
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, track

from jaxmuon.training.cluster.logger import ConsoleHandler, log
from jaxmuon.training.cluster.mesh import is_main_process
from jaxmuon.training.monitoring.divergence import where_non_finite

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10
_STEPS_TIMED = 50
_LOSS = "lm loss {lm_loss:.3f}"
_PREFERENCE_LOSS = "dpo loss {dpo_loss:.3f}  margin {reward_margin:.2f}  accuracy {reward_accuracy:.2f}"
_SUMMARY = "grad norm {grad_norm:.2f}  {tokens_per_second:,.0f} tokens/s"


@contextlib.contextmanager
def timing_compilation() -> Iterator[None]:
    """A clock runs on a terminal. Anywhere, a line then gives the time."""
    clock = Progress(SpinnerColumn(), TextColumn("Compiling and loading"), TimeElapsedColumn(), transient=True)
    clock.add_task("", total=None)
    began = time.monotonic()
    with clock if _is_shown(clock) else contextlib.nullcontext():
        yield
    log.info(f"Compiled and loaded in {time.monotonic() - began:.1f} s.")


def counting(items: Iterable[Item], total: int | None, description: str) -> Iterator[Item]:
    """Shown on standard error, if that is a terminal."""
    console = Console(stderr=True)
    is_shown = console.is_interactive and is_main_process()
    yield from track(items, description, total, console=console, transient=True, disable=not is_shown)


class ConsoleTracker:
    """Shows the steps after those that are `done`, up to the `total`."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._bar = Progress(BarColumn(12), MofNCompleteColumn(), TextColumn("{task.description}"), transient=True)
        self._task = self._bar.add_task("", total=total, completed=done)
        self._has_bar = _is_shown(self._bar)
        self._times = collections.deque([time.monotonic()], _STEPS_TIMED)
        self._next_line_at = 0.0
        if self._has_bar:
            self._bar.start()

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        now = time.monotonic()
        self._times.append(now)
        pace = statistics.median(end - start for start, end in itertools.pairwise(self._times))
        left = datetime.timedelta(seconds=round(pace * (self._total - step)))
        mfu = f"  MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
        loss = (_PREFERENCE_LOSS if "dpo_loss" in metrics else _LOSS).format(**metrics)
        summary = f"{loss}  {_SUMMARY.format(**metrics)}{mfu}  {left} left"
        self._bar.update(self._task, advance=1, description=summary)
        line = f"step {step}/{self._total}  {summary}"
        losses = _validation_losses(metrics)
        if metrics.get("skipped"):
            log.warning(
                f"{line}{losses}  skipped: the loss or a gradient is not finite{where_non_finite(metrics, details)}"
            )
        elif losses or (not self._has_bar and now >= self._next_line_at):
            log.info(f"{line}{losses}")
        else:
            return
        self._next_line_at = now + _SECONDS_BETWEEN_LINES

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if self._has_bar:
            self._bar.stop()


def _is_shown(progress: Progress) -> bool:
    is_ours = any(isinstance(handler, ConsoleHandler) for handler in log.handlers)
    return is_ours and progress.console.is_interactive and is_main_process()


def _validation_losses(metrics: Mapping[str, float]) -> str:
    text = ""
    for key, loss in metrics.items():
        metric, _, source = key.partition("/")
        if metric == "eval_loss":
            text += f"  {source or 'held-out'} loss {loss:.3f}"
        elif metric == "eval_reward_accuracy":
            text += f"  {source or 'held-out'} accuracy {loss:.3f}"
    return text
