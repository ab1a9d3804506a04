"""The texts and records of Parquet and Arrow tables."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from jaxmuon.data.files.kinds import FileKind
from jaxmuon.data.files.records import TextField

_ROWS_AT_ONCE = 256
_ARROW_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

ChooseColumns = Callable[[list[str]], list[str]]  # From the names of a table's columns, those to read.


def table_texts(path: Path, kind: FileKind, file: BinaryIO, field: TextField) -> Iterator[str]:
    def choose(names: list[str]) -> list[str]:
        return [names[field.position(names, str(path))]]

    with _explaining_damage(path, kind):
        yield from _column_texts(path, (batch[field.key] for batch in _batches(kind, file, choose)), field)


def table_records(
    path: Path, kind: FileKind, file: BinaryIO, choose: ChooseColumns
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The chosen columns of each row, after where it is."""
    row = 0
    with _explaining_damage(path, kind):
        for batch in _batches(kind, file, choose):
            batch.validate(full=True)
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for record in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                    row += 1
                    yield f"{path}, row {row}", record


def _batches(kind: FileKind, file: BinaryIO, choose: ChooseColumns) -> Iterator[Any]:
    return _parquet_batches(file, choose) if kind == "parquet" else _arrow_batches(file, choose)


def _parquet_batches(file: BinaryIO, choose: ChooseColumns) -> Iterator[Any]:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    yield from table.iter_batches(_ROWS_AT_ONCE, columns=choose(table.schema_arrow.names), use_threads=False)


def _arrow_batches(file: BinaryIO, choose: ChooseColumns) -> Iterator[Any]:
    """Reads the stream format, which `datasets` writes, and the file format, which is also called Feather."""
    is_stream = file.read(len(_ARROW_FILE_MAGIC)) != _ARROW_FILE_MAGIC
    file.seek(0)
    reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
    columns = choose(reader.schema.names)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        yield batch.select(columns)
    if is_stream:  # pyarrow takes the file's end, or any zeros, for the stream's.
        file.seek(-len(_END_OF_STREAM), os.SEEK_CUR)
        if file.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise OSError("It does not end as a stream does, and may be cut short.")


def _column_texts(path: Path, chunks: Iterable[Any], field: TextField) -> Iterator[str]:
    rows_before = 0
    for chunk in chunks:
        chunk.validate(full=True)  # Arrow trusts a file's offsets, and would read outside its buffers.
        if chunk.null_count == len(chunk):  # Such a chunk takes no space, so it may claim any length.
            field.nulls += len(chunk)
        else:
            for start in range(0, len(chunk), _ROWS_AT_ONCE):
                for row, value in enumerate(chunk.slice(start, _ROWS_AT_ONCE).to_pylist(), rows_before + start + 1):
                    yield field.text(value, f"{path}, row {row}")
        rows_before += len(chunk)


@contextlib.contextmanager
def _explaining_damage(path: Path, kind: FileKind) -> Iterator[None]:
    try:
        yield
    # A damaged size can ask for more memory than there is.
    except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError, OverflowError, KeyError) as error:
        reason = str(error).partition("\n")[0] or "It asks for too much memory."
        raise ValueError(f"{path} is not {kind.title()}, or is damaged: {reason:.200}") from None
