"""A run's place in its sources, which a branch takes over so that no sample repeats within an epoch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmuon.data import Catalog, Cut, Reading, all_readings, samples_drawn
from jaxmuon.data.sampling.holding_out import History

Record = dict[str, Any]
"""A source as a checkpoint stores it. docs/checkpoints.md has the keys."""

_SMALLEST_OVERLAP = 0.1  # Of the smaller of two sources. Less is a few stray copies, and not worth following.


class Place(NamedTuple):
    """Where a run starts.

    Attributes:
        readings: For each source, what earlier runs read of it, oldest first. This run goes on with the last.
        mixed: The samples that they drew from this very mix.
        set_aside: The readings of sources that this run does not have, in case a later one does.
        unknown: Sources that an earlier release read, and whose documents are no longer to be found.
    """

    readings: list[list[Reading]]
    mixed: int = 0
    set_aside: Sequence[list[Reading]] = ()
    unknown: Sequence[Record] = ()

    @property
    def history(self) -> History:
        earlier = [reading for reading in self._all_readings() if reading.drawn]
        trained = [reading.cut.catalog for reading in earlier]
        return History(trained, [x.held_out for x in earlier], frozenset(x.share for x in earlier))

    @property
    def catalogs(self) -> list[Catalog]:
        """All that the readings name."""
        return [catalog for reading in self._all_readings() for catalog in (reading.cut.catalog, reading.held_out)]

    @property
    def set_aside_records(self) -> list[Record]:
        return [*({"read": list(map(_to_json, readings))} for readings in self.set_aside), *self.unknown]

    def after(self, weights: Sequence[float], samples: int) -> list[list[Record]]:
        """Each source's readings as JSON, once the run has drawn so many samples."""
        before, now = (samples_drawn(weights, total) for total in (self.mixed, self.mixed + samples))
        return [
            list(map(_to_json, (*earlier, last._replace(drawn=last.drawn + now[n] - before[n]))))
            for n, (*earlier, last) in enumerate(self.readings)
        ]

    def epochs(self, number: int) -> float:
        """How much of a source earlier runs have read."""
        return sum(reading.drawn / reading.cut.samples for reading in self.readings[number])

    def _all_readings(self) -> Iterator[Reading]:
        return all_readings(reading for own in (*self.readings, *self.set_aside) for reading in own)


def inherited_place(parents: Place, fresh: Sequence[Reading], *, is_same_seed: bool, is_same_mix: bool) -> Place:
    """Where a branch begins, whose sources would on their own be read as `fresh`. `parents` is where its parent ended.

    A source is known by its documents. Its last reading goes on if the cut and the seed are the same.
    """
    earlier = [*parents.readings, *parents.set_aside]
    claimed = set()
    readings = []
    for number, own in enumerate(fresh):
        alike = [n for n, other in enumerate(earlier) if n not in claimed and other[-1].cut.is_like(own.cut)]
        if alike and is_same_seed:
            claimed.add(alike[0])
            readings.append(earlier[alike[0]])
            is_same_mix &= alike[0] == number
            continue
        related = alike[:1] or _related(own.cut.catalog, earlier)
        claimed.update(related)
        first, *others = [earlier[n] for n in related] or [[]]
        readings.append([*first, own._replace(joined=others)])
        is_same_mix = False
    set_aside = [other for n, other in enumerate(earlier) if n not in claimed]
    return Place(readings, parents.mixed if is_same_mix else 0, set_aside, parents.unknown)


def _related(catalog: Catalog, earlier: Sequence[list[Reading]]) -> list[int]:
    """The earlier sources that had a fair part of these documents, the one with the most first."""
    shared = {}
    for n, readings in enumerate(earlier):
        for other in {x.cut.catalog.digest: x.cut.catalog for x in all_readings(readings)}.values():
            tokens = np.minimum(catalog.lengths, other.longest(catalog.hashes)).sum()
            if tokens >= _SMALLEST_OVERLAP * min(catalog.tokens, other.tokens):
                shared[n] = max(tokens, shared.get(n, 0))
    return sorted(shared, key=shared.__getitem__, reverse=True)


def from_json(stored: Record, catalog_named: Callable[[str], Catalog]) -> Reading:
    cut = Cut(catalog_named(stored["documents"]), stored["seq_len"], stored["packing"])
    joined = [[from_json(reading, catalog_named) for reading in other] for other in stored["joined"]]
    return Reading(cut, stored["seed"], stored["drawn"], catalog_named(stored["held_out"]), stored["share"], joined)


def _to_json(reading: Reading) -> Record:
    cut = reading.cut
    return {
        "documents": cut.catalog.digest,
        "seq_len": cut.seq_len,
        "packing": cut.packing,
        "samples": cut.samples,
        "seed": reading.seed,
        "drawn": reading.drawn,
        "held_out": reading.held_out.digest,
        "share": reading.share,
        "joined": [list(map(_to_json, other)) for other in reading.joined],
    }
