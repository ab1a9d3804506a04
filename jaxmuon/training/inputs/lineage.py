"""What stored runs have read, from their checkpoints and the lists of documents in their folders."""

import functools
from collections.abc import Sequence
from pathlib import Path

from jaxmuon.data import Reading
from jaxmuon.training import migrate
from jaxmuon.training.checkpoint.manifest import Manifest, Origin
from jaxmuon.training.inputs.position import Place, Record, from_json
from jaxmuon.training.inputs.sources import Opened
from jaxmuon.training.run_folder import RunFolder


def place_at_end(manifest: Manifest, step: int, folder: RunFolder, own: Sequence[Opened], cache: Path) -> Place:
    """Where a run stood at this checkpoint. `own` and `cache` are the caller's, in case they are needed to tell."""
    records = [*manifest.data, *manifest.inherited.set_aside]
    readings = _stored_readings(records, folder)
    old = [n for n, found in enumerate(readings) if found is None]
    if old:
        recovered = migrate.recover_readings([records[n] for n in old], manifest, step, folder, own, cache)
        for n, found in zip(old, recovered, strict=True):
            readings[n] = found
    count = len(manifest.data)
    mixed = manifest.inherited.mixed + step * manifest.config["batch"]["size"]
    unknown = [record for record, found in zip(records, readings, strict=True) if found is None and "read" in record]
    return Place([x for x in readings[:count] if x], mixed, [x for x in readings[count:] if x], unknown)


def place_at_start(origin: Origin, folder: RunFolder, own: Sequence[Opened], share: float) -> Place:
    """Where a branch that now resumes began."""
    stored = zip(_stored_readings(origin.data, folder), origin.data, own, strict=True)
    readings = [found or migrate.readings_of(record, source, share) for found, record, source in stored]
    set_aside = [found for found in _stored_readings(origin.set_aside, folder) if found]
    return Place(readings, origin.mixed, set_aside, [x for x in origin.set_aside if not migrate.names_documents(x)])


def _stored_readings(records: Sequence[Record], folder: RunFolder) -> list[list[Reading] | None]:
    """None for a record that names no documents."""
    catalog_named = functools.cache(folder.read_catalog)
    return [
        [from_json(stored, catalog_named) for stored in record["read"]] if migrate.names_documents(record) else None
        for record in records
    ]
