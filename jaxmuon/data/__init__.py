"""Files to documents, documents to tokens, and tokens to batches. These names serve the trainer, and are not public."""

from jaxmuon.data.batches import (
    Samples,
    Source,
    WeightedBatch,
    held_out_batches,
    read_ahead,
    samples_drawn,
    shuffle_seed,
    shuffled_batches,
    split_samples,
)
from jaxmuon.data.corpus import LEGACY_READER, READER, Corpus, as_pairs
from jaxmuon.data.files import DEFAULT_TEXT_KEY, FoundFiles, find_files, refuse_url
from jaxmuon.data.legacy import find_legacy_files, load_legacy_tokenizer
from jaxmuon.data.prepare import describe_nulls
from jaxmuon.data.tokenizer import BYTES, ByteTokenizer, Tokenizer, describe_ending, load_tokenizer

__all__ = [
    "BYTES",
    "DEFAULT_TEXT_KEY",
    "LEGACY_READER",
    "READER",
    "ByteTokenizer",
    "Corpus",
    "FoundFiles",
    "Samples",
    "Source",
    "Tokenizer",
    "WeightedBatch",
    "as_pairs",
    "describe_ending",
    "describe_nulls",
    "find_files",
    "find_legacy_files",
    "held_out_batches",
    "load_legacy_tokenizer",
    "load_tokenizer",
    "read_ahead",
    "refuse_url",
    "samples_drawn",
    "shuffle_seed",
    "shuffled_batches",
    "split_samples",
]
