"""Cuts streams of tokens into samples, and deals them into batches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Int

from jaxmuon.data.corpus import Corpus

Batch = Int[np.ndarray, "batch seq_len+1"]
Rows = Int[np.ndarray, " rows"] | slice
"""The part of each batch that this process reads."""

_ALL = slice(None)
_READ_AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


class Samples(NamedTuple):
    """Sample i starts at token `i * seq_len` and has one token more than that, so no target is in two samples."""

    corpus: Corpus
    seq_len: int
    numbers: range
    weight: float

    def read(self, place: int) -> Int[np.ndarray, " seq_len+1"]:
        start = self.numbers[place] * self.seq_len
        return self.corpus.read(start, start + self.seq_len + 1)


def split_samples(corpus: Corpus, seq_len: int, held_out: float, weight: float = 1) -> tuple[Samples, Samples]:
    """The samples to train on, and the last `held_out` share of them, which is empty only if that is 0."""
    count = (len(corpus) - 1) // seq_len
    kept = max(count - max(round(held_out * count), held_out > 0), 1)
    return Samples(corpus, seq_len, range(kept), weight), Samples(corpus, seq_len, range(kept, count), weight)


def shuffled_batches(sources: Sequence[Samples], size: int, seed: int, rows: Rows = _ALL) -> grain.MapDataset[Batch]:
    """Endless batches, each source shuffled anew for each of its epochs. A step's number is all the state."""

    def order(n: int) -> grain.MapDataset:
        places = grain.MapDataset.range(len(sources[n].numbers)).shuffle((seed + n) % 2**32).repeat()
        return places.map(lambda place: np.array([n, place]))

    mixed = grain.MapDataset.mix([*map(order, range(len(sources)))], [source.weight for source in sources])
    return mixed.batch(size).map(lambda picks: _read(sources, picks[rows]))


def read_ahead(batches: grain.MapDataset[Batch], start: int, stop: int) -> Iterable[Batch]:
    return batches.slice(slice(start, stop)).to_iter_dataset(_READ_AHEAD)


def spread_batches(sources: Sequence[Samples], size: int, most: int, rows: Rows = _ALL) -> list[Batch]:
    """Up to `most` full batches, shared out by weight and evenly spaced within each source."""
    if not (total := sum(len(source.numbers) for source in sources)):
        return []
    count, weights = size * min(max(total // size, 1), most), np.cumsum([0, *(source.weight for source in sources)])
    shares = np.diff(np.round(count * weights / weights[-1]).astype(int))
    picks = [(n, i * len(sources[n].numbers) // share) for n, share in enumerate(shares) for i in range(share)]
    return [_read(sources, batch[rows]) for batch in np.reshape(picks, (-1, size, 2))]


def _read(sources: Sequence[Samples], picks: Int[np.ndarray, "rows 2"]) -> Batch:
    return np.stack([sources[source].read(place) for source, place in picks])
