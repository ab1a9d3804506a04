"""Cuts text and chats into samples, each of which is a row of a batch."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxmuon.data.chats import Chats
from jaxmuon.data.corpus import Corpus
from jaxmuon.data.packed import Packed, best_fit, pack, pack_text

__all__ = ["ChatSource", "Cut", "Source", "TextSource", "all_samples", "split_chats", "split_samples"]


class Cut(NamedTuple):
    """How a source was cut for training: into so many `samples`, and if it is chats, from the first so many."""

    seq_len: int
    samples: int
    chats: int | None = None


@dataclasses.dataclass(frozen=True)
class TextSource:
    """Sample i starts at token `i * seq_len` and has one token more than that, so no target is in two samples."""

    corpus: Corpus
    seq_len: int
    numbers: range
    weight: float = 1
    has_documents: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def cut(self) -> Cut:
        return Cut(self.seq_len, len(self))

    def read(self, place: int) -> Int[np.ndarray, " seq_and_last_target"]:
        return self.corpus.read(*self._span(place))

    def read_packed(self, place: int) -> Packed:
        start, stop = self._span(place)
        cuts = self.corpus.document_starts(start + 1, stop) - start if self.has_documents else []
        row = pack_text(np.split(self.read(place), cuts), self.seq_len)
        return row if self.has_documents else row._replace(positions=None, segment_ids=None)

    def target_count(self, place: int) -> int:
        start, stop = self._span(place)
        return stop - start - 1 - (len(self.corpus.document_starts(start + 1, stop)) if self.has_documents else 0)

    def overlap(self, cut: Cut, was_read: Bool[np.ndarray, " earlier"]) -> Int[np.ndarray, " samples"]:
        """How many tokens of each sample lay in those samples of another cut that were read."""
        edges = np.arange(self.numbers.start, self.numbers.stop + 1) * self.seq_len
        whole, part = np.divmod(np.minimum(edges, cut.samples * cut.seq_len), cut.seq_len)
        samples_before, is_within = np.append(0, np.cumsum(was_read)), np.append(was_read, False)
        return np.diff(samples_before[whole] * cut.seq_len + is_within[whole] * part)

    def cut_as(self, cut: Cut) -> "TextSource":
        return dataclasses.replace(self, seq_len=cut.seq_len, numbers=range(cut.samples))

    def after(self, cut: Cut) -> "TextSource":
        """Only the samples that lie beyond all those of another cut."""
        first = max(self.numbers.start, math.ceil(cut.samples * cut.seq_len / self.seq_len))
        return dataclasses.replace(self, numbers=range(first, self.numbers.stop))

    def _span(self, place: int) -> tuple[int, int]:
        start = self.numbers[place] * self.seq_len
        return start, min(start + self.seq_len + 1, len(self.corpus))


class ChatSource:
    """The chats with these `numbers`, packed whole. Those that are too long for a row are left out.

    Attributes:
        members: The sequences that are in, row by row.
    """

    has_documents = True

    def __init__(self, chats: Chats, seq_len: int, numbers: range, weight: float = 1) -> None:
        self.chats, self.seq_len, self.numbers, self.weight = chats, seq_len, numbers, weight
        is_ours = (numbers.start <= chats.chat_numbers) & (chats.chat_numbers < numbers.stop)
        sequences = np.flatnonzero(is_ours & (chats.lengths - 1 <= seq_len))
        rows = best_fit(chats.lengths[sequences] - 1, seq_len)
        by_row = np.argsort(rows, kind="stable")
        self.members, self._rows = sequences[by_row], rows[by_row]

    def __len__(self) -> int:
        return int(self._rows[-1]) + 1 if len(self._rows) else 0

    @property
    def cut(self) -> Cut:
        return Cut(self.seq_len, len(self), len(self.numbers))

    def read_packed(self, place: int) -> Packed:
        first, stop = np.searchsorted(self._rows, [place, place + 1])
        return pack(map(self.chats.read, self.members[first:stop].tolist()), self.seq_len)

    def target_count(self, place: int) -> int:
        return int(np.count_nonzero(self.read_packed(place).weights))

    def overlap(self, cut: Cut, was_read: Bool[np.ndarray, " earlier"]) -> Int[np.ndarray, " samples"]:
        """How many tokens of each sample lay in those samples of another cut that were read."""
        earlier = self.cut_as(cut)
        is_read = np.isin(self.members, earlier.members[was_read[earlier._rows]])
        return np.bincount(self._rows, is_read * self.chats.lengths[self.members], len(self)).astype(np.int64)

    def cut_as(self, cut: Cut) -> "ChatSource":
        return ChatSource(self.chats, cut.seq_len, range(cut.chats or 0))

    def after(self, cut: Cut) -> "ChatSource":
        """Only the chats that lie beyond all those of another cut."""
        if (cut.chats or 0) <= self.numbers.start:
            return self
        return ChatSource(self.chats, self.seq_len, range(cut.chats or 0, self.numbers.stop), self.weight)


Source = TextSource | ChatSource


def split_samples(
    corpus: Corpus, seq_len: int, held_out: float, weight: float = 1, has_documents: bool = False
) -> tuple[TextSource, TextSource]:
    """The samples to train on, and the last `held_out` share of them, which is empty only if that is 0."""
    training, rest = _split((len(corpus) - 1) // seq_len, held_out)
    source = TextSource(corpus, seq_len, training, weight, has_documents)
    return source, dataclasses.replace(source, numbers=rest)


def all_samples(corpus: Corpus, seq_len: int, has_documents: bool) -> TextSource:
    """For scoring, with the short one at the end."""
    return TextSource(corpus, seq_len, range(math.ceil((len(corpus) - 1) / seq_len)), has_documents=has_documents)


def split_chats(chats: Chats, seq_len: int, held_out: float, weight: float = 1) -> tuple[ChatSource, ChatSource]:
    """The chats to train on, and the last `held_out` share of them."""
    training, rest = _split(int(chats.chat_numbers[-1]) + 1, held_out)
    return ChatSource(chats, seq_len, training, weight), ChatSource(chats, seq_len, rest, weight)


def _split(count: int, held_out: float) -> tuple[range, range]:
    trained = max(count - max(round(held_out * count), held_out > 0), 1)
    return range(trained), range(trained, count)
