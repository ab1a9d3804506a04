"""A run's place in its sources, which a branch takes over so that no sample repeats within an epoch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxmuon.data import Reading, Source, TextSource, samples_drawn, shuffle_seed, split_samples
from jaxmuon.training.checkpoint.manifest import Origin
from jaxmuon.training.parent import Parent

Record = dict[str, Any]
"""A source as a checkpoint stores it: its `sha256`, and its `share` or its readings as `read`."""


class Place(NamedTuple):
    """Where a run starts.

    Attributes:
        readings: For each source, what earlier runs read of it, oldest first. This run goes on with the last.
        mixed: The samples that they drew from this very mix.
        set_aside: Sources that they read and this run does not, in case a later one does.
    """

    readings: list[list[Reading]]
    mixed: int = 0
    set_aside: Sequence[Record] = ()

    def after(self, weights: Sequence[float], samples: int) -> list[list[dict[str, int]]]:
        """Each source's readings as JSON, once the run has drawn so many samples."""
        before, now = (samples_drawn(weights, total) for total in (self.mixed, self.mixed + samples))
        return [
            [reading.to_json() for reading in (*earlier, last._replace(drawn=last.drawn + now[n] - before[n]))]
            for n, (*earlier, last) in enumerate(self.readings)
        ]

    def never_trained(self, number: int, held_out: Source) -> Source:
        """Another cut puts the boundary elsewhere, and what an earlier run trained on is no test."""
        for reading in self.readings[number][:-1]:
            held_out = held_out.after(reading.cut)
        return held_out

    def epochs(self, number: int) -> float:
        """How much of a source earlier runs have read."""
        return sum(reading.drawn / reading.cut.samples for reading in self.readings[number])


def first_place(sources: Sequence[Source], seed: int) -> Place:
    return Place([[Reading(source.cut, shuffle_seed(seed, n), 0)] for n, source in enumerate(sources)])


def stored_place(origin: Origin) -> Place:
    """Where a branch that now resumes began."""
    return Place([_readings(record) for record in origin.data], origin.mixed, origin.set_aside)


def inherited_place(parent: Parent, sources: Sequence[Source], identity: list[Record], seed: int) -> Place:
    """A source is known by its digest. Its last reading goes on if the cut and the seed are the same."""
    unclaimed, readings = _parents_records(parent, sources, identity), []
    for own, (fresh,) in zip(identity, first_place(sources, seed).readings, strict=True):
        record = next((record for record in unclaimed if record["sha256"] == own["sha256"]), None)
        if record:
            unclaimed.remove(record)
        earlier = _readings(record) if record else []
        goes_on = earlier and earlier[-1].cut == fresh.cut and seed == parent.config.seed
        readings.append(earlier if goes_on else [*earlier, fresh])
    return Place(readings, _mixed_before(parent, sources, identity, readings), unclaimed)


def _mixed_before(
    parent: Parent, sources: Sequence[Source], identity: list[Record], readings: list[list[Reading]]
) -> int:
    """The sources go on taking turns as they did, if they, their shares and their readings are all the parent's."""
    if identity != [{"sha256": x["sha256"], "share": x["share"]} for x in parent.saved.manifest.data]:
        return 0
    mixed = parent.saved.manifest.inherited.mixed + parent.samples_read
    turns = samples_drawn([source.weight for source in sources], mixed)
    return mixed if all(own[-1].drawn >= count for own, count in zip(readings, turns, strict=True)) else 0


def _readings(record: Record) -> list[Reading]:
    return [Reading.from_json(stored) for stored in record["read"]]


def _parents_records(parent: Parent, sources: Sequence[Source], identity: list[Record]) -> list[Record]:
    manifest = parent.saved.manifest
    if manifest.format_version > 1:
        return [{"sha256": x["sha256"], "read": x["read"]} for x in (*manifest.data, *manifest.inherited.set_aside)]
    # Version 1 has no readings, but its config gives them for any source whose length is known.
    data, records = parent.config.data, []
    corpora = {x["sha256"]: own.corpus for x, own in zip(identity, sources, strict=True) if isinstance(own, TextSource)}
    counts = samples_drawn([*data.path.values()] if isinstance(data.path, dict) else [1], parent.samples_read)
    for n, (record, drawn) in enumerate(zip(manifest.data, counts, strict=True)):
        if (corpus := corpora.get(record["sha256"])) is not None:
            training, _ = split_samples(corpus, data.seq_len, data.held_out)
            reading = Reading(training.cut, shuffle_seed(parent.config.seed, n), drawn)
            records.append({"sha256": record["sha256"], "read": [reading.to_json()]})
    return records
