"""Streams text files through a tokenizer into a Megatron pair."""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmuon.data.files.documents import TextChunk, read_chunks
from jaxmuon.data.files.kinds import FileKind
from jaxmuon.data.files.progress import reading_with_progress
from jaxmuon.data.files.records import TextField
from jaxmuon.data.text.pair_writer import NoTextError, write_pair
from jaxmuon.data.tokenizers.tokenizer import Ids, Tokenizer, identify

_BATCH_SIZE = 2**21  # Characters that the tokenizer shares among its threads.
_CHUNK_COST = 64  # In characters, so that a batch of tiny documents is bounded too.


class Counts(NamedTuple):
    """What a pair holds, and how many records were skipped because their text is null."""

    documents: int
    tokens: int
    nulls: int


def prepare(
    files: Mapping[Path, FileKind],
    tokenizer: Tokenizer,
    prefix: Path,
    text_key: str,
    *,
    trusts_quotes: bool = False,
    is_part: bool = False,
) -> Counts:
    """Writes `PREFIX.bin`, `PREFIX.idx` and their record. `trusts_quotes` is as in `TextField`.

    Files without any text are an error, unless this `is_part` of a corpus. Then nothing is written.
    """
    check_is_text(files)
    field = TextField(text_key, trusts_quotes)
    with reading_with_progress(files, functools.partial(read_chunks, field=field)) as chunks:
        runs = _with_special_tokens(encode_in_background(chunks, tokenizer), tokenizer)
        try:
            documents, tokens = write_pair(prefix, runs, tokenizer.size, identify(tokenizer))
        except NoTextError:
            if not is_part:
                raise
            documents = tokens = 0
    return Counts(documents, tokens, field.nulls)


def check_is_text(files: Mapping[Path, FileKind]) -> None:
    for path, kind in files.items():
        if kind == "tokens":
            raise ValueError(f"{path} holds tokens already. Name text files alone.")


def describe_nulls(nulls: int) -> str:
    """The end of a line about a source."""
    return f"; skipped {nulls:,} whose text is null" if nulls else ""


def encode_in_background(chunks: Iterable[TextChunk], tokenizer: Tokenizer) -> Iterator[tuple[TextChunk, Ids]]:
    """Keeps the tokenizer one batch ahead, so that it works while this thread reads and writes."""
    in_flight = collections.deque()

    def finish_oldest() -> Iterator[tuple[TextChunk, Ids]]:
        batch, job = in_flight.popleft()
        return zip(batch, job.result(), strict=True)

    with ThreadPoolExecutor(1) as worker:
        for batch in _batches(chunks):
            in_flight.append((batch, worker.submit(tokenizer.encode, batch)))
            if len(in_flight) > 1:
                yield from finish_oldest()
        while in_flight:
            yield from finish_oldest()


def _with_special_tokens(encoded: Iterable[tuple[TextChunk, Ids]], tokenizer: Tokenizer) -> Iterator[tuple[Ids, bool]]:
    """Marks the start and the end of each document. Yields runs of tokens, each with whether it ends a document."""
    start = np.array(tokenizer.start, np.int32)
    end = np.array(tokenizer.end, np.int32)
    for chunk, ids in encoded:
        is_first = not chunk.context
        if is_first and len(start):
            yield start, False
        yield ids, False
        if chunk.is_last:
            yield end, True


def _batches(chunks: Iterable[TextChunk]) -> Iterator[list[TextChunk]]:
    batch = []
    size = 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.text) + _CHUNK_COST
        if size >= _BATCH_SIZE:
            yield batch
            batch = []
            size = 0
    yield batch
