"""Cuts a stream of tokens into samples, and deals them into batches."""

import grain
import numpy as np
from jaxtyping import Int, Integer

Samples = Integer[np.ndarray, "samples seq_len+1"]
Batch = Int[np.ndarray, "batch seq_len+1"]


def split_samples(tokens: Integer[np.ndarray, " length"], seq_len: int, held_out: float) -> tuple[Samples, Samples]:
    """Returns views of the samples to train on, and of the last `held_out` share of them. Neither is empty.

    Sample i starts at token `i * seq_len` and has one token more than that, so no target is in two samples.
    """
    samples = np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[::seq_len]
    count = min(max(round(held_out * len(samples)), 1), len(samples) - 1)
    return samples[:-count], samples[-count:]


def shuffled_batches(samples: Samples, size: int, seed: int) -> grain.MapDataset[Batch]:
    """Endless batches, shuffled anew each epoch. They are looked up by index, so a step number is all the state."""
    order = grain.MapDataset.range(len(samples)).shuffle(seed).repeat().batch(size)
    return order.map(lambda indices: samples[indices].astype(np.int32))


def spread_batches(samples: Samples, size: int, most: int) -> list[Batch]:
    """Up to `most` full batches, evenly spaced over the samples. Samples repeat only if they cannot fill one batch."""
    count = max(min(len(samples) // size, most), 1)
    indices = np.arange(count * size) * len(samples) // (count * size)
    return np.split(samples[indices].astype(np.int32), count)
