"""A run's place in its sources, which a branch takes over so that no sample repeats within an epoch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxmuon.data import Reading, Source, TextSource, samples_drawn, shuffle_seed, split_samples
from jaxmuon.training.checkpoint.manifest import Manifest
from jaxmuon.training.origin import Parent

Record = dict[str, Any]
"""A source as a checkpoint stores it: `sha256`, and `read`, the readings as JSON."""


class Place(NamedTuple):
    """Where a run starts.

    Attributes:
        readings: For each source, what earlier runs read of it, oldest first. This run goes on with the last.
        mixed: The samples that they drew from this very mix.
        set_aside: Sources that they read and this run does not, in case a later one does.
        is_branch: Whether there were earlier runs.
    """

    readings: list[list[Reading]]
    mixed: int = 0
    set_aside: Sequence[Record] = ()
    is_branch: bool = False

    @classmethod
    def at_start(
        cls, sources: list[Source], identity: list[Record], seed: int, resumed: Manifest | None, parent: Parent | None
    ) -> "Place":
        if resumed and resumed.origin:
            origin, count = resumed.own_origin, len(resumed.data)
            return cls([_readings(record) for record in origin.data[:count]], origin.mixed, origin.data[count:], True)
        fresh = [Reading(source.cut, shuffle_seed(seed, n), 0) for n, source in enumerate(sources)]
        if parent is None:
            return cls([[reading] for reading in fresh])

        records, readings = _parents_records(parent, sources, identity), []
        for own, start in zip(identity, fresh, strict=True):
            record = next((record for record in records if record["sha256"] == own["sha256"]), None)
            if record:
                records.remove(record)
            earlier = _readings(record) if record else []
            goes_on = earlier and earlier[-1].cut == start.cut and seed == parent.config.seed
            readings.append(earlier if goes_on else [*earlier, start])

        mixed = parent.origin.mixed + parent.samples_read
        is_same_mix = identity == [{key: x[key] for key in ("sha256", "share")} for x in parent.saved.manifest.data]
        turns = samples_drawn([source.weight for source in sources], mixed if is_same_mix else 0)
        can_go_on = is_same_mix and all(own[-1].drawn >= count for own, count in zip(readings, turns, strict=True))
        return cls(readings, mixed if can_go_on else 0, records, True)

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

    def describe(self, number: int) -> str:
        """The end of a line about a source."""
        if not self.is_branch:
            return ""
        epochs = sum(reading.drawn / reading.cut.samples for reading in self.readings[number])
        return f"; goes on after {epochs:.2g} epochs" if epochs else "; new, so it is read from its start"


def _readings(record: Record) -> list[Reading]:
    return [Reading.from_json(stored) for stored in record["read"]]


def _parents_records(parent: Parent, sources: list[Source], identity: list[Record]) -> list[Record]:
    stored = parent.saved.manifest.data
    if "read" in stored[0]:
        return [{"sha256": x["sha256"], "read": x["read"]} for x in (*stored, *parent.origin.data[len(stored) :])]
    # Version 1 does not say, but its config does, for any source whose length is known.
    data, records = parent.config.data, []
    corpora = {x["sha256"]: own.corpus for x, own in zip(identity, sources, strict=True) if isinstance(own, TextSource)}
    counts = samples_drawn([*data.path.values()] if isinstance(data.path, dict) else [1], parent.samples_read)
    for n, (record, drawn) in enumerate(zip(stored, counts, strict=True)):
        if (corpus := corpora.get(record["sha256"])) is not None:
            training, _ = split_samples(corpus, data.seq_len, data.held_out)
            reading = Reading(training.cut, shuffle_seed(parent.config.seed, n), drawn)
            records.append({"sha256": record["sha256"], "read": [reading.to_json()]})
    return records
