"""Files to documents, documents to tokens, and tokens to batches. These names serve the trainer, and are not public."""

from jaxmuon.data.batches import (
    OwnRows,
    Rows,
    Samples,
    WeightedBatch,
    as_weighted,
    held_out_batches,
    read_ahead,
    shuffled_batches,
)
from jaxmuon.data.chat_records import find_chat_files
from jaxmuon.data.chat_template import ChatTemplate
from jaxmuon.data.chats import Chats, open_chats
from jaxmuon.data.corpus import LEGACY_READER, READER, Corpus, Fingerprint, as_pairs
from jaxmuon.data.decoding import stream_decoded
from jaxmuon.data.files import DEFAULT_TEXT_KEY, FoundFiles, find_files, refuse_url
from jaxmuon.data.legacy import find_legacy_files, load_legacy_tokenizer
from jaxmuon.data.order import Reading, read_before, samples_drawn, shuffle_seed
from jaxmuon.data.packed import Packed, pack_text, stack
from jaxmuon.data.prepare import describe_nulls
from jaxmuon.data.sources import ChatSource, Cut, Source, TextSource, all_samples, split_chats, split_samples
from jaxmuon.data.tokenizer import BYTES, ByteTokenizer, Tokenizer, describe_ending, first_difference, load_tokenizer

__all__ = [
    "BYTES",
    "DEFAULT_TEXT_KEY",
    "LEGACY_READER",
    "READER",
    "ByteTokenizer",
    "ChatSource",
    "ChatTemplate",
    "Chats",
    "Corpus",
    "Cut",
    "Fingerprint",
    "FoundFiles",
    "OwnRows",
    "Packed",
    "Reading",
    "Rows",
    "Samples",
    "Source",
    "TextSource",
    "Tokenizer",
    "WeightedBatch",
    "all_samples",
    "as_pairs",
    "as_weighted",
    "describe_ending",
    "describe_nulls",
    "find_chat_files",
    "find_files",
    "find_legacy_files",
    "first_difference",
    "held_out_batches",
    "load_legacy_tokenizer",
    "load_tokenizer",
    "open_chats",
    "pack_text",
    "read_ahead",
    "read_before",
    "refuse_url",
    "samples_drawn",
    "shuffle_seed",
    "shuffled_batches",
    "split_chats",
    "split_samples",
    "stack",
    "stream_decoded",
]
