"""Streams the documents of a file of any kind, in chunks of bounded size."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxmuon.data.files.kinds import FileKind, compression_of
from jaxmuon.data.files.records import TextField, check_text, csv_texts, has_column, json_texts

CHUNK_SIZE = 2**14  # Characters. A chunk has at most twice as many.
_CONTEXT_SIZE = 32  # Characters.
# Where tokenizers begin a new token: before the space of a word, or else at the start of a line.
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\n(?=\S)", re.DOTALL)
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}  # Spreadsheets write semicolons where the comma is a decimal point.


class TextChunk(NamedTuple):
    """Part of a document, small enough to tokenise at once.

    Attributes:
        context: The text just before it, which is empty for a document's first chunk.
        text: Its own text.
        is_last: Whether it ends the document.
    """

    context: str
    text: str
    is_last: bool


def read_chunks(path: Path, kind: FileKind, file: BinaryIO, field: TextField) -> Iterator[TextChunk]:
    """Streams a file's documents in order, leaving out empty ones, and may close `file` at the end.

    A text file is one document. In any other kind, the `field` of each record is one.
    """
    if kind in ("parquet", "arrow"):
        from jaxmuon.data.files.tables import table_texts  # pyarrow takes a while, and most runs need none.

        for text in table_texts(path, kind, file, field):
            yield from split_text(text)
        return
    with decoding_text(path, file) as decoded:
        if kind == "text":
            yield from _split_stream(_text_blocks(path, decoded))
            return
        delimiters = _DELIMITERS.get(kind)
        for text in csv_texts(path, decoded, field, delimiters) if delimiters else json_texts(path, decoded, field):
            yield from split_text(text)


def table_has_text(path: Path, kind: FileKind, text_key: str) -> bool:
    """Whether the header of a CSV or TSV file names the column. One that cannot be read does not."""
    with contextlib.suppress(ValueError, OSError), path.open("rb") as file, decoding_text(path, file) as decoded:
        return has_column(path, decoded, text_key, _DELIMITERS[kind])
    return False


@contextlib.contextmanager
def decoding_text(path: Path, file: BinaryIO) -> Iterator[io.TextIOWrapper]:
    """Unpacks and decodes a file as it is read, and closes it at the end."""
    try:
        # Bad bytes are let through, for `check_text` to find their line.
        with io.TextIOWrapper(_decompressed(path, file), "utf-8-sig", "surrogateescape") as decoded:
            yield decoded
    except (OSError, EOFError, zlib.error) as error:
        if "requires too much memory" in str(error):
            raise ValueError(f"{path} has a window of over 128 MiB. Unpack it with `zstd -d --long=31`.") from None
        raise ValueError(f"{path} is damaged or cut short: {error}.") from None


def _decompressed(path: Path, file: BinaryIO) -> Any:
    compression = compression_of(path)
    if compression == "zstd":
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return gzip.open(file) if compression == "gzip" else file


def _text_blocks(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    line = 1
    while block := file.read(CHUNK_SIZE):
        check_text(block, path, line)
        line += block.count("\n")
        yield block


def split_text(text: str) -> Iterable[TextChunk]:
    if 0 < len(text) <= CHUNK_SIZE:
        return [TextChunk("", text, is_last=True)]
    return _split_stream(text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE))


def _split_stream(blocks: Iterable[str]) -> Iterator[TextChunk]:
    """Regroups the blocks of one document, which may end within a word, into chunks that end between words."""
    context = pending = ""
    for block in blocks:
        pending += block
        if len(pending) > CHUNK_SIZE:
            cut = _last_boundary(pending)
            text = pending[:cut]
            pending = pending[cut:]
            yield TextChunk(context, text, is_last=False)
            context = text[-_CONTEXT_SIZE:]
    if pending:
        yield TextChunk(context, pending, is_last=True)


def _last_boundary(text: str) -> int:
    """Where to cut so that at least one character is left, and at most `CHUNK_SIZE`."""
    earliest = len(text) - CHUNK_SIZE
    match = _LAST_WORD_END.match(text, earliest) or _LAST_LINE_START.match(text, earliest)
    return match.end() if match else len(text) - 1
