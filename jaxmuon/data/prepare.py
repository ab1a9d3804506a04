"""Streams text files through a tokenizer into a Megatron pair."""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from jaxmuon.data.documents import Piece, read_pieces
from jaxmuon.data.files import kind_of
from jaxmuon.data.megatron import write_pair
from jaxmuon.data.tokenizer import Ids, Tokenizer

_BATCH = 2**21  # Characters that the tokenizer shares among its threads.
_PIECE_COST = 64  # In characters, so that a batch of tiny documents is bounded too.
_PIECES_BETWEEN_UPDATES = 128
_SECONDS_BETWEEN_LINES = 10


def prepare(files: Sequence[Path], tokenizer: Tokenizer, prefix: Path, text_key: str) -> tuple[int, int]:
    """Writes `PREFIX.bin` and `PREFIX.idx`, and returns the numbers of documents and of tokens."""
    for path in files:
        if kind_of(path) == "tokens":
            raise ValueError(f"{path} holds tokens already. Name text files alone.")
    columns = "Tokenising", BarColumn(20), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as progress:
        return write_pair(prefix, _encode(_read(files, text_key, progress), tokenizer), tokenizer.size)


def _read(files: Sequence[Path], text_key: str, progress: Progress) -> Iterator[Piece]:
    sizes = [path.stat().st_size for path in files]
    total, next_line_at = sum(sizes), time.monotonic() + _SECONDS_BETWEEN_LINES
    task = progress.add_task("", total=total)
    for path, before in zip(files, itertools.accumulate([0, *sizes]), strict=False):
        with path.open("rb") as file:
            for number, piece in enumerate(read_pieces(path, file, text_key)):
                yield piece
                if number % _PIECES_BETWEEN_UPDATES or not file.seekable():
                    continue
                progress.update(task, completed=before + file.tell())
                if progress.disable and time.monotonic() >= next_line_at:
                    print(f"Tokenising: {progress.tasks[0].percentage:.0f}% of {total / 1e6:,.0f} MB", file=sys.stderr)
                    next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES


def _encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Ids, bool]]:
    start, end = np.array(tokenizer.start, np.int32), np.array(tokenizer.end, np.int32)
    with ThreadPoolExecutor(1) as worker:
        jobs = ((batch, worker.submit(tokenizer.encode, batch)) for batch in _batches(pieces))
        # One job ahead, so that reading and writing go on while the tokenizer works.
        for (batch, job), _ in itertools.pairwise(itertools.chain(jobs, [([], Future())])):
            for piece, ids in zip(batch, job.result(), strict=True):
                if len(start) and not piece.context:
                    yield start, False
                yield ids, False
                if piece.is_last:
                    yield end, True


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text) + _PIECE_COST) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch
