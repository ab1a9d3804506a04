"""The order in which a run draws its samples, which may go on from where earlier runs stopped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Bool, Int

from jaxmuon.data.sources import Cut, Source

__all__ = ["Reading", "read_before", "samples_drawn", "shuffle_seed"]


class Reading(NamedTuple):
    """The first `drawn` samples of a source, so cut and so shuffled. It may span many epochs."""

    cut: Cut
    seed: int
    drawn: int

    def to_json(self) -> dict[str, int]:
        cut = {name: size for name, size in self.cut._asdict().items() if size is not None}
        return cut | {"seed": self.seed, "drawn": self.drawn}

    @classmethod
    def from_json(cls, stored: dict[str, int]) -> "Reading":
        return cls(Cut(stored["seq_len"], stored["samples"], stored.get("chats")), stored["seed"], stored["drawn"])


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
    return epochs.map_with_index(lambda index, place: int(first_pass[index]) if index < samples else place)


def read_before(source: Source, earlier: Sequence[Reading]) -> Int[np.ndarray, " samples"] | None:
    """How many tokens of each sample these readings, oldest first, took in the epoch under way. None if none did."""
    return _overlap(source, _unfinished_epoch(source, earlier))


def samples_drawn(weights: Sequence[float], total: int) -> list[int]:
    """How many of the first `total` samples of a mix each source gives."""

    def counting(n: int) -> grain.MapDataset:
        return grain.MapDataset.range(1).repeat().map_with_index(lambda index, _: (n, index + 1))

    mixed: Any = grain.MapDataset.mix([*map(counting, range(len(weights)))], weights)
    counts: dict[int, int] = {}
    for place in reversed(range(total)):  # A source's latest sample says how many it has given.
        counts.setdefault(*mixed[place])
        if sum(counts.values()) == total:
            break
    return [counts.get(n, 0) for n in range(len(weights))]


_Read = list[tuple[Cut, Bool[np.ndarray, " _samples"]]]
"""Cuts of one source, and which samples of each were read."""


def _unfinished_epoch(source: Source, readings: Sequence[Reading]) -> _Read:
    read: _Read = []
    for cut, seed, drawn in readings:
        if drawn >= cut.samples:  # It finished the epoch that it came into.
            read = []
        order = sample_order(cut.samples, seed, _overlap(source.cut_as(cut), read) if read else None)
        if drawn % cut.samples:
            read.append((cut, _drawn_in_last_epoch(order, cut.samples, drawn)))
    return read


def _overlap(source: Source, read: _Read) -> Int[np.ndarray, " samples"] | None:
    return np.sum([source.overlap(cut, was_read) for cut, was_read in read], axis=0) if read else None


def _drawn_in_last_epoch(order: Any, samples: int, drawn: int) -> Bool[np.ndarray, " samples"]:
    """The shuffle cannot be inverted, so this goes through the drawn part or the rest, whichever is shorter."""
    start = drawn - drawn % samples
    is_mostly_drawn = drawn - start > samples // 2
    indices = range(drawn, start + samples) if is_mostly_drawn else range(start, drawn)
    was_read = np.full(samples, is_mostly_drawn)
    was_read[np.fromiter(map(order.__getitem__, indices), np.int64, len(indices))] = not is_mostly_drawn
    return was_read
