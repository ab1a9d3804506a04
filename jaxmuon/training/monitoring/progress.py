"""A progress bar for work that is not a run's steps."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from jaxmuon.training.cluster.mesh import is_main_process

Item = TypeVar("Item")


def counting(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Shown on standard error, if that is a terminal."""
    console = Console(stderr=True)
    is_shown = console.is_interactive and is_main_process()
    yield from track(items, description, total, console=console, transient=True, disable=not is_shown)
