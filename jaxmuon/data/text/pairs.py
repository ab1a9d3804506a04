"""Opens a Megatron pair with the hashes of its documents, which take one pass if no record of them is up to date."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmuon.data.files.kinds import RECORD_SUFFIX
from jaxmuon.data.files.progress import showing_progress
from jaxmuon.data.sampling.catalog import Cataloguer
from jaxmuon.data.text.megatron import TokenFile
from jaxmuon.data.text.pair_record import PairRecord, pair_stamps, read_record
from jaxmuon.data.tokenizers.tokenizer import TokenizerId

_BLOCK_TOKENS = 2**20


class Pair(NamedTuple):
    """`stems` name the files that a run's cache may have for it."""

    file: TokenFile
    record: PairRecord
    stems: set[str]


def open_pair(index: Path, cache: Path, *, may_write_beside: bool = True) -> Pair:
    """A new record goes beside the pair, for other runs too, or if that folder cannot be written, into `cache`."""
    file = TokenFile(index)
    stamps = pair_stamps(index)
    beside = index.with_suffix(RECORD_SUFFIX)
    spare_stem = hashlib.sha256(os.fsencode(f"{stamps} {index.resolve()}")).hexdigest()[:32]
    spare = cache / f"{spare_stem}{RECORD_SUFFIX}"
    record = read_record(beside)
    if record is None or record.stamps != stamps:
        record = _read_spare(spare) or record
    if record is None or record.stamps != stamps:
        record = _hash_again(file, record, stamps)
        try:
            record.write(beside if may_write_beside else spare)
        except OSError:
            record.write(spare)
    return Pair(file, record, {index.stem, spare_stem})


def _read_spare(path: Path) -> PairRecord | None:
    try:
        return read_record(path)
    except ValueError:  # It is only a cache.
        return None


def _hash_again(file: TokenFile, earlier: PairRecord | None, stamps: list[int]) -> PairRecord:
    """A copy has new stamps too, and keeps its tokenizer."""
    cataloguer = _read_through(file)
    if cataloguer.smallest < 0:
        raise ValueError(f"{file.path} has the token {cataloguer.smallest}, outside the vocabulary. Is it damaged?")
    catalog = cataloguer.catalog()
    tokenizer = earlier.tokenizer if earlier else TokenizerId()
    if earlier and tokenizer.digest and earlier.catalog.digest != catalog.digest:
        raise ValueError(
            f"{file.path} has changed since it was prepared. Prepare it again, or if another program has replaced it, "
            f"delete {file.path.with_suffix(RECORD_SUFFIX)}."
        )
    return PairRecord(catalog, cataloguer.largest, tokenizer, stamps)


def _read_through(file: TokenFile) -> Cataloguer:
    cataloguer = Cataloguer()
    ends = file.document_ends()
    with showing_progress("Hashing", file.length * file.dtype.itemsize) as advance_to:
        for start in range(0, file.length, _BLOCK_TOKENS):
            stop = min(start + _BLOCK_TOKENS, file.length)
            first, last = np.searchsorted(ends, [start, stop], "right")
            cataloguer.add(file.read(start, stop).astype("<i4"), (ends[first:last] - start).tolist())
            advance_to(stop * file.dtype.itemsize)
    return cataloguer
