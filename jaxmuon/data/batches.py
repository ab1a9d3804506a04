"""Cuts streams of tokens into samples, and draws batches of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Float, Int

from jaxmuon.data.corpus import Corpus

Samples = Int[np.ndarray, "batch seq_and_last_target"]
OwnRows = Int[np.ndarray, " rows"] | slice
"""The part of each batch that this process reads."""

_ALL = slice(None)
_READ_AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


class Source(NamedTuple):
    """Sample i starts at token `i * seq_len` and has one token more than that, so no target is in two samples."""

    corpus: Corpus
    seq_len: int
    numbers: range
    weight: float

    def read(self, place: int) -> Int[np.ndarray, " seq_and_last_target"]:
        start = self.numbers[place] * self.seq_len
        return self.corpus.read(start, start + self.seq_len + 1)


def split_samples(corpus: Corpus, seq_len: int, held_out: float, weight: float = 1) -> tuple[Source, Source]:
    """The samples to train on, and the last `held_out` share of them, which is empty only if that is 0."""
    count = (len(corpus) - 1) // seq_len
    trained = max(count - max(round(held_out * count), held_out > 0), 1)
    return Source(corpus, seq_len, range(trained), weight), Source(corpus, seq_len, range(trained, count), weight)


def shuffled_batches(
    sources: Sequence[Source], size: int, seed: int, rows: OwnRows = _ALL
) -> grain.MapDataset[Samples]:
    """Endless batches, each source shuffled anew for each of its epochs. A step's number is all the state."""

    def order(n: int) -> grain.MapDataset:
        places = grain.MapDataset.range(len(sources[n].numbers)).shuffle(shuffle_seed(seed, n)).repeat()
        return places.map(lambda place: np.array([n, place]))

    mixed = grain.MapDataset.mix([*map(order, range(len(sources)))], [source.weight for source in sources])
    return mixed.batch(size).map(lambda picks: _read(sources, picks[rows]))


def shuffle_seed(seed: int, source: int) -> int:
    return (seed + source) % 2**32


def samples_drawn(weights: Sequence[float], total: int) -> list[int]:
    """How many of the first `total` samples of `shuffled_batches` each source gives."""

    def counting(n: int) -> grain.MapDataset:
        return grain.MapDataset.range(1).repeat().map_with_index(lambda index, _: (n, index + 1))

    mixed: Any = grain.MapDataset.mix([*map(counting, range(len(weights)))], weights)
    counts: dict[int, int] = {}
    for place in reversed(range(total)):  # A source's latest sample says how many it has given.
        counts.setdefault(*mixed[place])
        if sum(counts.values()) == total:
            break
    return [counts.get(n, 0) for n in range(len(weights))]


def read_ahead(batches: grain.MapDataset[Samples], start: int, stop: int) -> Iterable[Samples]:
    return batches.slice(slice(start, stop)).to_iter_dataset(_READ_AHEAD)


class WeightedBatch(NamedTuple):
    """`weights` are for all the rows of a batch, of which `samples` may be only this process's."""

    samples: Samples
    weights: Float[np.ndarray, " _rows"]


def held_out_batches(sources: Sequence[Source], size: int, most: int, rows: OwnRows = _ALL) -> list[WeightedBatch]:
    """Every sample once, or if `most` batches cannot hold them, samples that are evenly spaced within each source.

    The weights add up to 1, and those of a source to its share of the mix. Rows that fill the last batch have none.
    """
    sources = [source for source in sources if source.numbers]
    counts, total_weight = _share_out(size * most, sources), sum(source.weight for source in sources)
    picks, weights = [], []
    for n, (source, count) in enumerate(zip(sources, counts, strict=True)):
        picks += [(n, i * len(source.numbers) // count) for i in range(count)]
        weights += [source.weight / total_weight / count] * count
    padding = -len(picks) % size
    picks, weights = picks + picks[:1] * padding, weights + [0.0] * padding
    batches = zip(np.reshape(picks, (-1, size, 2)), np.reshape(weights, (-1, size)), strict=True)
    return [WeightedBatch(_read(sources, batch[rows]), own_weights) for batch, own_weights in batches]


def _share_out(samples: int, sources: Sequence[Source]) -> list[int]:
    """By weight, but at least one each. What a small source cannot use goes to the others."""
    counts = [0] * len(sources)
    scarcest_first = sorted(range(len(sources)), key=lambda n: len(sources[n].numbers) / sources[n].weight)
    for place, n in enumerate(scarcest_first):
        share = sources[n].weight / sum(sources[other].weight for other in scarcest_first[place:])
        counts[n] = min(max(round(share * samples), 1), len(sources[n].numbers))
        samples -= counts[n]
    return counts


def _read(sources: Sequence[Source], picks: Int[np.ndarray, "rows 2"]) -> Samples:
    return np.stack([sources[source].read(place) for source, place in picks.tolist()])
