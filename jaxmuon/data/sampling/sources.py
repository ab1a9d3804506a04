"""Cuts text and chats into samples, each of which is a row of a batch."""

import dataclasses
import functools
from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from jaxmuon.data.chat.chats import Chats
from jaxmuon.data.sampling.catalog import Catalog, Counts
from jaxmuon.data.sampling.packed import Packed, best_fit, pack, pack_text
from jaxmuon.data.text.corpus import Excerpt

__all__ = ["ChatSource", "Cut", "Source", "TextSource"]

Packing = Literal["stream", "best_fit", "one_a_row"]


@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """How documents are laid out in samples. It needs no tokens, so it still serves once those are gone.

    Attributes:
        catalog: The documents of text, or the sequences of chats.
        seq_len: The targets that a sample has room for.
        packing: Text is a `stream`, in which sample i starts at token `i * seq_len` and has one token more than that.
            A chat's sequence lies whole in one row.
    """

    catalog: Catalog
    seq_len: int
    packing: Packing = "stream"

    @functools.cached_property
    def samples(self) -> int:
        """Of a stream, the whole ones."""
        if self.packing == "stream":
            return max(self.catalog.tokens - 1, 0) // self.seq_len
        return int(self.rows.max(initial=-1)) + 1

    @functools.cached_property
    def rows(self) -> Counts:
        """Each sequence's row."""
        if self.packing == "one_a_row":
            return np.arange(len(self.catalog))
        return best_fit(self.catalog.lengths - 1, self.seq_len)

    def is_like(self, other: "Cut") -> bool:
        is_same_layout = (self.seq_len, self.packing) == (other.seq_len, other.packing)
        return is_same_layout and self.catalog.digest == other.catalog.digest

    def overlap(self, earlier: "Cut", was_read: Bool[np.ndarray, " earlier"]) -> Int[np.ndarray, " samples"]:
        """How many tokens of each sample lay in those samples of an `earlier` cut that were read."""
        matches = self.catalog.match(earlier.catalog)
        if self.packing != "stream":
            is_read = (matches >= 0) & was_read[earlier.rows[matches]]
            return np.bincount(self.rows, is_read * self.catalog.lengths, self.samples).astype(np.int64)

        def read_before(positions: Counts) -> Counts:
            """The tokens that were read before each of these positions of the earlier stream."""
            whole, part = np.divmod(np.minimum(positions, earlier.samples * earlier.seq_len), earlier.seq_len)
            return np.append(0, np.cumsum(was_read))[whole] * earlier.seq_len + np.append(was_read, 0)[whole] * part

        origins = earlier.catalog.starts[matches]
        shared = np.minimum(self.catalog.lengths, earlier.catalog.lengths[matches]) * (matches >= 0)
        read_by_document = read_before(origins + shared) - read_before(origins)
        edges = np.arange(self.samples + 1) * self.seq_len
        starts = self.catalog.starts
        documents = np.searchsorted(starts, edges, "right") - 1
        offsets = np.minimum(edges - starts[documents], shared[documents])
        read_within = read_before(origins[documents] + offsets) - read_before(origins[documents])
        return np.diff((np.cumsum(read_by_document) - read_by_document)[documents] + read_within)


@dataclasses.dataclass(frozen=True)
class TextSource:
    """The samples of a stream, in which no target comes twice. With `has_rest`, a last, short one counts too."""

    tokens: Excerpt
    seq_len: int
    weight: float = 1
    has_documents: bool = False
    has_rest: bool = False

    def __len__(self) -> int:
        whole, rest = divmod(max(len(self.tokens) - 1, 0), self.seq_len)
        return whole + bool(rest and self.has_rest)

    @functools.cached_property
    def cut(self) -> Cut:
        return Cut(self.tokens.catalog, self.seq_len)

    def read(self, index: int) -> Int[np.ndarray, " seq_and_last_target"]:
        return self.tokens.read(*self._span(index))

    def read_packed(self, index: int) -> Packed:
        row = pack_text(np.split(self.read(index), self._document_starts(index)), self.seq_len)
        return row if self.has_documents else row._replace(positions=None, segment_ids=None)

    def target_count(self, index: int) -> int:
        start, stop = self._span(index)
        return stop - start - 1 - len(self._document_starts(index))

    def _span(self, index: int) -> tuple[int, int]:
        start = index * self.seq_len
        return start, min(start + self.seq_len + 1, len(self.tokens))

    def _document_starts(self, index: int) -> list[int]:
        """Within a sample, after its first token."""
        start, stop = self._span(index)
        return (self.tokens.document_starts(start + 1, stop) - start).tolist() if self.has_documents else []


class ChatSource:
    """The first `lengths` tokens of each sequence of `chats`, in rows.

    Attributes:
        members: The sequences that have any.
    """

    has_documents = True

    def __init__(self, chats: Chats, lengths: Counts, seq_len: int, packing: Packing, weight: float = 1) -> None:
        self.chats = chats
        self.seq_len = seq_len
        self.weight = weight
        self.members = np.flatnonzero(lengths)
        self.cut = Cut(Catalog(chats.catalog.hashes, lengths)[self.members], seq_len, packing)
        self._by_row = np.argsort(self.cut.rows, kind="stable")
        self._sorted_rows = self.cut.rows[self._by_row]

    def __len__(self) -> int:
        return self.cut.samples

    def read_packed(self, index: int) -> Packed:
        first, stop = np.searchsorted(self._sorted_rows, [index, index + 1])
        own = self._by_row[first:stop]
        return pack(
            map(self.chats.read, self.members[own].tolist(), self.cut.catalog.lengths[own].tolist()), self.seq_len
        )

    def target_count(self, index: int) -> int:
        return int(np.count_nonzero(self.read_packed(index).weights))


Source = TextSource | ChatSource
