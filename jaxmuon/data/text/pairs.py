"""Opens a Megatron pair with the hashes of its documents, which take one pass if no record of them is up to date."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmuon.data.files.kinds import RECORD_SUFFIX
from jaxmuon.data.files.progress import showing_progress
from jaxmuon.data.sampling.catalog import Cataloguer
from jaxmuon.data.text.megatron import TokenFile
from jaxmuon.data.text.pair_record import PairRecord, pair_stamps, read_record
from jaxmuon.data.tokenizers.tokenizer import TokenizerId
from jaxmuon.io.paths import is_in_bucket, real_name

_BLOCK_TOKENS = 2**20
_REQUESTS_AT_ONCE = 32


class Pair(NamedTuple):
    """`stems` name the files that a run's cache may have for it."""

    file: TokenFile
    record: PairRecord
    record_path: Path
    stems: set[str]


def open_pairs(indices: Sequence[Path], cache: Path) -> list[Pair]:
    """A bucket answers slowly, but to many at once."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE if any(map(is_in_bucket, indices)) else 1) as pool:
        recorded = list(pool.map(lambda index: _recorded_pair(index, cache), indices))
    return [pair or open_pair(index, cache) for pair, index in zip(recorded, indices, strict=True)]


def open_pair(index: Path, cache: Path, *, may_write_beside: bool = True) -> Pair:
    """A new record goes beside the pair, for other runs too, or if that folder cannot be written, into `cache`."""
    pair = _recorded_pair(index, cache)
    if pair:
        return pair
    file = TokenFile(index)
    stamps = pair_stamps(index)
    beside = index.with_suffix(RECORD_SUFFIX)
    spare = _spare_path(index, stamps, cache)
    record = _hash_again(file, read_record(beside), stamps)
    path = beside if may_write_beside else spare
    try:
        record.write(path)
    except OSError:
        path = spare
        record.write(path)
    return Pair(file, read_record(path) or record, path, {index.stem, spare.stem})  # Read back, it holds no catalog.


def _recorded_pair(index: Path, cache: Path) -> Pair | None:
    """None if no record of it is up to date."""
    file = TokenFile(index)
    stamps = pair_stamps(index)
    spare = _spare_path(index, stamps, cache)
    for path, read in ((index.with_suffix(RECORD_SUFFIX), read_record), (spare, _read_spare)):
        record = read(path)
        if record and record.stamps == stamps:
            return Pair(file, record, path, {index.stem, spare.stem})
    return None


def _spare_path(index: Path, stamps: list[int], cache: Path) -> Path:
    return cache / f"{hashlib.sha256(os.fsencode(f'{stamps} {real_name(index)}')).hexdigest()[:32]}{RECORD_SUFFIX}"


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
    if earlier and tokenizer.digest and earlier.digest != catalog.digest:
        raise ValueError(
            f"{file.path} has changed since it was prepared. Prepare it again, or if another program has replaced it, "
            f"delete {file.path.with_suffix(RECORD_SUFFIX)}."
        )
    return PairRecord.of(catalog, cataloguer.largest, tokenizer, stamps)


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
