"""Decides, by their hashes, which documents are held out, so that no copy of one is trained on.

A document may be shared: its start is trained on, and its end held out. The last token that training sees is then the
first input of the held-out part, and no target is in both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxmuon.data.sampling.catalog import Catalog, Counts, Hashes, first_index

__all__ = ["History", "Split", "hold_out", "hold_out_groups", "longest_trained", "trainable", "unseen_from"]

_SMALLEST_INHERITANCE = 0.1  # Of the share that is asked for. Less is a few stray copies, or a source that has grown.


class History(NamedTuple):
    """What earlier runs `trained` on and `held_out`, and their settings of `data.held_out`."""

    trained: Sequence[Catalog] = ()
    held_out: Sequence[Catalog] = ()
    shares: frozenset[float] = frozenset()


class Split(NamedTuple):
    """For each document of a source, whether it is scored, and if so how many of its tokens training may see."""

    is_held_out: Bool[np.ndarray, " documents"]
    seen: Counts

    def limits(self, catalog: Catalog) -> Catalog:
        """The held-out documents, each with the length that may be trained on."""
        return Catalog(catalog.hashes, self.seen)[self.is_held_out]


def hold_out(catalog: Catalog, share: float, seq_len: int | None, history: History) -> Split:
    """The last `share` of the distinct documents that no earlier run trained on. What they held out stays so.

    Text is counted in samples of `seq_len`. Without that, each document is a chat, and has a length of 1.
    """
    if not share:
        return Split(np.zeros(len(catalog), bool), np.zeros(len(catalog), np.int64))
    is_first_copy = first_index(catalog.hashes, catalog.hashes) == np.arange(len(catalog))
    seen = longest_trained(history.trained, catalog.hashes)
    unseen = is_first_copy * (seen < catalog.lengths) * (catalog.lengths - unseen_from(seen))
    wanted = _amount(int(catalog.lengths[is_first_copy].sum()), share, seq_len)

    was_held_out = first_index(Catalog.joined(history.held_out).hashes, catalog.hashes) >= 0
    if share in history.shares and unseen[was_held_out].sum() >= _SMALLEST_INHERITANCE * wanted:
        return Split(was_held_out & (unseen > 0), seen)
    order = np.concatenate([np.flatnonzero(was_held_out)[::-1], np.flatnonzero(~was_held_out)[::-1]])
    still_wanted = wanted - (np.cumsum(unseen[order]) - unseen[order])
    taken = np.zeros_like(unseen)
    taken[order] = np.clip(still_wanted, 0, unseen[order])
    if seq_len:
        last = order[(still_wanted > 0) & (still_wanted <= unseen[order])]
        seen[last] = catalog.lengths[last] - taken[last] + 1
    return Split(taken > 0, seen)


def hold_out_groups(catalog: Catalog, groups: Hashes, share: float, history: History) -> Split:
    """The same for whole `groups`, such as all pairs with one prompt. One counts as its members have in the past."""

    def groups_of(is_member: Bool[np.ndarray, " documents"]) -> Catalog:
        return Catalog(groups[is_member], np.ones(np.count_nonzero(is_member), np.int64))

    was_trained = longest_trained(history.trained, catalog.hashes) > 0
    was_held_out = longest_trained(history.held_out, catalog.hashes) > 0
    usable = groups_of(catalog.lengths > 0)
    split = hold_out(usable, share, None, History([groups_of(was_trained)], [groups_of(was_held_out)], history.shares))
    is_held_out = (catalog.lengths > 0) & (first_index(usable.hashes[split.is_held_out], groups) >= 0)
    return Split(is_held_out, np.zeros_like(catalog.lengths))


def trainable(catalog: Catalog, limits: Sequence[Catalog]) -> Counts:
    """How many tokens of each document may be trained on, given the `limits` of every source's split."""
    lengths = catalog.lengths.copy()
    for own in limits:
        matches = first_index(own.hashes, catalog.hashes)
        limited = np.flatnonzero(matches >= 0)
        lengths[limited] = np.minimum(lengths[limited], own.lengths[matches[limited]])
    return lengths


def longest_trained(trained: Sequence[Catalog], hashes: Hashes) -> Counts:
    """How many tokens of each of these documents any of the catalogs has."""
    longest = np.zeros(len(hashes), np.int64)
    for catalog in {catalog.digest: catalog for catalog in trained}.values():
        longest = np.maximum(longest, catalog.longest(hashes))
    return longest


def unseen_from(seen: Counts) -> Counts:
    """Where the held-out part of each document starts."""
    return np.maximum(seen - 1, 0)


def _amount(total: int, share: float, seq_len: int | None) -> int:
    """The chats, or the tokens, that leave whole samples to train on: at least one, and one to hold out."""
    samples = (total - 1) // seq_len if seq_len else total
    trained = max(samples - max(round(share * samples), 1), 1)
    return total - trained * (seq_len or 1)
