"""Cuts a stream of tokens into samples, and deals them into batches."""

import grain
import numpy as np
from jaxtyping import Int, Integer

Samples = Integer[np.ndarray, "samples seq_len+1"]
Batch = Int[np.ndarray, "batch seq_len+1"]
Rows = Int[np.ndarray, " rows"] | slice
"""The part of each batch that this process reads."""

_ALL = slice(None)


def split_samples(tokens: Integer[np.ndarray, " length"], seq_len: int, held_out: float) -> tuple[Samples, Samples]:
    """Returns views of the samples to train on, and of the last `held_out` share of them.

    The first is never empty, and the second only if `held_out` is 0.
    Sample i starts at token `i * seq_len` and has one token more than that, so no target is in two samples.
    """
    samples = np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[::seq_len]
    kept = max(len(samples) - max(round(held_out * len(samples)), held_out > 0), 1)
    return samples[:kept], samples[kept:]


def shuffled_batches(samples: Samples, size: int, seed: int, rows: Rows = _ALL) -> grain.MapDataset[Batch]:
    """Endless batches, shuffled anew each epoch. They are looked up by index, so a step number is all the state."""
    order = grain.MapDataset.range(len(samples)).shuffle(seed).repeat().batch(size)
    return order.map(lambda indices: samples[indices[rows]].astype(np.int32))


def spread_batches(samples: Samples, size: int, most: int, rows: Rows = _ALL) -> list[Batch]:
    """Up to `most` full batches, evenly spaced over the samples. Samples repeat only if they cannot fill one batch."""
    count = min(-(-len(samples) // size), max(len(samples) // size, 1), most)
    indices = np.arange(count * size) * len(samples) // max(count * size, 1)
    return [samples[batch[rows]].astype(np.int32) for batch in indices.reshape(count, size)]
