"""Megatron's indexed datasets: the tokens back to back in `PREFIX.bin`, and their sequences in `PREFIX.idx`.

After its header, an index has three arrays: each sequence's length (int32), each sequence's offset in bytes (int64),
and the first sequence of each document, followed by the number of sequences (int64).
"""

import bisect
import functools
import glob
import struct
import time
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Int

from jaxmuon.data.files.stamps import stamp_of
from jaxmuon.data.sampling.catalog import Counts
from jaxmuon.data.tokenizers.tokenizer import Ids
from jaxmuon.io.buckets import local_copy, read_range
from jaxmuon.io.paths import is_in_bucket

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, and documents plus one.
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LENGTH_BYTES = 4
_OFFSET_BYTES = 8
_BOUNDARY_BYTES = 8
_SECONDS_BETWEEN_CHECKS = 60  # In a bucket, where asking takes as long as reading.


class TokenFile:
    """All the tokens of a pair, as one stream. Opening it reads a few bytes, whatever its size."""

    def __init__(self, index: Path) -> None:
        self.path = index.with_suffix(".bin")
        self._index = index
        for path in (index, self.path):
            if not path.is_file():
                problem = "is not a regular file" if path.exists() else "does not exist"
                raise ValueError(f"{path} {problem}. Megatron's .bin and .idx files go in pairs.")
        self._stamp = _stamp(self.path)
        self._next_check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self.dtype, self.length, self._sequences, self._boundaries = _read_index(index)
        size = self.path.stat().st_size
        expected = self.length * self.dtype.itemsize
        if size != expected:
            raise ValueError(f"{self.path} has {size:,} bytes, but its .idx describes {expected:,}.")

    def read(self, start: int, stop: int) -> Ids:
        self._check_is_unchanged()
        size = self.dtype.itemsize
        if is_in_bucket(self.path):
            return np.frombuffer(read_range(self.path, start * size, stop * size), self.dtype)
        # Mapped for each read, so that neither open files nor resident pages add up over a run.
        return np.array(np.memmap(self.path, self.dtype, "r", offset=start * size, shape=stop - start))

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those from `start` up to `stop`, by a search that reads only a few pages of the index."""
        offsets_at = HEADER.size + _LENGTH_BYTES * self._sequences
        arrays = np.memmap(self._local_index, "<i8", "r", offset=offsets_at, shape=self._sequences + self._boundaries)
        offsets, firsts = np.split(np.asarray(arrays), [self._sequences])

        def position(sequence: np.integer) -> int:
            return int(offsets[sequence]) // self.dtype.itemsize if sequence < len(offsets) else self.length

        first, last = (bisect.bisect_left(firsts, edge, key=position) for edge in (start, stop))
        return list(dict.fromkeys(map(position, firsts[first:last])))

    @functools.cached_property
    def _local_index(self) -> Path:
        if not is_in_bucket(self._index):
            return self._index
        return local_copy(self._index.parent, [glob.escape(self._index.name)]) / self._index.name

    def _check_is_unchanged(self) -> None:
        if is_in_bucket(self.path) and time.monotonic() < self._next_check_at:
            return
        self._next_check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        if _stamp(self.path) != self._stamp:
            raise OSError(f"{self.path} has changed since it was opened.")

    def document_ends(self) -> Counts:
        """The tokens before which one ends, each once. A document may be several sequences."""
        with self._index.open("rb") as file:
            offsets_at = HEADER.size + _LENGTH_BYTES * self._sequences
            offsets = _read_array(file, offsets_at, "<i8", self._sequences)
            firsts = _read_array(file, offsets_at + offsets.nbytes, "<i8", self._boundaries)
        starts = np.append(offsets // self.dtype.itemsize, self.length)
        if np.any(np.diff(starts, prepend=0) < 0):
            raise ValueError(f"{self._index} is damaged: its sequences are out of order.")
        if np.any(np.diff(firsts, prepend=0, append=self._sequences) < 0):
            raise ValueError(f"{self._index} is damaged: its documents are out of order.")
        ends = np.append(starts[firsts], self.length)
        return ends[np.diff(ends, prepend=0) > 0]


def _read_index(path: Path) -> tuple[np.dtype, int, int, int]:
    """The tokens' type, their number, and the lengths of the arrays of sequences and of documents."""
    options: Any = {"cache_type": "none"} if is_in_bucket(path) else {}
    with path.open("rb", **options) as file:
        header = file.read(HEADER.size)
        size = path.stat().st_size
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise ValueError(f"{path} is not a Megatron index: it does not start with MMIDIDX.")
        if len(header) < HEADER.size:
            raise ValueError(f"{path} is truncated: it has {size} bytes, less than its header.")
        _, version, code, sequences, boundaries = HEADER.unpack(header)
        if version != 1 or code not in DTYPES:
            raise ValueError(
                f"{path} has version {version} and token type {code}. Only integers in version 1 are read."
            )
        lengths_end = HEADER.size + _LENGTH_BYTES * sequences
        offsets_end = lengths_end + _OFFSET_BYTES * sequences
        expected = offsets_end + _BOUNDARY_BYTES * boundaries
        if size not in (expected, expected + sequences):  # A multimodal index has one more byte for each sequence.
            problem = "truncated" if size < expected else "damaged"
            raise ValueError(f"{path} is {problem}: it has {size:,} bytes, but its header describes {expected:,}.")
        dtype = np.dtype(DTYPES[code])
        if not sequences:
            return dtype, 0, sequences, boundaries
        (last_length,) = _read_array(file, lengths_end - _LENGTH_BYTES, "<i4", 1)
        (last_offset,) = _read_array(file, offsets_end - _OFFSET_BYTES, "<i8", 1)
        if last_length < 0 or last_offset < 0 or last_offset % dtype.itemsize:
            raise ValueError(
                f"{path} is damaged: its last sequence has {last_length:,} tokens at byte {last_offset:,}."
            )
        return dtype, int(last_offset) // dtype.itemsize + int(last_length), sequences, boundaries


def _read_array(file: BinaryIO, offset: int, dtype: str, count: int) -> Int[np.ndarray, " count"]:
    file.seek(offset)
    return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype)


def _stamp(path: Path) -> list[int]:
    """Changes when the file is rewritten."""
    return stamp_of(path)[:2]
