"""The order in which a run draws its samples, which may go on from where earlier runs stopped."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Bool, Int

from jaxmuon.data.sampling.catalog import Catalog
from jaxmuon.data.sampling.sources import SampleSplit

__all__ = ["Cursor", "all_cursors", "read_before", "samples_drawn", "shuffle_seed"]


class Cursor(NamedTuple):
    """The first `drawn` samples of a source, so cut and so shuffled. It may span many epochs.

    Attributes:
        split: What was trained on.
        seed: Of the shuffles.
        drawn: The number of samples.
        held_out: The documents that were scored instead.
        share: The `data.held_out` that chose those.
        joined: The readings of further sources, whose documents this one took in as it began.
    """

    split: SampleSplit
    seed: int
    drawn: int
    held_out: Catalog = Catalog.joined([])
    share: float = 0
    joined: Sequence[Sequence[Any]] = ()


def all_cursors(cursors: Iterable[Cursor]) -> Iterator[Cursor]:
    """With those that they joined."""
    for cursor in cursors:
        yield cursor
        for other in cursor.joined:
            yield from all_cursors(other)


def shuffle_seed(seed: int, source: int) -> int:
    return (seed + source) % 2**32


def sample_order(samples: int, seed: int, overlap: Int[np.ndarray, " samples"] | None = None) -> grain.MapDataset[int]:
    """Endless, and shuffled anew for each epoch.

    `overlap` says how much of each sample earlier runs have read in the epoch under way. The first pass then starts
    with those that they never touched, and ends with those that they read whole.
    """
    epochs = grain.MapDataset.range(samples).shuffle(seed).repeat()
    if overlap is None:
        return epochs
    shuffled = np.random.RandomState(seed).permutation(samples)  # NumPy has frozen this generator.
    first_pass = shuffled[np.argsort(overlap[shuffled], kind="stable")]
    return epochs.map_with_index(lambda index, sample: int(first_pass[index]) if index < samples else sample)


def read_before(cursors: Sequence[Cursor]) -> Int[np.ndarray, " samples"] | None:
    """For the last of these cursors, how many tokens of each sample the others took in the epoch under way."""
    *earlier, last = cursors
    return _overlap(last.split, _unfinished_epoch(earlier) + _joined_epochs(last))


def samples_drawn(weights: Sequence[float], total: int) -> list[int]:
    """How many of the first `total` samples of a mix each source gives."""

    def counting(n: int) -> grain.MapDataset:
        return grain.MapDataset.range(1).repeat().map_with_index(lambda index, _: (n, index + 1))

    mixed: Any = grain.MapDataset.mix([*map(counting, range(len(weights)))], weights)
    counts: dict[int, int] = {}
    for index in reversed(range(total)):  # A source's latest sample says how many it has given.
        counts.setdefault(*mixed[index])
        if sum(counts.values()) == total:
            break
    return [counts.get(n, 0) for n in range(len(weights))]


_Read = list[tuple[SampleSplit, Bool[np.ndarray, " _samples"]]]
"""Cuts, and which samples of each were read."""


def _unfinished_epoch(cursors: Sequence[Cursor]) -> _Read:
    read: _Read = []
    for cursor in cursors:
        samples = cursor.split.samples
        finishes_epoch = cursor.drawn >= samples
        read = [] if finishes_epoch else read + _joined_epochs(cursor)
        if cursor.drawn % samples:
            order = sample_order(samples, cursor.seed, _overlap(cursor.split, read))
            read.append((cursor.split, _drawn_in_last_epoch(order, samples, cursor.drawn)))
    return read


def _joined_epochs(cursor: Cursor) -> _Read:
    return [read for other in cursor.joined for read in _unfinished_epoch(other)]


def _overlap(split: SampleSplit, read: _Read) -> Int[np.ndarray, " samples"] | None:
    return np.sum([split.overlap(earlier, was_read) for earlier, was_read in read], axis=0) if read else None


def _drawn_in_last_epoch(order: Any, samples: int, drawn: int) -> Bool[np.ndarray, " samples"]:
    """The shuffle cannot be inverted, so this goes through the drawn part or the rest, whichever is shorter."""
    start = drawn - drawn % samples
    is_mostly_drawn = drawn - start > samples // 2
    indices = range(drawn, start + samples) if is_mostly_drawn else range(start, drawn)
    was_read = np.full(samples, is_mostly_drawn)
    was_read[np.fromiter(map(order.__getitem__, indices), np.int64, len(indices))] = not is_mostly_drawn
    return was_read
