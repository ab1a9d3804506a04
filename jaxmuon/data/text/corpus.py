"""One source of tokens: Megatron pairs end to end, and excerpts of its documents."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxmuon.data.sampling.catalog import Catalog, Counts, Hashes, first_index
from jaxmuon.data.text.pair_record import PairRecord
from jaxmuon.data.text.pairs import Pair

Tokens = Int[np.ndarray, " length"]

MOST_LISTED = 2**22
"""The documents of a source that a run holds in memory, at about 150 bytes each."""
_BLOCK_TOKENS = 2**19
_COUNTED_BLOCKS = 16
_FINGERPRINT_BLOCKS = 512


class Corpus:
    """The tokens of several Megatron pairs as one stream.

    Attributes:
        pairs: Those that hold any.
        is_by_file: Whether they have too many documents to list. Each file then counts as one.
        catalog: Their documents.
    """

    def __init__(self, pairs: Sequence[Pair], *, may_be_by_file: bool = False) -> None:
        self.pairs = [pair for pair in pairs if pair.file.length]
        self.is_by_file = may_be_by_file and sum(pair.record.documents for pair in self.pairs) > MOST_LISTED
        if self.is_by_file:
            hashes = np.array([file_hash(pair.record) for pair in self.pairs], np.uint64)
            self.catalog = Catalog(hashes, np.array([pair.file.length for pair in self.pairs]))
        else:
            self.catalog = Catalog.joined([pair.record.read_catalog() for pair in self.pairs])
        self._starts = np.array([0, *itertools.accumulate(pair.file.length for pair in self.pairs)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def digest(self) -> str:
        return self.catalog.digest

    @property
    def largest_token(self) -> int:
        return max((pair.record.largest_token for pair in self.pairs), default=0)

    @property
    def stems(self) -> set[str]:
        """Those of the files that it may have in a run's cache."""
        return {stem for pair in self.pairs for stem in pair.stems}

    def read(self, start: int, stop: int) -> Tokens:
        """The tokens from `start` up to `stop`, which may lie in different files."""
        parts = _parts(self._starts, start, stop)
        return np.concatenate([self.pairs[n].file.read(first, last) for n, first, last in parts], dtype="<i4")

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those from `start` up to `stop`, as the files' own indices have them."""
        return [
            int(self._starts[n]) + position
            for n, first, last in _parts(self._starts, start, stop)
            for position in self.pairs[n].file.document_starts(first, last)
        ]

    def last_documents(self, start: int, stop: int, most: int) -> tuple[Catalog, Counts]:
        """Of those that lie whole in a span of one file. Also returns where each starts."""
        ((number, first, last),) = _parts(self._starts, start, stop)
        catalog = self.pairs[number].record.read_catalog()
        starts = catalog.starts
        chosen = np.flatnonzero((starts >= first) & (starts + catalog.lengths <= last))[-most:]
        return catalog[chosen], self._starts[number] + starts[chosen]

    def token_counts(self, vocab_size: int) -> Int[np.ndarray, " vocab"]:
        """Among up to 8 million tokens, in evenly spaced blocks."""
        counts = np.zeros(vocab_size, np.int64)
        for block in self._spaced_blocks(_COUNTED_BLOCKS):
            counts += np.bincount(block, minlength=vocab_size)
        return counts

    def sampled_digest(self) -> str:
        """What checkpoints knew a source by before they had its documents. It reads up to 268 million tokens."""
        digest = hashlib.sha256(str(len(self)).encode())
        for block in self._spaced_blocks(_FINGERPRINT_BLOCKS):
            digest.update(block.data)
        return digest.hexdigest()

    def _spaced_blocks(self, most: int) -> Iterator[Tokens]:
        blocks = math.ceil(len(self) / _BLOCK_TOKENS)
        sampled = min(blocks, most)
        for n in range(sampled):
            start = n * (blocks - 1) // max(sampled - 1, 1) * _BLOCK_TOKENS  # From the first block to the last.
            yield self.read(start, min(start + _BLOCK_TOKENS, len(self)))


class Excerpt:
    """Parts of a corpus's documents as one stream.

    Attributes:
        catalog: The documents of which it has any.
        is_by_file: Whether those are the corpus's files.
    """

    def __init__(self, corpus: Corpus, catalog: Catalog, origins: Counts, *, is_by_file: bool = False) -> None:
        """`origins` say where in the corpus each part starts."""
        self._corpus = corpus
        self._origins = origins
        self.catalog = catalog
        self.is_by_file = is_by_file
        self._document_starts = catalog.starts
        # A run is a stretch that the corpus has in one piece.
        shifts = origins - self._document_starts
        begins_run = np.diff(shifts, prepend=-1) != 0
        self._run_starts = np.append(self._document_starts[begins_run], catalog.tokens)
        self._run_origins = self._run_starts[:-1] + shifts[begins_run]

    @classmethod
    def of(cls, corpus: Corpus, starts: Counts | int, stops: Counts) -> Self:
        """The tokens from `starts` up to `stops` of each document."""
        is_in = stops > starts
        catalog = Catalog(corpus.catalog.hashes, stops - starts)[is_in]
        return cls(corpus, catalog, (corpus.catalog.starts + starts)[is_in], is_by_file=corpus.is_by_file)

    def without(self, hashes: Hashes) -> "Excerpt":
        is_kept = first_index(hashes, self.catalog.hashes) < 0
        return Excerpt(self._corpus, self.catalog[is_kept], self._origins[is_kept], is_by_file=self.is_by_file)

    def by_document(self, most: int) -> "Excerpt":
        """If it is by file, up to so many of its documents, as many from each file."""
        if not (self.is_by_file and len(self.catalog)):
            return self
        each = math.ceil(most / len(self.catalog))
        spans = zip(self._origins.tolist(), (self._origins + self.catalog.lengths).tolist(), strict=True)
        catalogs, origins = zip(*(self._corpus.last_documents(*span, each) for span in spans), strict=True)
        return Excerpt(self._corpus, Catalog.joined(catalogs), np.concatenate(origins))

    def __len__(self) -> int:
        return int(self._run_starts[-1])

    def read(self, start: int, stop: int) -> Tokens:
        parts = []
        for run, first, last in _parts(self._run_starts, start, stop):
            origin = int(self._run_origins[run])
            parts.append(self._corpus.read(origin + first, origin + last))
        return np.concatenate(parts)

    def document_starts(self, start: int, stop: int) -> Counts:
        """Those from `start` up to `stop`."""
        first, last = np.searchsorted(self._document_starts, [start, stop])
        starts = self._document_starts[first:last]
        if not self.is_by_file:
            return starts
        within_files = []
        for run, first, last in _parts(self._run_starts, start, stop):
            origin = int(self._run_origins[run])
            shift = int(self._run_starts[run]) - origin
            within_files += [x + shift for x in self._corpus.document_starts(origin + first, origin + last)]
        return np.union1d(starts, np.array(within_files, np.int64))


def file_hash(record: PairRecord) -> int:
    """What a catalog by file has in place of a document's."""
    return int(record.digest[:16], 16)


def _parts(edges: Int[np.ndarray, " edges"], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each interval between `edges` that a span reaches into, and the span's start and stop within it."""
    while start < stop:
        number = int(np.searchsorted(edges, start, "right")) - 1
        edge, next_edge = edges[number : number + 2].tolist()
        yield number, start - edge, min(stop, next_edge) - edge
        start = next_edge
