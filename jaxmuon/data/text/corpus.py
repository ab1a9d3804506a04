"""One source of tokens: Megatron pairs end to end, and excerpts of its documents."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from jaxmuon.data.sampling.catalog import Catalog, Counts
from jaxmuon.data.text.pairs import Pair

Tokens = Int[np.ndarray, " length"]

_BLOCK_TOKENS = 2**19
_COUNTED_BLOCKS = 16
_FINGERPRINT_BLOCKS = 512


class Corpus:
    """The tokens of several Megatron pairs as one stream.

    Attributes:
        pairs: Those that hold any.
        catalog: Their documents.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs = [pair for pair in pairs if pair.file.length]
        self.catalog = Catalog.joined([pair.record.catalog for pair in self.pairs])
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
    """The tokens from `starts` up to `stops` of each document of a corpus, as one stream.

    Attributes:
        catalog: The documents of which it has any.
    """

    def __init__(self, corpus: Corpus, starts: Counts | int, stops: Counts) -> None:
        self._corpus = corpus
        is_in = stops > starts
        self.catalog = Catalog(corpus.catalog.hashes, stops - starts)[is_in]
        self._document_starts = self.catalog.starts
        # A run is a stretch that the corpus has in one piece.
        shifts = (corpus.catalog.starts + starts)[is_in] - self._document_starts
        begins_run = np.diff(shifts, prepend=-1) != 0
        self._run_starts = np.append(self._document_starts[begins_run], self.catalog.tokens)
        self._run_origins = self._run_starts[:-1] + shifts[begins_run]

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
        return self._document_starts[first:last]


def _parts(edges: Int[np.ndarray, " edges"], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each interval between `edges` that a span reaches into, and the span's start and stop within it."""
    while start < stop:
        number = int(np.searchsorted(edges, start, "right")) - 1
        edge, next_edge = edges[number : number + 2].tolist()
        yield number, start - edge, min(stop, next_edge) - edge
        start = next_edge
