"""What stored runs have read, from their checkpoints and the lists of documents in their folders."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxmuon.data import Chats, Corpus, Cursor, cached_corpora, samples_drawn, shuffle_seed
from jaxmuon.training import migrate
from jaxmuon.training.inputs.data_state import DataState
from jaxmuon.training.inputs.position import DataPosition, from_json
from jaxmuon.training.inputs.sources import TokenizedSource, find_sources, open_source, weighted_paths
from jaxmuon.training.inputs.tokens import choose_tokenizer
from jaxmuon.training.migrate import Record
from jaxmuon.training.run_folder import RunFolder


def position_at_end(stored: DataState, own: Sequence[TokenizedSource], cache: Path) -> DataPosition:
    """Where a run stood at its checkpoint. `own` and `cache` are the caller's, in case they are needed to tell."""
    records = [*stored.records, *stored.set_aside]
    cursors = _stored_cursors(records, stored.folder)
    wanted = {record["sha256"] for record, found in zip(records, cursors, strict=True) if found is None}
    tokens = _find_by_sampled_digest(wanted, stored, own, cache)
    count = len(stored.records)
    unknown = []
    for n, record in enumerate(records):
        if cursors[n] is not None:
            continue
        # Only a run's own settings tell what it read of a source that has no cursors.
        if record["sha256"] in tokens and ("read" in record or n < count):
            cursors[n] = _old_cursors(record, n, tokens[record["sha256"]], stored)
        else:
            unknown.append(record)
    mixed = stored.mixed + stored.drawn
    return DataPosition([x for x in cursors[:count] if x], mixed, [x for x in cursors[count:] if x], unknown)


def position_at_start(branch: DataState, own: Sequence[TokenizedSource]) -> DataPosition:
    """Where a branch that now resumes began."""
    share = branch.spec.data.held_out
    stored = zip(_stored_cursors(branch.began, branch.folder), branch.began, own, strict=True)
    cursors = [found or migrate.cursors_of(record, source.tokens, share) for found, record, source in stored]
    set_aside = [found for found in _stored_cursors(branch.set_aside, branch.folder) if found]
    unknown = [record for record in branch.set_aside if not migrate.names_documents(record)]
    return DataPosition(cursors, branch.mixed, set_aside, unknown)


def _stored_cursors(records: Sequence[Record], folder: RunFolder) -> list[list[Cursor] | None]:
    """None for a record that names no documents."""
    catalog_named = functools.cache(folder.read_catalog)
    return [
        [from_json(stored, catalog_named) for stored in record["read"]] if migrate.names_documents(record) else None
        for record in records
    ]


def _old_cursors(record: Record, number: int, tokens: Corpus | Chats, stored: DataState) -> list[Cursor]:
    data = stored.spec.data
    if "read" not in record:  # Version 1 has no cursors, but its settings give them.
        drawn = samples_drawn([weight for _, weight in weighted_paths(data)], stored.drawn)
        cursor = {"seed": shuffle_seed(stored.spec.seed, number), "drawn": drawn[number]}
        record = {"read": [migrate.first_cut(tokens, data.seq_len, data.held_out) | cursor]}
    return migrate.cursors_of(record, tokens, data.held_out)


def _find_by_sampled_digest(
    wanted: set[str], stored: DataState, own: Sequence[TokenizedSource], cache: Path
) -> dict[str, Corpus | Chats]:
    """The tokens of a run that kept no list of its documents, as far as they are still to be found."""

    def candidates() -> Iterator[Corpus | Chats]:
        yield from (source.tokens for source in own)
        if stored.spec.data.format == "text":
            yield from cached_corpora(stored.folder.tokens, cache)
        with contextlib.suppress(ValueError, OSError):  # Its files have moved or changed.
            files = find_sources(stored.spec.data, stored, is_resumed=True)
            tokenizer = choose_tokenizer(stored.spec, files, stored.folder.tokenizer_copy())
            for source in files:
                yield open_source(source, tokenizer, stored.spec.data, cache, stored, is_trained=True).tokens

    found = {}
    for tokens in candidates() if wanted else ():
        found[tokens.sampled_digest()] = tokens
        if wanted <= found.keys():
            break
    return found
