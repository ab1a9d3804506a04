"""Shows how far the reading of a source has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from jaxmuon.data.kinds import FileKind

_ITEMS_BETWEEN_UPDATES = 128
_SECONDS_BETWEEN_LINES = 10

Item = TypeVar("Item")
Reader = Callable[[Path, FileKind, BinaryIO], Iterator[Item]]


@contextlib.contextmanager
def reading_with_progress(files: Mapping[Path, FileKind], read: Reader[Item]) -> Iterator[Iterator[Item]]:
    """Gives what `read` finds in each file in turn, under a progress bar, or with no terminal a line now and then."""
    columns = "Tokenising", BarColumn(20), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with (
        Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as progress,
        contextlib.closing(_read_all(files, read, progress)) as items,
    ):
        yield items


def _read_all(files: Mapping[Path, FileKind], read: Reader[Item], progress: Progress) -> Generator[Item, None, None]:
    sizes = [path.stat().st_size for path in files]
    total, finished = sum(sizes), 0
    task = progress.add_task("", total=total)
    next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
    for (path, kind), size in zip(files.items(), sizes, strict=True):
        with _open(path) as file:
            for number, item in enumerate(read(path, kind, file)):
                yield item
                if number % _ITEMS_BETWEEN_UPDATES or not file.seekable():
                    continue
                progress.update(task, completed=finished + file.tell())
                if progress.disable and time.monotonic() >= next_line_at:
                    print(f"Tokenising: {progress.tasks[0].percentage:.0f}% of {total / 1e6:,.0f} MB", file=sys.stderr)
                    next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
        finished += size


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:  # `write_pair` would take it for a fault of its own files.
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
