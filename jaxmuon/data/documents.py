"""Streams the documents of text, JSON Lines and Parquet files, in pieces of bounded size."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from jaxmuon.data.files import kind_of

MAX_LINE = 2**26  # Characters of one record of JSON Lines.
PIECE = 2**14  # Characters. A piece has at most twice as many.
_CONTEXT = 32
# Where tokenizers begin a new token: before the space of a word, or else at the start of a line.
_CUTS = re.compile(r".*\S(?= )", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL)
_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a key that is given twice.


class Piece(NamedTuple):
    """Part of a document. `context` is the text just before it, which the first piece has none of."""

    context: str
    text: str
    is_last: bool


def read_pieces(path: Path, file: BinaryIO, text_key: str) -> Iterator[Piece]:
    """A text file is one document, and so is `text_key` in each line of JSON or row of Parquet. None is empty."""
    try:
        if (kind := kind_of(path)) == "parquet":
            for text in _parquet_rows(path, file, text_key):
                yield from _split(text)
            return
        unzipped: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
        # Bad bytes are let through, for `_check_text` to find their line.
        decoded = io.TextIOWrapper(unzipped, "utf-8-sig", "surrogateescape")
        if kind == "text":
            yield from _cut(_text_blocks(path, decoded))
        else:
            for text in _json_lines(path, decoded, text_key):
                yield from _split(text)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}.") from None


def _text_blocks(path: Path, file: TextIO) -> Iterator[str]:
    line = 1
    while block := file.read(PIECE):
        _check_text(block, path, line)
        line += block.count("\n")
        yield block


def _json_lines(path: Path, file: TextIO, key: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        if len(line) == MAX_LINE:
            raise ValueError(f"{where} is longer than the limit of {MAX_LINE:,} characters.")
        _check_text(line, path, number)
        try:
            record = _JSON.decode(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{where} is not one whole JSON object, as in JSON Lines: {getattr(error, 'msg', error)}."
            ) from None
        if not isinstance(record, tuple):
            raise ValueError(f'{where} is not a JSON object. Each line must be one, such as {{"{key}": "..."}}.')
        texts = [value for name, value in record if name == key]
        if len(texts) != 1:
            raise ValueError(f"{where} has {key!r} twice." if texts else _missing(where, key, dict(record)))
        yield _checked_string(texts[0], where, key)


def _parquet_rows(path: Path, file: BinaryIO, key: str) -> Iterator[str]:
    import pyarrow.parquet  # It takes a while, and most runs have no use for it.

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if key not in table.schema_arrow.names:
            raise ValueError(_missing(str(path), key, table.schema_arrow.names))
        batches = table.iter_batches(256, columns=[key], use_threads=False)
        for number, text in enumerate((text for batch in batches for text in batch[0].to_pylist()), 1):
            yield _checked_string(text, f"{path}, row {number}", key)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is not Parquet, or is damaged: {str(error).splitlines()[0]}") from None


def _missing(where: str, key: str, names: Iterable[str]) -> str:
    return f"{where} has no {key!r}, but {[*names][:10]}. Name the text with data.text_key, or --text-key."


def _checked_string(value: object, where: str, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where}: {key!r} must be text, but is {'null' if value is None else f'{value!r:.40}'}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} has half of a character, {value[error.start]!r}.") from None
    return value


def _check_text(text: str, path: Path, first_line: int) -> None:
    try:
        text.encode()
        place = text.find("\0")  # UTF-16 without a byte-order mark may be valid UTF-8 otherwise.
    except UnicodeEncodeError as error:
        place = error.start
    if place >= 0:
        line, byte = first_line + text.count("\n", 0, place), ord(text[place]) % 256
        raise ValueError(f"{path} is not UTF-8 text: line {line} has the byte {byte:#04x}. Save it as UTF-8.")


def _split(text: str) -> Iterable[Piece]:
    if 0 < len(text) <= PIECE:
        return [Piece("", text, True)]
    return _cut(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """Cuts a document anew, between words where it can."""
    context = rest = ""
    for block in blocks:
        if len(rest := rest + block) > PIECE:
            matches = (cut.match(rest, len(rest) - PIECE) for cut in _CUTS)
            end = next((match.end() for match in matches if match), len(rest) - 1)
            yield Piece(context, rest[:end], False)
            context, rest = rest[:end][-_CONTEXT:], rest[end:]
    if rest:
        yield Piece(context, rest, True)
