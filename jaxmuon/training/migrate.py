"""The sources of runs that were stored before checkpoints named their documents.

Such a run knew a source by a sample of its tokens, trained on its start and held out its end. It goes on so, except
that no copy of what it trained on is scored.
"""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxmuon.data import SECOND_READER, Catalog, Chats, Corpus, Counts, Cut, Reading, samples_drawn, shuffle_seed
from jaxmuon.data.sampling.holding_out import longest_trained, unseen_from
from jaxmuon.training.checkpoint.manifest import Manifest
from jaxmuon.training.config.settings import DataConfig
from jaxmuon.training.inputs.position import Record
from jaxmuon.training.inputs.sampling import Sampler, Samples
from jaxmuon.training.inputs.sources import Found, Opened, choose_tokenizer, find_sources, open_source, weighted_paths
from jaxmuon.training.run_folder import RunFolder

SPLIT_BY_POSITION, SPLIT_BY_DOCUMENT = 1, 2
"""The values of a source's `split` in a manifest. One that has none was split by position."""


def names_documents(record: Record) -> bool:
    return "read" in record and "documents" in record["read"][-1]


def digest_as_in(record: Record, source: Opened) -> str:
    """The source's, of the kind that this record has."""
    return source.tokens.digest if names_documents(record) else source.tokens.sampled_digest()


def reader_for_scoring(sources: Sequence[Found]) -> int:
    """That of `eval.data`, which the first reader did not have."""
    return max(min(source.reader for source in sources), SECOND_READER)


def samples_by_position(sampler: Sampler, sources: Sequence[Opened], begun: Sequence[Record]) -> list[Samples]:
    """`begun` has the readings with which a branch began each source."""
    cuts = [[_own_cut(source.tokens, sampler.data)] for source in sources]
    for own, record in zip(cuts, begun, strict=False):
        own[:0] = record["read"]
    trained = [_reading(x.tokens, cut, 0).cut.catalog for x, own in zip(sources, cuts, strict=True) for cut in own]
    samples = []
    for source, own in zip(sources, cuts, strict=True):
        starts, stops = _held_out_parts(source.tokens, own, sampler)
        seen = longest_trained(trained, source.tokens.catalog.hashes)
        is_leaked = unseen_from(seen) > starts
        is_spent = is_leaked & ((seen >= stops) | isinstance(source.tokens, Chats))
        held_out = sampler.held_out(source, np.maximum(starts, unseen_from(seen)), stops * ~is_spent)
        samples.append(Samples(sampler.training(source, _trained_lengths(source.tokens, own[-1])), held_out))
    return samples


def readings_of(record: Record, source: Opened, share: float) -> list[Reading]:
    return [_reading(source.tokens, stored, share) for stored in record["read"]]


def recover_readings(
    records: Sequence[Record], parent: Manifest, step: int, folder: RunFolder, own: Sequence[Opened], cache: Path
) -> list[list[Reading] | None]:
    """Finds the documents of a parent's `records` among a branch's `own` sources, or else where the parent had them."""
    config = parent.stored_config()
    sources = {source.tokens.sampled_digest(): source for source in own}
    if any(record["sha256"] not in sources for record in records):
        with contextlib.suppress(ValueError, OSError):  # They have moved or changed.
            found = find_sources(config.data, parent, is_resumed=True)
            tokenizer = choose_tokenizer(config, found, folder.tokenizer_copy())
            for source in (open_source(x, tokenizer, config, cache, parent) for x in found):
                sources[source.tokens.sampled_digest()] = source
    if parent.format_version == 1:  # It has no readings, but its config gives them.
        counts = samples_drawn([weight for _, weight in weighted_paths(config.data)], step * config.batch.size)
        records = [dict(record) for record in records]
        for n, (record, drawn) in enumerate(zip(records, counts, strict=True)):
            if record["sha256"] in sources:
                cut = _own_cut(sources[record["sha256"]].tokens, config.data)
                record["read"] = [cut | {"seed": shuffle_seed(config.seed, n), "drawn": drawn}]
    share = config.data.held_out
    return [readings_of(x, sources[x["sha256"]], share) if x["sha256"] in sources else None for x in records]


def _own_cut(tokens: Corpus | Chats, data: DataConfig) -> Record:
    count = int(tokens.chat_numbers[-1]) + 1 if isinstance(tokens, Chats) else (len(tokens) - 1) // data.seq_len
    trained = max(count - max(round(data.held_out * count), data.held_out > 0), 1)
    return {"seq_len": data.seq_len, "chats" if isinstance(tokens, Chats) else "samples": trained}


def _reading(tokens: Corpus | Chats, stored: Record, share: float) -> Reading:
    lengths = _trained_lengths(tokens, stored)
    trained = Catalog(tokens.catalog.hashes, lengths)[lengths > 0]
    if isinstance(tokens, Chats):
        cut = Cut(trained, stored["seq_len"], "best_fit")
        held_out = tokens.catalog[tokens.chat_numbers >= stored["chats"]]
    else:
        cut = Cut(trained, stored["seq_len"])
        held_out = tokens.catalog[lengths < tokens.catalog.lengths]
    return Reading(cut, stored.get("seed", 0), stored.get("drawn", 0), held_out, share)


def _trained_lengths(tokens: Corpus | Chats, cut: Record) -> Counts:
    lengths, seq_len = tokens.catalog.lengths, cut["seq_len"]
    if isinstance(tokens, Chats):
        return lengths * (tokens.chat_numbers < cut["chats"]) * (lengths - 1 <= seq_len)
    has_all_samples = cut["samples"] >= (len(tokens) - 1) // seq_len
    return lengths if has_all_samples else _tokens_before(cut["samples"] * seq_len + 1, tokens)


def _held_out_parts(tokens: Corpus | Chats, cuts: Sequence[Record], sampler: Sampler) -> tuple[Counts, Counts]:
    """The start and the stop in each document of what lies beyond all these cuts."""
    if isinstance(tokens, Chats):
        stops = sampler.fitting_lengths(tokens) * (tokens.chat_numbers >= max(cut["chats"] for cut in cuts))
        return np.zeros_like(stops), stops
    seq_len = sampler.data.seq_len
    first = max(math.ceil(cut["samples"] * cut["seq_len"] / seq_len) for cut in cuts)
    samples = (len(tokens) - 1) // seq_len
    return _tokens_before(first * seq_len, tokens), _tokens_before(samples * seq_len + 1, tokens)


def _tokens_before(position: int, corpus: Corpus) -> Counts:
    """Of each document."""
    return np.clip(position - corpus.catalog.starts, 0, corpus.catalog.lengths)
