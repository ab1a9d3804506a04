"""A run's position in its sources, which a branch takes over so that no sample repeats within an epoch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmuon.data import Catalog, Cursor, SampleSplit, all_cursors, samples_drawn
from jaxmuon.data.sampling.holding_out import History
from jaxmuon.training.migrate import Record

_SMALLEST_OVERLAP = 0.1  # Of the smaller of two sources. Less is a few stray copies, and not worth following.


class DataPosition(NamedTuple):
    """Where a run starts.

    Attributes:
        cursors: For each source, what earlier runs read of it, oldest first. This run goes on with the last.
        mixed: The samples that they drew from this very mix.
        set_aside: The cursors of sources that this run does not have, in case a later one does.
        unknown: Sources that an earlier release read, and whose documents are no longer to be found.
    """

    cursors: list[list[Cursor]]
    mixed: int = 0
    set_aside: Sequence[list[Cursor]] = ()
    unknown: Sequence[Record] = ()

    @property
    def history(self) -> History:
        earlier = [cursor for cursor in self._all_cursors() if cursor.drawn]
        trained = [cursor.split.catalog for cursor in earlier]
        return History(trained, [x.held_out for x in earlier], frozenset(x.share for x in earlier))

    @property
    def catalogs(self) -> list[Catalog]:
        """All that the cursors name."""
        return [catalog for cursor in self._all_cursors() for catalog in (cursor.split.catalog, cursor.held_out)]

    @property
    def set_aside_records(self) -> list[Record]:
        return [*({"read": list(map(_to_json, cursors))} for cursors in self.set_aside), *self.unknown]

    def after(self, weights: Sequence[float], samples: int) -> list[list[Record]]:
        """Each source's cursors as JSON, once the run has drawn so many samples."""
        before, now = (samples_drawn(weights, total) for total in (self.mixed, self.mixed + samples))
        return [
            list(map(_to_json, (*earlier, last._replace(drawn=last.drawn + now[n] - before[n]))))
            for n, (*earlier, last) in enumerate(self.cursors)
        ]

    def epochs(self, number: int) -> float:
        """How much of a source earlier runs have read."""
        return sum(cursor.drawn / cursor.split.samples for cursor in self.cursors[number])

    def _all_cursors(self) -> Iterator[Cursor]:
        return all_cursors(cursor for own in (*self.cursors, *self.set_aside) for cursor in own)


def inherited_position(
    parents: DataPosition, fresh: Sequence[Cursor], *, is_same_seed: bool, is_same_mix: bool
) -> DataPosition:
    """Where a branch begins, whose sources would on their own be read as `fresh`. `parents` is where its parent ended.

    A source is known by its documents. Its last cursor goes on if the split and the seed are the same.
    """
    earlier = [*parents.cursors, *parents.set_aside]
    claimed = set()
    cursors = []
    for number, own in enumerate(fresh):
        alike = [n for n, other in enumerate(earlier) if n not in claimed and other[-1].split.is_like(own.split)]
        if alike and is_same_seed:
            claimed.add(alike[0])
            cursors.append(earlier[alike[0]])
            is_same_mix &= alike[0] == number
            continue
        related = alike[:1] or _related(own.split, earlier)
        claimed.update(related)
        first, *others = [earlier[n] for n in related] or [[]]
        cursors.append([*first, own._replace(joined=others)])
        is_same_mix = False
    set_aside = [other for n, other in enumerate(earlier) if n not in claimed]
    return DataPosition(cursors, parents.mixed if is_same_mix else 0, set_aside, parents.unknown)


def _related(split: SampleSplit, earlier: Sequence[list[Cursor]]) -> list[int]:
    """The earlier sources that had a fair part of these documents, the one with the most first."""
    catalog = split.catalog
    shared = {}
    for n, cursors in enumerate(earlier):
        if (cursors[-1].split.packing == "pairs") != (split.packing == "pairs"):
            continue  # To have learnt a reply is not to have learnt a preference for it.
        for other in {x.split.catalog.digest: x.split.catalog for x in all_cursors(cursors)}.values():
            tokens = np.minimum(catalog.lengths, other.longest(catalog.hashes)).sum()
            if tokens >= _SMALLEST_OVERLAP * min(catalog.tokens, other.tokens):
                shared[n] = max(tokens, shared.get(n, 0))
    return sorted(shared, key=shared.__getitem__, reverse=True)


def from_json(stored: Record, catalog_named: Callable[[str], Catalog]) -> Cursor:
    split = SampleSplit(catalog_named(stored["documents"]), stored["seq_len"], stored["packing"])
    joined = [[from_json(cursor, catalog_named) for cursor in other] for other in stored["joined"]]
    return Cursor(split, stored["seed"], stored["drawn"], catalog_named(stored["held_out"]), stored["share"], joined)


def _to_json(cursor: Cursor) -> Record:
    split = cursor.split
    return {
        "documents": split.catalog.digest,
        "seq_len": split.seq_len,
        "packing": split.packing,
        "samples": split.samples,
        "seed": cursor.seed,
        "drawn": cursor.drawn,
        "held_out": cursor.held_out.digest,
        "share": cursor.share,
        "joined": [list(map(_to_json, other)) for other in cursor.joined],
    }
