"""Megatron's indexed datasets: the tokens back to back in `PREFIX.bin`, and their sequences in `PREFIX.idx`.

After its header, an index has three arrays: each sequence's length (int32), each sequence's offset in bytes (int64),
and the first sequence of each document, followed by the number of sequences (int64).
"""

import contextlib
import hashlib
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
from jaxtyping import Int

from jaxmuon.data.files.kinds import RECORD_SUFFIX
from jaxmuon.data.sampling.catalog import Catalog, Cataloguer, Counts
from jaxmuon.data.text.pair_record import PairRecord, pair_stamps
from jaxmuon.data.tokenizers.tokenizer import Ids, TokenizerId

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, and documents plus one.
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32_CODE = 4
_UINT16_CODE = 8
_UINT16_VOCAB_LIMIT = 65500  # Megatron's.
_LENGTH_BYTES = 4
_OFFSET_BYTES = 8
_BOUNDARY_BYTES = 8
_MAX_SEQUENCE = 2**30  # A length is an int32, so a longer document is written as several.
_BLOCK_TOKENS = 2**16  # Few enough to stay in the processor's cache while they are hashed and written.
_UNKNOWN = TokenizerId()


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
        self.dtype, self.length, self._sequences, self._boundaries = _read_index(index)
        size = self.path.stat().st_size
        expected = self.length * self.dtype.itemsize
        if size != expected:
            raise ValueError(f"{self.path} has {size:,} bytes, but its .idx describes {expected:,}.")

    def read(self, start: int, stop: int) -> Ids:
        if _stamp(self.path) != self._stamp:
            raise OSError(f"{self.path} has changed since it was opened.")
        # Mapped for each read, so that neither open files nor resident pages add up over a run.
        return np.array(np.memmap(self.path, self.dtype, "r", offset=start * self.dtype.itemsize, shape=stop - start))

    def document_ends(self) -> Counts:
        """The tokens before which one ends, each once. A document may be several sequences."""
        with self._index.open("rb") as file:
            offsets_at = _HEADER.size + _LENGTH_BYTES * self._sequences
            offsets = _read_array(file, offsets_at, "<i8", self._sequences)
            firsts = _read_array(file, offsets_at + offsets.nbytes, "<i8", self._boundaries)
        starts = np.append(offsets // self.dtype.itemsize, self.length)
        if np.any(np.diff(starts, prepend=0) < 0):
            raise ValueError(f"{self._index} is damaged: its sequences are out of order.")
        if np.any(np.diff(firsts, prepend=0, append=self._sequences) < 0):
            raise ValueError(f"{self._index} is damaged: its documents are out of order.")
        ends = np.append(starts[firsts], self.length)
        return ends[np.diff(ends, prepend=0) > 0]


def write_pair(
    prefix: Path, runs: Iterable[tuple[Ids, bool]], vocab_size: int, tokenizer: TokenizerId = _UNKNOWN
) -> tuple[int, int]:
    """Writes runs of tokens, each with whether it ends a document. Returns the numbers of documents and of tokens.

    A pair that is there is replaced only once the new one is whole.
    """
    data_path = Path(f"{prefix}.bin")
    index_path = Path(f"{prefix}.idx")
    record_path = index_path.with_suffix(RECORD_SUFFIX)
    if data_path.exists() and not index_path.exists():
        raise ValueError(f"{data_path} is not half of a pair, and would be overwritten. Choose another prefix.")
    code = _UINT16_CODE if vocab_size < _UINT16_VOCAB_LIMIT else _INT32_CODE
    prefix.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _scratch_folder(prefix) as scratch:
            with open(scratch / "bin", "wb") as data, open(scratch / "idx", "wb") as index:
                cataloguer = _write_tokens(data, runs, np.dtype(_DTYPES[code]))
                documents = cataloguer.catalog()
                _write_index(index, documents, code)
                for file in (data, index):
                    file.flush()
                    os.fsync(file.fileno())
            if not documents.tokens:
                raise ValueError("There is no text in the files.")
            record = PairRecord(documents[documents.lengths > 0], cataloguer.largest, tokenizer, stamps=[])
            record.write(scratch / "record")
            # In this order, a stop at any point leaves nothing beside tokens that it does not describe.
            data_path.unlink(missing_ok=True)
            os.replace(index.name, index_path)
            os.replace(scratch / "record", record_path)
            os.replace(data.name, data_path)
        record._replace(stamps=pair_stamps(index_path)).write(record_path)  # Renaming changes them.
    except OSError as error:  # A failed write names no file, and the scratch folder's name would mean nothing.
        raise OSError(error.errno, error.strerror or str(error), str(data_path)) from None
    return len(documents), documents.tokens


@contextlib.contextmanager
def _scratch_folder(prefix: Path) -> Iterator[Path]:
    """A hidden folder beside the pair. Those that killed writers of the same pair left behind are removed.

    Each holds a lock, which the system frees however its writer ends. Other pairs' folders are left alone, since their
    writers may be on hosts whose locks cannot be seen from here.
    """
    start = f".partial-{hashlib.sha256(os.fsencode(prefix.name)).hexdigest()[:16]}-"
    for earlier in list(prefix.parent.glob(f"{start}*")):
        try:
            filelock.FileLock(earlier / "lock").acquire(blocking=False).lock.release()
        except filelock.Timeout:
            raise ValueError(f"Another process is writing {prefix}.bin. Wait, or choose another prefix.") from None
        shutil.rmtree(earlier, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=start, dir=prefix.parent) as name, filelock.FileLock(f"{name}/lock"):
        yield Path(name)


def _write_tokens(data: BinaryIO, runs: Iterable[tuple[Ids, bool]], dtype: np.dtype) -> Cataloguer:
    cataloguer = Cataloguer()
    for block, ends in _blocks(runs):
        tokens = np.concatenate(block, dtype="<i4", casting="unsafe")
        cataloguer.add(tokens, ends)
        data.write(tokens.astype(dtype, copy=False).data)
    return cataloguer


def _blocks(runs: Iterable[tuple[Ids, bool]]) -> Iterator[tuple[list[Ids], list[int]]]:
    """Groups of runs, each with the places in it at which sequences end."""
    block = []
    ends = []
    block_length = sequence_length = 0
    for ids, ends_document in runs:
        block.append(ids)
        block_length += len(ids)
        sequence_length += len(ids)
        if ends_document or sequence_length >= _MAX_SEQUENCE:
            ends.append(block_length)
            sequence_length = 0
        if block_length >= _BLOCK_TOKENS:
            yield block, ends
            block = []
            ends = []
            block_length = 0
    if block:
        yield block, ends


def _write_index(index: BinaryIO, sequences: Catalog, code: int) -> None:
    boundaries = len(sequences) + 1  # Each sequence is a document.
    index.write(_HEADER.pack(_MAGIC, 1, code, len(sequences), boundaries))
    index.write(sequences.lengths.astype("<i4").data)
    index.write((sequences.starts * np.dtype(_DTYPES[code]).itemsize).astype("<i8", copy=False).data)
    index.write(np.arange(boundaries, dtype="<i8").data)


def _read_index(path: Path) -> tuple[np.dtype, int, int, int]:
    """The tokens' type, their number, and the lengths of the arrays of sequences and of documents."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        size = path.stat().st_size
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a Megatron index: it does not start with MMIDIDX.")
        if len(header) < _HEADER.size:
            raise ValueError(f"{path} is truncated: it has {size} bytes, less than its header.")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise ValueError(
                f"{path} has version {version} and token type {code}. Only integers in version 1 are read."
            )
        lengths_end = _HEADER.size + _LENGTH_BYTES * sequences
        offsets_end = lengths_end + _OFFSET_BYTES * sequences
        expected = offsets_end + _BOUNDARY_BYTES * boundaries
        if size not in (expected, expected + sequences):  # A multimodal index has one more byte for each sequence.
            problem = "truncated" if size < expected else "damaged"
            raise ValueError(f"{path} is {problem}: it has {size:,} bytes, but its header describes {expected:,}.")
        dtype = np.dtype(_DTYPES[code])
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


def _stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is rewritten."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns
