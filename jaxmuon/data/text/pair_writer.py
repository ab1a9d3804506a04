"""Writes a Megatron pair, with its record."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

from jaxmuon.data.files.kinds import RECORD_SUFFIX
from jaxmuon.data.sampling.catalog import Catalog, Cataloguer
from jaxmuon.data.text.megatron import DTYPES, HEADER, MAGIC
from jaxmuon.data.text.pair_record import PairRecord, pair_stamps, read_record
from jaxmuon.data.tokenizers.tokenizer import Ids, TokenizerId

_INT32_CODE = 4
_UINT16_CODE = 8
_UINT16_VOCAB_LIMIT = 65500  # Megatron's.
_MAX_SEQUENCE = 2**30  # A length is an int32, so a longer document is written as several.
_BLOCK_TOKENS = 2**16  # Few enough to stay in the processor's cache while they are hashed and written.
_UNKNOWN = TokenizerId()


def write_pair(
    prefix: Path, runs: Iterable[tuple[Ids, bool]], vocab_size: int, tokenizer: TokenizerId = _UNKNOWN
) -> tuple[int, int]:
    """Writes runs of tokens, each with whether it ends a document. Returns the numbers of documents and of tokens.

    A pair that is there is replaced only once the new one is whole.
    """
    return _write_pair(prefix, functools.partial(_write_tokens, runs), vocab_size, tokenizer)


def join_pairs(prefix: Path, parts: Sequence[Path], vocab_size: int, tokenizer: TokenizerId) -> tuple[int, int]:
    """The same from the pairs that `write_pair` has written at the prefixes `parts`."""

    def copy(data: BinaryIO, _: np.dtype) -> tuple[Catalog, int]:
        records = [read_record(Path(f"{part}{RECORD_SUFFIX}")) for part in parts]
        for part, record in zip(parts, records, strict=True):
            if record is None or record.stamps != pair_stamps(Path(f"{part}.idx")):
                raise ValueError(f"{part}.bin has changed since it was written. Delete {part.parent}, and start again.")
            with open(f"{part}.bin", "rb") as tokens:
                shutil.copyfileobj(tokens, data)
        catalog = Catalog.joined([record.read_catalog() for record in records if record])
        return catalog, max((record.largest_token for record in records if record), default=0)

    return _write_pair(prefix, copy, vocab_size, tokenizer)


def check_may_write(prefix: Path) -> None:
    data_path = prefix.with_name(f"{prefix.name}.bin")
    if data_path.exists() and not data_path.with_suffix(".idx").exists():
        raise ValueError(f"{data_path} is not half of a pair, and would be overwritten. Choose another prefix.")


class NoTextError(ValueError):
    pass


def _write_pair(
    prefix: Path, write: Callable[[BinaryIO, np.dtype], tuple[Catalog, int]], vocab_size: int, tokenizer: TokenizerId
) -> tuple[int, int]:
    """`write` puts the tokens in a file, and returns their documents and the largest of them."""
    data_path = Path(f"{prefix}.bin")
    index_path = Path(f"{prefix}.idx")
    record_path = index_path.with_suffix(RECORD_SUFFIX)
    check_may_write(prefix)
    code = _UINT16_CODE if vocab_size < _UINT16_VOCAB_LIMIT else _INT32_CODE
    prefix.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _scratch_folder(prefix) as scratch:
            with open(scratch / "bin", "wb") as data, open(scratch / "idx", "wb") as index:
                documents, largest = write(data, np.dtype(DTYPES[code]))
                _write_index(index, documents, code)
                for file in (data, index):
                    file.flush()
                    os.fsync(file.fileno())
            if not documents.tokens:
                raise NoTextError("There is no text in the files.")
            record = PairRecord.of(documents[documents.lengths > 0], largest, tokenizer, stamps=[])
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


def _write_tokens(runs: Iterable[tuple[Ids, bool]], data: BinaryIO, dtype: np.dtype) -> tuple[Catalog, int]:
    cataloguer = Cataloguer()
    for block, ends in _blocks(runs):
        tokens = np.concatenate(block, dtype="<i4", casting="unsafe")
        cataloguer.add(tokens, ends)
        data.write(tokens.astype(dtype, copy=False).data)
    return cataloguer.catalog(), cataloguer.largest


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
    index.write(HEADER.pack(MAGIC, 1, code, len(sequences), boundaries))
    index.write(sequences.lengths.astype("<i4").data)
    index.write((sequences.starts * np.dtype(DTYPES[code]).itemsize).astype("<i8", copy=False).data)
    index.write(np.arange(boundaries, dtype="<i8").data)
