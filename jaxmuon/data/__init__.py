"""Files to documents, documents to tokens, and tokens to batches. These names serve the trainer, and are not public."""

from jaxmuon.data.chat.chats import Chats, ChatSource, open_chats
from jaxmuon.data.chat.formats import RESERVED_ARGUMENTS
from jaxmuon.data.chat.pairs import Pairs, PairSource
from jaxmuon.data.chat.records import ChatRules, find_chat_files
from jaxmuon.data.chat.template import ChatTemplate
from jaxmuon.data.files.finding import DEFAULT_TEXT_KEY, FoundFiles, find_files
from jaxmuon.data.files.readers import FIRST_READER, READER, SECOND_READER
from jaxmuon.data.sampling.batches import (
    OwnRows,
    Rows,
    Samples,
    WeightedBatch,
    as_weighted,
    held_out_batches,
    read_ahead,
    share_out,
    shuffled_batches,
    spaced_indices,
)
from jaxmuon.data.sampling.catalog import Catalog, Counts
from jaxmuon.data.sampling.order import Cursor, all_cursors, samples_drawn, shuffle_seed
from jaxmuon.data.sampling.packed import Packed, pack_text, stack, unstack
from jaxmuon.data.sampling.sizes import BatchSizes
from jaxmuon.data.sampling.sources import Packing, SampleSplit, Source
from jaxmuon.data.text.cache import cached_corpora, open_text
from jaxmuon.data.text.corpus import Corpus, Excerpt
from jaxmuon.data.text.earlier_readers import find_legacy_files, tokenizer_of_reader
from jaxmuon.data.text.pair_record import DAMAGED_ARCHIVE
from jaxmuon.data.text.prepare import describe_nulls
from jaxmuon.data.text.source import TextSource
from jaxmuon.data.tokenizers.decoding import stream_decoded
from jaxmuon.data.tokenizers.tokenizer import (
    BYTES,
    ByteTokenizer,
    Tokenizer,
    TokenizerId,
    describe_ending,
    first_difference,
    identify,
    load_tokenizer,
)

__all__ = [
    "BYTES",
    "DAMAGED_ARCHIVE",
    "DEFAULT_TEXT_KEY",
    "FIRST_READER",
    "READER",
    "RESERVED_ARGUMENTS",
    "SECOND_READER",
    "BatchSizes",
    "ByteTokenizer",
    "Catalog",
    "ChatRules",
    "ChatSource",
    "ChatTemplate",
    "Chats",
    "Corpus",
    "Counts",
    "Cursor",
    "Excerpt",
    "FoundFiles",
    "OwnRows",
    "Packed",
    "Packing",
    "PairSource",
    "Pairs",
    "Rows",
    "SampleSplit",
    "Samples",
    "Source",
    "TextSource",
    "Tokenizer",
    "TokenizerId",
    "WeightedBatch",
    "all_cursors",
    "as_weighted",
    "cached_corpora",
    "describe_ending",
    "describe_nulls",
    "find_chat_files",
    "find_files",
    "find_legacy_files",
    "first_difference",
    "held_out_batches",
    "identify",
    "load_tokenizer",
    "open_chats",
    "open_text",
    "pack_text",
    "read_ahead",
    "samples_drawn",
    "share_out",
    "shuffle_seed",
    "shuffled_batches",
    "spaced_indices",
    "stack",
    "stream_decoded",
    "tokenizer_of_reader",
    "unstack",
]
