"""Shows a run's metrics as they come, and keeps them in a file."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10
_SUMMARY = "lm loss {lm_loss:.3f}  grad norm {grad_norm:.2f}  {tokens_per_second:,.0f} tokens/s"


def is_leader() -> bool:
    """Of several processes, only one prints and writes the run's own files."""
    return jax.process_index() == 0


@contextlib.contextmanager
def report_steps(path: Path, done: int, total: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yields a function that takes one step's metrics. Lines in the file for steps after `done` are dropped first."""
    if not is_leader():
        yield lambda metrics: None
        return
    columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    progress = Progress(*columns, transient=True)
    task = progress.add_task("", total=total, completed=done)
    is_piped = not progress.console.is_interactive  # Then no bar is drawn.
    next_line_at = 0.0

    def report(metrics: dict[str, float]) -> None:
        nonlocal next_line_at
        file.write(json.dumps(metrics).encode() + b"\n")
        file.flush()
        summary = _SUMMARY.format(**metrics)
        progress.update(task, advance=1, description=summary)
        held_out = f"  held-out loss {metrics['eval_loss']:.3f}" if "eval_loss" in metrics else ""
        if held_out or (is_piped and time.monotonic() >= next_line_at):
            print(f"step {metrics['step']}/{total}  {summary}{held_out}", flush=True)
            next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES

    with path.open("a+b") as file, contextlib.nullcontext() if is_piped else progress:
        file.seek(0)
        file.truncate(sum(map(len, itertools.islice(file, done))))
        yield report
