"""Several sequences in one row, each with its own positions and targets."""

import bisect
import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Integer

__all__ = ["Packed", "pack_text", "stack", "unstack"]

PADDING = -1
Ids = Integer[np.ndarray, " _length"]


class Packed(NamedTuple):
    """One row or a batch. `weights` are those of the targets. Without `segment_ids`, a row is one sequence.

    Pairs get a `reference` before they are scored: a log-probability for each segment, at the index of its number.
    """

    tokens: Int[np.ndarray, "*rows seq"]
    targets: Int[np.ndarray, "*rows seq"]
    weights: Float[np.ndarray, "*rows seq"]
    positions: Int[np.ndarray, "*rows seq"] | None
    segment_ids: Int[np.ndarray, "*rows seq"] | None
    reference: Float[np.ndarray, "*rows seq"] | None = None


def pack(sequences: Iterable[tuple[Ids, Bool[np.ndarray, " _length"]]], seq_len: int) -> Packed:
    """One row, from each sequence's tokens and whether they are trained.

    A sequence's last token is only a target, and takes no place. What is left over is padding.
    """
    tokens, targets, positions = np.zeros((3, seq_len), np.int32)
    weights = np.zeros(seq_len, np.float32)
    segment_ids = np.full(seq_len, PADDING, np.int32)
    start = 0
    for number, (ids, is_trained) in enumerate(sequences):
        own = slice(start, start + len(ids) - 1)
        tokens[own] = ids[:-1]
        targets[own] = ids[1:]
        weights[own] = is_trained[1:]
        positions[own] = np.arange(len(ids) - 1)
        segment_ids[own] = number
        start = own.stop
    positions[start:] = np.arange(seq_len - start)
    return Packed(tokens, targets, weights, positions, segment_ids)


def pack_text(documents: Iterable[Ids], seq_len: int) -> Packed:
    """The same, with every token trained."""
    return pack(((ids, np.ones(len(ids), bool)) for ids in documents), seq_len)


def stack(rows: Sequence[Packed]) -> Packed:
    return Packed._make(None if column[0] is None else np.stack(column) for column in zip(*rows, strict=True))


def unstack(batch: Packed) -> list[Packed]:
    return [Packed._make(None if column is None else column[n] for column in batch) for n in range(len(batch.tokens))]


def best_fit(sizes: Int[np.ndarray, " items"], capacity: int) -> Int[np.ndarray, " items"]:
    """Each item's row, by best-fit decreasing: the largest goes first, into the fullest row that has room.

    A run's place in its data counts these rows, so the result must never change.
    """
    # Shuffled, or neighbours in the file that are equally long would share a row. NumPy has frozen this generator.
    shuffled = np.random.RandomState(0).permutation(len(sizes))
    largest_first = shuffled[np.argsort(-sizes[shuffled].astype(np.int64), kind="stable")]
    rows = np.empty(len(sizes), np.int64)
    row_count = 0
    rooms: list[int] = []  # The distinct amounts of room that rows have, in order.
    rows_with: dict[int, list[int]] = collections.defaultdict(list)
    for item, size in zip(largest_first.tolist(), sizes[largest_first].tolist(), strict=True):
        tightest = bisect.bisect_left(rooms, size)
        if tightest < len(rooms):
            room = rooms[tightest]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[tightest]
        else:
            room = capacity
            row = row_count
            row_count = row_count + 1
        if not rows_with[room - size]:
            bisect.insort(rooms, room - size)
        rows_with[room - size].append(row)
        rows[item] = row
    return rows
