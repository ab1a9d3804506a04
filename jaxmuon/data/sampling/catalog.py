"""Documents known by their hashes, so that a copy of one is recognised wherever it comes from."""

import array
import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import xxhash
from jaxtyping import Bool, Int, Int32, UInt64

__all__ = ["Catalog"]

Hashes = UInt64[np.ndarray, " _documents"]
Counts = Int[np.ndarray, " _documents"]
"""A length, an offset or an index for each document."""

_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """Documents in order, each as the hash of the whole and the length of the part that is meant."""

    hashes: Hashes
    lengths: Counts

    @classmethod
    def joined(cls, parts: Sequence["Catalog"]) -> "Catalog":
        if len(parts) == 1:
            return parts[0]
        hashes = np.concatenate([np.empty(0, np.uint64), *(part.hashes for part in parts)])
        return cls(hashes, np.concatenate([np.empty(0, np.int64), *(part.lengths for part in parts)]))

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, chosen: Bool[np.ndarray, " _documents"] | Counts) -> "Catalog":
        return Catalog(self.hashes[chosen], self.lengths[chosen])

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.hashes, "<u8").data)
        digest.update(np.ascontiguousarray(self.lengths, "<i8").data)
        return digest.hexdigest()

    @property
    def starts(self) -> Counts:
        """With the documents end to end."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def longest(self, hashes: Hashes) -> Counts:
        """For each of `hashes`, the length of its longest entry here, or 0."""
        asked = first_index(hashes, self.hashes)
        is_asked = asked >= 0
        longest = np.zeros(len(hashes), np.int64)
        np.maximum.at(longest, asked[is_asked], self.lengths[is_asked])
        return longest[first_index(hashes, hashes)]

    def match(self, other: "Catalog") -> Counts:
        """For each entry, its index in `other`, or -1. The nth copy of a document matches the nth there."""
        return first_index(other._numbered_hashes(), self._numbered_hashes())

    def _numbered_hashes(self) -> Hashes:
        first = first_index(self.hashes, self.hashes)
        repeats = np.flatnonzero(first != np.arange(len(first)))
        repeats = repeats[np.argsort(first[repeats], kind="stable")]
        copy_numbers = 1 + np.arange(len(repeats)) - np.searchsorted(first[repeats], first[repeats])
        numbered = self.hashes.copy()
        numbered[repeats] += _ODD * copy_numbers.astype(np.uint64)
        return numbered


def first_index(table: Hashes, hashes: Hashes) -> Counts:
    """For each of `hashes`, where it first comes in `table`, or -1. Time and memory are linear in both."""
    if not (len(table) and len(hashes)):
        return np.full(len(hashes), -1)
    import pyarrow.compute  # It takes a while, and `prepare` needs none of it.

    found = pyarrow.compute.call_function("index_in", [hashes], pyarrow.compute.SetLookupOptions(pyarrow.array(table)))
    return found.fill_null(-1).to_numpy()


class Cataloguer:
    """Hashes the documents of a stream of tokens, which comes a block at a time.

    Attributes:
        smallest: The lowest token so far.
        largest: The highest.
    """

    def __init__(self) -> None:
        self.smallest = self.largest = 0
        self._hash = xxhash.xxh3_64()  # Stored runs know their documents by this, so it must never change.
        self._hashes = array.array("Q")
        self._ends = array.array("q")
        self._tokens = 0

    def add(self, tokens: Int32[np.ndarray, " block"], ends: Sequence[int]) -> None:
        """`ends` are the places in this block at which documents end."""
        self.smallest = int(tokens.min(initial=self.smallest))
        self.largest = int(tokens.max(initial=self.largest))
        view = tokens.data
        start = 0
        for end in ends:
            self._hash.update(view[start:end])
            self._hashes.append(self._hash.intdigest())
            self._ends.append(self._tokens + end)
            self._hash.reset()
            start = end
        self._hash.update(view[start:])
        self._tokens += len(tokens)

    def catalog(self) -> Catalog:
        """With any empty documents."""
        return Catalog(np.frombuffer(self._hashes, np.uint64), np.diff(np.frombuffer(self._ends, np.int64), prepend=0))
