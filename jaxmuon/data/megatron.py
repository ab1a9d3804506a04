"""Megatron's indexed datasets: the tokens back to back in `PREFIX.bin`, and their sequences in `PREFIX.idx`."""

import os
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxmuon.data.tokenizer import Ids

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, and documents plus one.
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST = 2**30  # A length is an int32, so a longer document is written as several.
_BLOCK = 2**16


class TokenFile:
    """All the tokens of a pair, as one stream. Opening it reads a few bytes, whatever its size."""

    def __init__(self, index: Path) -> None:
        self.path = index.with_suffix(".bin")
        for path in (index, self.path):
            if not path.is_file():
                raise ValueError(f"{path} does not exist. Megatron's .bin and .idx files go in pairs.")
        self._stamp = _stamp(self.path)
        self.dtype, self.length = _read_index(index)
        if (size := self.path.stat().st_size) != (expected := self.length * self.dtype.itemsize):
            raise ValueError(f"{self.path} has {size:,} bytes, but its .idx describes {expected:,}.")

    def read(self, start: int, stop: int) -> Ids:
        # Mapped for each read, so that neither open files nor resident pages add up over a run.
        if _stamp(self.path) != self._stamp:
            raise OSError(f"{self.path} has changed since it was opened.")
        return np.array(np.memmap(self.path, self.dtype, "r", start * self.dtype.itemsize, stop - start))


def write_pair(prefix: Path, runs: Iterable[tuple[Ids, bool]], vocab_size: int) -> tuple[int, int]:
    """Writes runs of tokens, each with whether it ends a document. Returns the numbers of documents and of tokens.

    A pair that is there is replaced only once the new one is whole.
    """
    data_path, index_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    if data_path.exists() and not index_path.exists():
        raise ValueError(f"{data_path} is not half of a pair, and would be overwritten. Choose another prefix.")
    code = 8 if vocab_size < 65500 else 4
    dtype, count, length = np.dtype(_DTYPES[code]), 0, 0
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=prefix.parent) as scratch:
        with open(f"{scratch}/bin", "wb", 2**20) as data, open(f"{scratch}/idx", "w+b") as index:
            index.seek(_HEADER.size)
            for ids, is_last in runs:
                data.write(ids.astype(dtype).data)
                length += len(ids)
                if is_last or length >= _LONGEST:
                    index.write(struct.pack("<i", length))
                    count, length = count + 1, 0
            total = _finish_index(index, count, code)
            for file in (data, index):
                file.flush()
                os.fsync(file.fileno())
        if not total:
            raise ValueError("There is no text in the files.")
        os.replace(data.name, data_path)
        os.replace(index.name, index_path)
    return count, total


def _finish_index(index: BinaryIO, count: int, code: int) -> int:
    """Adds all else to the lengths, reading them back so that memory does not grow with their number."""
    total = 0
    for start in range(0, count, _BLOCK):
        lengths = _read(index, _HEADER.size + 4 * start, "<i4", min(_BLOCK, count - start)).astype("<i8")
        index.seek(0, os.SEEK_END)
        index.write(((total + np.cumsum(lengths) - lengths) * np.dtype(_DTYPES[code]).itemsize).data)
        total += int(lengths.sum())
    for start in range(0, count + 1, _BLOCK):
        index.write(np.arange(start, min(start + _BLOCK, count + 1), dtype="<i8").data)
    index.seek(0)
    index.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
    return total


def _read_index(path: Path) -> tuple[np.dtype, int]:
    """The tokens' type and their number."""
    with path.open("rb") as file:
        header, size = file.read(_HEADER.size), path.stat().st_size
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a Megatron index: it does not start with MMIDIDX.")
        if len(header) < _HEADER.size:
            raise ValueError(f"{path} is truncated: it has {size} bytes, less than its header.")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise ValueError(
                f"{path} has version {version} and token type {code}. Only integers in version 1 are read."
            )
        expected = _HEADER.size + 12 * sequences + 8 * boundaries
        if size not in (expected, expected + sequences):  # A multimodal index has one more byte for each sequence.
            problem = "truncated" if size < expected else "damaged"
            raise ValueError(f"{path} is {problem}: it has {size:,} bytes, but its header describes {expected:,}.")
        dtype = np.dtype(_DTYPES[code])
        if not sequences:
            return dtype, 0
        (last_length,) = _read(file, _HEADER.size + 4 * (sequences - 1), "<i4", 1)
        (last_start,) = _read(file, _HEADER.size + 12 * sequences - 8, "<i8", 1)
        return dtype, int(last_start) // dtype.itemsize + int(last_length)


def _read(file: BinaryIO, offset: int, dtype: str, count: int) -> Ids:
    file.seek(offset)
    return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
