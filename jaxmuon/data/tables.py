"""The texts of Parquet and Arrow tables."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from jaxmuon.data.records import TextField

_ROWS_AT_ONCE = 256
_ARROW_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def parquet_texts(path: Path, file: BinaryIO, field: TextField) -> Iterator[str]:
    with _explaining_damage(path, "Parquet"):
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        field.position(table.schema_arrow.names, str(path))
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=[field.key], use_threads=False)
        yield from _column_texts(path, (batch[field.key] for batch in batches), field)


def arrow_texts(path: Path, file: BinaryIO, field: TextField) -> Iterator[str]:
    """Reads the stream format, which `datasets` writes, and the file format, which is also called Feather."""
    with _explaining_damage(path, "Arrow"):
        is_stream = file.read(len(_ARROW_FILE_MAGIC)) != _ARROW_FILE_MAGIC
        file.seek(0)
        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        column = field.position(reader.schema.names, str(path))
        yield from _column_texts(path, (batch[column] for batch in batches), field)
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
def _explaining_damage(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    # A damaged size can ask for more memory than there is.
    except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError, OverflowError, KeyError) as error:
        reason = str(error).partition("\n")[0] or "It asks for too much memory."
        raise ValueError(f"{path} is not {name}, or is damaged: {reason:.200}") from None
