"""Finds documents in the sources that are known only by file, in one pass that holds one file's list at a time."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from jaxmuon.data.files.progress import showing_progress
from jaxmuon.data.sampling.catalog import Catalog, Hashes
from jaxmuon.data.text.corpus import Corpus, file_hash
from jaxmuon.data.text.pair_record import DAMAGED_ARCHIVE, PairRecord, read_hashes, read_record
from jaxmuon.io.paths import as_path, real_name
from jaxmuon.io.writing import write_atomic

__all__ = ["LargeFiles", "LostFileError", "large_files_of", "trained_among"]

LargeFiles = Mapping[int, str]
"""By a file's hash, the path of the record that lists its documents."""

_FILTER_SIZE = 2**25


class LostFileError(ValueError):
    """Its text is the path of a record that is gone or changed."""


def large_files_of(corpora: Iterable[Corpus]) -> dict[int, str]:
    pairs = (pair for corpus in corpora if corpus.is_by_file for pair in corpus.pairs)
    return {file_hash(pair.record): real_name(pair.record_path) for pair in pairs}


def trained_among(hashes: Hashes, trained: Iterable[Catalog], files: LargeFiles, cache: Path) -> Hashes:
    """Those of the `hashes` that are, even in part, in what the `trained` catalogs have of these files."""
    known = np.array(sorted(files), np.uint64)
    lengths = np.zeros(len(known), np.int64)
    for catalog in trained if files else ():
        lengths = np.maximum(lengths, catalog.longest(known))
    wanted = np.unique(hashes)
    if not (lengths.any() and len(wanted)):
        return wanted[:0]
    key = hashlib.sha256(wanted.tobytes() + Catalog(known, lengths).digest.encode()).hexdigest()[:32]
    remembered = cache / f"trained-{key}.npz"
    with contextlib.suppress(FileNotFoundError, *DAMAGED_ARCHIVE), np.load(remembered) as stored:
        return stored["hashes"]
    found = _search(
        wanted, {int(file): int(length) for file, length in zip(known, lengths, strict=True) if length}, files
    )
    with write_atomic(remembered) as file:
        np.savez(file, hashes=found)
    return found


def _search(wanted: Hashes, lengths: Mapping[int, int], files: LargeFiles) -> Hashes:
    """`wanted` are sorted. A table of their last bits rules out nearly all others, at one read each."""
    may_be_wanted = np.zeros(_FILTER_SIZE, bool)
    may_be_wanted[wanted % _FILTER_SIZE] = True
    is_found = np.zeros(len(wanted), bool)
    records = {file: _record_of(file, files[file]) for file in lengths}
    with showing_progress("Looking for copies", 8 * sum(x.documents for x in records.values())) as advance_to:
        done = 0
        for file, record in records.items():
            hashes = _first_documents(record, as_path(files[file]), lengths[file])
            candidates = hashes[may_be_wanted[hashes.view(np.int64) & (_FILTER_SIZE - 1)]]
            places = np.minimum(np.searchsorted(wanted, candidates), len(wanted) - 1)
            is_found[places[wanted[places] == candidates]] = True
            done += 8 * record.documents
            advance_to(done)
    return wanted[is_found]


def _record_of(file: int, path: str) -> PairRecord:
    record = read_record(as_path(path))
    if record is None or file_hash(record) != file:
        raise LostFileError(path)
    return record


def _first_documents(record: PairRecord, path: Path, tokens: int) -> Hashes:
    if tokens == record.tokens:
        return read_hashes(path)
    catalog = record.read_catalog()
    return catalog.hashes[catalog.starts < tokens]
