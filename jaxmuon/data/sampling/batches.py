"""Draws batches from sources of samples: shuffled for training, and in order for scoring."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Int

from jaxmuon.data.sampling.order import Cursor, read_before, sample_order, samples_drawn, shuffle_seed
from jaxmuon.data.sampling.packed import Packed, stack
from jaxmuon.data.sampling.sizes import BatchSizes
from jaxmuon.data.sampling.sources import Source

__all__ = [
    "OwnRows",
    "Rows",
    "Samples",
    "WeightedBatch",
    "as_weighted",
    "held_out_batches",
    "read_ahead",
    "share_out",
    "shuffled_batches",
    "spaced_indices",
]

Samples = Int[np.ndarray, "batch seq_and_last_target"]
Rows = Samples | Packed
"""Where each row is one sequence and every target counts, the tokens say it all."""
OwnRows = Int[np.ndarray, " rows"] | slice
"""The part of each batch that this process reads."""

_ALL = slice(None)
_READ_AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


def shuffled_batches(
    sources: Sequence[Source],
    sizes: BatchSizes,
    seed: int,
    rows: Callable[[int], OwnRows] = lambda _: _ALL,
    cursors: Sequence[Sequence[Cursor]] | None = None,
    mixed: int = 0,
    skipped: int = 0,
    threads: int = 1,
) -> grain.MapDataset[Rows]:
    """Endless batches, each source shuffled anew for each of its epochs. A step's number is all the state.

    Args:
        sources: They take turns, by their weights.
        sizes: The rows of each batch.
        seed: Of the shuffles, unless there are `cursors`.
        rows: Which to read of a batch of some size.
        cursors: For each source, what has been read of it. The last is the one to go on with.
        mixed: How many turns these sources have had together, under these weights.
        skipped: How many further samples to pass over.
        threads: How many rows are read at once.
    """
    weights = [source.weight for source in sources]
    turns = samples_drawn(weights, mixed)

    def order(n: int) -> grain.MapDataset:
        own = cursors[n] if cursors else [Cursor(sources[n].split, shuffle_seed(seed, n), 0)]
        indices = sample_order(len(sources[n]), own[-1].seed, read_before(own))
        return _skipping(indices, own[-1].drawn - turns[n]).map(lambda index: (n, index))

    picks: Any = grain.MapDataset.mix([*map(order, range(len(sources)))], weights)
    own_rows = functools.cache(lambda size: np.arange(size)[rows(size)].tolist())
    read_each = ThreadPoolExecutor(threads).map if threads > 1 else map

    def batch(done: int) -> Rows:
        first = mixed + skipped + sizes.samples(done)
        own_picks = [picks[first + row] for row in own_rows(sizes.of_step(done + 1))]
        samples: Any = list(read_each(lambda pick: sources[pick[0]].read(pick[1]), own_picks))
        return stack(samples) if isinstance(samples[0], Packed) else np.stack(samples)

    return _endless(batch)


def read_ahead(batches: grain.MapDataset[Rows], start: int, stop: int) -> Iterable[Rows]:
    return batches.slice(slice(start, stop)).to_iter_dataset(_READ_AHEAD)


class WeightedBatch(NamedTuple):
    """`rows` may be only this process's. The whole batch has `targets` that count, and this `share` of the loss."""

    rows: Packed
    share: float
    targets: int


def as_weighted(rows: Rows) -> WeightedBatch:
    """A training batch, in the form that is scored. Only its rows are known, so its targets are not counted."""
    if not isinstance(rows, Packed):
        rows = Packed(rows[:, :-1], rows[:, 1:], np.ones_like(rows[:, 1:], np.float32), None, None)
    return WeightedBatch(rows, 1.0, 0)


def held_out_batches(
    source: Source, size: int, most: int | None = None, rows: OwnRows = _ALL
) -> Iterator[WeightedBatch]:
    """Every sample once, or the `most` that are wanted, evenly spaced. Rows that fill the last batch do not count."""
    indices = spaced_indices(source, most)
    count = len(indices)
    targets = [source.target_count(index) for index in indices]
    total = max(sum(targets), 1)
    for start in range(0, count, size):
        own = np.arange(start, start + size)[rows]
        batch = stack([source.read_packed(indices[i if i < count else 0]) for i in own])
        own_targets = sum(targets[start : start + size])
        yield WeightedBatch(
            batch._replace(weights=batch.weights * (own < count)[:, None]), own_targets / total, own_targets
        )


def spaced_indices(source: Source, most: int | None) -> list[int]:
    count = len(source) if most is None else min(most, len(source))
    return [i * len(source) // count for i in range(count)]


def share_out(samples: int, sources: Sequence[Source]) -> list[int]:
    """By weight, but at least one each. What a small source cannot use goes to the others."""
    counts = [0] * len(sources)
    scarcest_first = sorted(range(len(sources)), key=lambda n: len(sources[n]) / sources[n].weight)
    for index, n in enumerate(scarcest_first):
        share = sources[n].weight / sum(sources[other].weight for other in scarcest_first[index:])
        counts[n] = min(max(round(share * samples), 1), len(sources[n]))
        samples -= counts[n]
    return counts


def _skipping(endless: grain.MapDataset, count: int) -> grain.MapDataset:
    """A slice would have an end, and `mix` would overflow in working out its own."""
    return _endless(lambda index: endless[index + count])


def _endless(item_at: Callable[[int], Any]) -> grain.MapDataset:
    return grain.MapDataset.range(1).repeat().map_with_index(lambda index, _: item_at(index))
