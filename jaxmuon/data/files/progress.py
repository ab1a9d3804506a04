"""Shows how far the reading of a source has come."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from jaxmuon.data.files.kinds import FileKind

_ITEMS_BETWEEN_UPDATES = 128
_SECONDS_BETWEEN_LINES = 10

Item = TypeVar("Item")
Reader = Callable[[Path, FileKind, BinaryIO], Iterator[Item]]

_is_hidden = threading.Event()


def hide_progress() -> None:
    """For a worker, whose parent shows that of all."""
    _is_hidden.set()


@contextlib.contextmanager
def showing_progress(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields what takes the bytes done so far. It draws a bar, or with no terminal a line now and then."""
    if _is_hidden.is_set():
        yield lambda _: None
        return
    columns = label, BarColumn(20), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES

    def advance_to(done: int) -> None:
        nonlocal next_line_at
        progress.update(task, completed=done)
        if progress.disable and time.monotonic() >= next_line_at:
            print(f"{label}: {progress.tasks[0].percentage:.0f}% of {total_bytes / 1e6:,.0f} MB", file=sys.stderr)
            next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES

    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as progress:
        task = progress.add_task("", total=total_bytes)
        yield advance_to


@contextlib.contextmanager
def reading_with_progress(files: Mapping[Path, FileKind], read: Reader[Item]) -> Iterator[Iterator[Item]]:
    """Gives what `read` finds in each file in turn."""
    with (
        showing_progress("Tokenising", sum(path.stat().st_size for path in files)) as advance_to,
        contextlib.closing(_read_all(files, read, advance_to)) as items,
    ):
        yield items


def _read_all(
    files: Mapping[Path, FileKind], read: Reader[Item], advance_to: Callable[[int], None]
) -> Generator[Item, None, None]:
    finished = 0
    for path, kind in files.items():
        with _open(path) as file:
            for number, item in enumerate(read(path, kind, file)):
                yield item
                if number % _ITEMS_BETWEEN_UPDATES == 0 and file.seekable():
                    advance_to(finished + file.tell())
        finished += path.stat().st_size


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:  # `write_pair` would take it for a fault of its own files.
        raise ValueError(f"{path} cannot be read: {error.strerror or error}.") from None
