"""What batches are drawn from: samples, each of which is a row, and how documents are laid out in them."""

import dataclasses
import functools
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Int

from jaxmuon.data.sampling.catalog import Catalog, Counts
from jaxmuon.data.sampling.packed import Packed, best_fit

Packing = Literal["stream", "best_fit", "one_a_row", "pairs"]


@dataclasses.dataclass(frozen=True, eq=False)
class SampleSplit:
    """How documents are laid out in samples. It needs no tokens, so it still serves once those are gone.

    Attributes:
        catalog: The documents of text, or the sequences of chats.
        seq_len: The targets that a sample has room for.
        packing: Text is a `stream`, in which sample i starts at token `i * seq_len` and has one token more than that.
            A chat's sequence lies whole in one row, and `pairs` of neighbours share theirs.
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
        if self.packing == "pairs":
            return best_fit((self.catalog.lengths - 1).reshape(-1, 2).sum(1), self.seq_len).repeat(2)
        return best_fit(self.catalog.lengths - 1, self.seq_len)

    def is_like(self, other: "SampleSplit") -> bool:
        is_same_layout = (self.seq_len, self.packing) == (other.seq_len, other.packing)
        return is_same_layout and self.catalog.digest == other.catalog.digest

    def overlap(self, earlier: "SampleSplit", was_read: Bool[np.ndarray, " earlier"]) -> Int[np.ndarray, " samples"]:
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


@runtime_checkable
class Source(Protocol):
    """Samples that can be read in any order. A new format of data is one more of these."""

    @property
    def weight(self) -> float:
        """Its share of a mix, before the shares are made to add up to 1."""
        ...

    @property
    def split(self) -> SampleSplit: ...

    def __len__(self) -> int: ...

    def read(self, index: int) -> Packed | Int[np.ndarray, " seq_and_last_target"]:
        """For training. Where a row is one sequence and every target counts, its tokens say it all."""
        ...

    def read_packed(self, index: int) -> Packed:
        """For scoring, where a row may be padded."""
        ...

    def target_count(self, index: int) -> int: ...
