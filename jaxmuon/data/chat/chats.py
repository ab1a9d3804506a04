"""One source of chats: tokenised once into a cache, and read from there in any order."""

import contextlib
import datetime
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jaxmuon.data.chat.cache import ChatWriter, write_chats
from jaxmuon.data.chat.masks import Mask
from jaxmuon.data.chat.records import ChatRules
from jaxmuon.data.chat.template import find_templates
from jaxmuon.data.files.kinds import RECORD_SUFFIX, FileKind
from jaxmuon.data.files.stamps import file_hashes
from jaxmuon.data.sampling.catalog import Catalog, Counts
from jaxmuon.data.sampling.packed import Packed, pack
from jaxmuon.data.sampling.sources import Packing, SampleSplit
from jaxmuon.data.text.corpus import Corpus
from jaxmuon.data.text.pair_record import DAMAGED_ARCHIVE
from jaxmuon.data.text.pairs import open_pair
from jaxmuon.data.tokenizers.tokenizer import Ids, Tokenizer

_TODAYS_RULES = ChatRules()


class Chats:
    """The sequences of a source of chats. A chat gives one, or several if its template rewrites earlier turns.

    Attributes:
        catalog: Each sequence's length, up to and including its last trained token, under the hash of its chat.
        chat_numbers: Which chat each sequence is from, rising from 0 without gaps.
        date: The day that its template prints, if it prints one.
        notes: The end of a line about the source.
    """

    noun = "chat"
    writer = ChatWriter

    def __init__(self, prefix: Path, date: datetime.date | None) -> None:
        prefix.with_suffix(RECORD_SUFFIX).stat()  # Without that, damage could not be seen.
        self._stream = Corpus([open_pair(prefix.with_suffix(".idx"), prefix.parent)])
        with prefix.with_suffix(".npz").open("rb") as file, np.load(file) as summary:
            self.catalog = Catalog(summary["hashes"], self._stream.catalog.lengths)
            self.chat_numbers: Counts = summary["chat_numbers"]
            self.notes = str(summary["notes"])
            self._turn_sequences = summary["turn_sequences"]
            self._turn_starts, self._turn_ends = summary["turn_edges"].reshape(-1, 2).T
        self.date = date
        self._starts = self.catalog.starts
        self._turn_rooms = self._turn_ends - 1  # The shortest row that holds each.

    @property
    def digest(self) -> str:
        """Identifies the tokens, the mask and the boundaries."""
        digest = hashlib.sha256(self._stream.digest.encode())
        digest.update(self.chat_numbers.astype("<i8").data)
        return digest.hexdigest()

    @property
    def largest_token(self) -> int:
        return self._stream.largest_token >> 1

    @property
    def stems(self) -> set[str]:
        return self._stream.stems

    def read(self, n: int, length: int) -> tuple[Ids, Mask]:
        """The first tokens of sequence `n`, and for each whether the model is trained to predict it."""
        start = int(self._starts[n])
        numbers = self._stream.read(start, start + length)
        return numbers >> 1, (numbers & 1).astype(bool)

    def fitting_lengths(self, seq_len: int) -> Counts:
        """Each sequence up to the end of its last turn that a row has room for, which may be none."""
        fits = self._turn_rooms <= seq_len
        lengths = np.zeros(len(self.catalog), np.int64)
        np.maximum.at(lengths, self._turn_sequences[fits], self._turn_ends[fits])
        return lengths

    def dropped_fraction(self, lengths: Counts) -> float:
        """The share of the trained tokens that lie beyond these `lengths` of the sequences."""
        sizes = self._turn_ends - self._turn_starts
        return float(sizes[self._turn_ends > lengths[self._turn_sequences]].sum() / sizes.sum())

    def seq_len_for(self, dropped_fraction: float) -> int:
        """The shortest row that drops no more than this share."""
        longest_first = np.argsort(-self._turn_rooms)
        dropped = np.cumsum((self._turn_ends - self._turn_starts)[longest_first])
        first_kept = np.searchsorted(dropped[:-1], dropped_fraction * dropped[-1], "right")
        return int(self._turn_rooms[longest_first[first_kept]])

    def token_counts(self, vocab_size: int) -> Int[np.ndarray, " vocab"]:
        """Of the trained ones."""
        return self._stream.token_counts(2 * vocab_size)[1::2]

    def sampled_digest(self) -> str:
        """As that of a `Corpus`."""
        digest = hashlib.sha256(self._stream.sampled_digest().encode())
        for numbers in (self.catalog.lengths, self.chat_numbers):
            digest.update(numbers.astype("<i8").data)
        return digest.hexdigest()


class ChatSource:
    """The first `lengths` tokens of each sequence of `chats`, in rows.

    Attributes:
        members: The sequences that have any.
    """

    def __init__(self, chats: Chats, lengths: Counts, seq_len: int, packing: Packing, weight: float = 1) -> None:
        self.chats = chats
        self.weight = weight
        self.members = np.flatnonzero(lengths)
        self.split = SampleSplit(Catalog(chats.catalog.hashes, lengths)[self.members], seq_len, packing)
        self._by_row = np.argsort(self.split.rows, kind="stable")
        self._sorted_rows = self.split.rows[self._by_row]

    def __len__(self) -> int:
        return self.split.samples

    def read(self, index: int) -> Packed:
        return self.read_packed(index)

    def read_packed(self, index: int) -> Packed:
        first, stop = np.searchsorted(self._sorted_rows, [index, index + 1])
        own = self._by_row[first:stop]
        return pack(
            map(self.chats.read, self.members[own].tolist(), self.split.catalog.lengths[own].tolist()),
            self.split.seq_len,
        )

    def target_count(self, index: int) -> int:
        return int(np.count_nonzero(self.read_packed(index).weights))


def open_chats(
    files: Mapping[Path, FileKind],
    tokenizer: Tokenizer,
    cache: Path,
    rules: ChatRules = _TODAYS_RULES,
    date: datetime.date | None = None,
    kind: type[Chats] = Chats,
) -> Chats:
    """Tokenises the chats in `files`, unless the folder `cache` has them whole. `date` is by default today's."""
    prints_date = any("strftime_now" in source for source in find_templates(tokenizer.files).values())
    date = (date or _today()) if prints_date else None
    prefix = cache / _cache_key(files, tokenizer, f"{kind.noun}s {json.dumps(rules, sort_keys=True)} {date}", cache)
    with contextlib.suppress(FileNotFoundError, *DAMAGED_ARCHIVE):
        return kind(prefix, date)
    write_chats(files, tokenizer, rules, date, prefix, kind.writer)
    return kind(prefix, date)


def _cache_key(files: Mapping[Path, FileKind], tokenizer: Tokenizer, rules: str, cache: Path) -> str:
    """A hash of everything that the tokens depend on."""
    digest = hashlib.sha256(rules.encode())
    for name, content in sorted(tokenizer.files.items()):
        digest.update(name.encode() + hashlib.sha256(content).digest())
    for kind, content in zip(files.values(), file_hashes(files, cache), strict=True):
        digest.update(kind.encode() + content)
    return digest.hexdigest()[:32]


def _today() -> datetime.date:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")  # The convention of reproducible builds.
    if not epoch:
        return datetime.date.today()
    if not epoch.isdecimal():
        raise ValueError(f"SOURCE_DATE_EPOCH must be a number of seconds since 1970, but is {epoch!r}.")
    return datetime.datetime.fromtimestamp(int(epoch), datetime.UTC).date()
