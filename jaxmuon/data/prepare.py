"""Streams text files through a tokenizer into a Megatron pair."""

import io
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from jaxmuon.data.documents import Piece, read_pieces
from jaxmuon.data.files import kind_of
from jaxmuon.data.megatron import write_pair
from jaxmuon.data.tokenizer import Ids, Tokenizer

_BATCH = 2**21  # Characters that the tokenizer shares among its threads.
_PIECE_COST = 64  # In characters, so that a batch of tiny documents is bounded too.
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
    total = sum(path.stat().st_size for path in files)
    task, next_line_at = progress.add_task("", total=total), time.monotonic() + _SECONDS_BETWEEN_LINES

    class Watched(io.FileIO):
        def readinto(self, buffer: "memoryview") -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
            progress.advance(task, count := super().readinto(buffer))
            return count

    for path in files:
        with cast(BinaryIO, io.BufferedReader(Watched(path), 2**20)) as file:
            for piece in read_pieces(path, file, text_key):
                yield piece
                if progress.disable and time.monotonic() >= next_line_at:
                    print(f"Tokenising: {progress.tasks[0].percentage:.0f}% of {total / 1e6:,.0f} MB", file=sys.stderr)
                    next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES


def _encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Ids, bool]]:
    start, end = np.array(tokenizer.start, np.int32), np.array(tokenizer.end, np.int32)
    for batch in _batches(pieces):
        for piece, ids in zip(batch, tokenizer.encode(batch), strict=True):
            yield (
                np.concatenate([start[:0] if piece.context else start, ids, end if piece.is_last else end[:0]]),
                piece.is_last,
            )


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text) + _PIECE_COST) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch
