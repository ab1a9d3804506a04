"""From what earlier releases stored to today's forms.

Before checkpoints named their documents, a run knew a source by a sample of its tokens, trained on its start and held
out its end. It goes on so, except that no copy of what it trained on is scored. The rules by which those releases read
files are in `jaxmuon.data.text.earlier_readers`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmuon.data import Catalog, Chats, Corpus, Counts, Cursor, SampleSplit
from jaxmuon.data.sampling.holding_out import longest_trained, unseen_from

Record = dict[str, Any]
"""A source as a checkpoint stores it. docs/checkpoints.md has the keys."""

STANDARD_LIBRARY = "python:stdlib"
"""The `data.path` of the running Python's own sources, which was once null."""

V1_PARTS = {"model_state": "expert_biases", "optimizer/muon/mu": "mu", "optimizer/muon/nu": "nu"}
"""What version 1 calls these parts of a checkpoint."""

V1_COUNT = "optimizer/muon/count"
"""Version 1 has this, its one unstacked leaf, in the manifest alone."""

SPLIT_BY_POSITION = 1
SPLIT_BY_DOCUMENT = 2
"""The values of a source's `split` in a manifest. One that has none was split by position."""


class Parts(NamedTuple):
    """Of each document, the length that is `trained` on, and where the part that is held out `starts` and `stops`."""

    trained: Counts
    starts: Counts
    stops: Counts


def current_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A key that is renamed gets its new name here."""
    data = stored["data"]
    return {**stored, "data": data | {"path": data.get("path") or STANDARD_LIBRARY}}


def seconds_of_step(tokens: int, tokens_per_second: float) -> float:
    """For a line of metrics from before the time was logged."""
    return tokens / tokens_per_second if tokens_per_second else 0.0


def names_documents(record: Record) -> bool:
    return "read" in record and "documents" in record["read"][-1]


def digest_as_in(record: Record, tokens: Corpus | Chats) -> str:
    """The source's, of the kind that this record has."""
    return tokens.digest if names_documents(record) else tokens.sampled_digest()


def split_by_position(
    sources: Sequence[Corpus | Chats], seq_len: int, share: float, begun: Sequence[Record]
) -> list[Parts]:
    """`begun` has the cursors with which a branch began each source."""
    cuts = [[first_cut(tokens, seq_len, share)] for tokens in sources]
    for own, record in zip(cuts, begun, strict=False):
        own[:0] = record["read"]
    trained = [
        _cursor(tokens, cut, share).split.catalog for tokens, own in zip(sources, cuts, strict=True) for cut in own
    ]
    parts = []
    for tokens, own in zip(sources, cuts, strict=True):
        starts, stops = _held_out_parts(tokens, own, seq_len)
        seen = longest_trained(trained, tokens.catalog.hashes)
        is_leaked = unseen_from(seen) > starts
        is_spent = is_leaked & ((seen >= stops) | isinstance(tokens, Chats))
        parts.append(Parts(_trained_lengths(tokens, own[-1]), np.maximum(starts, unseen_from(seen)), stops * ~is_spent))
    return parts


def cursors_of(record: Record, tokens: Corpus | Chats, share: float) -> list[Cursor]:
    return [_cursor(tokens, stored, share) for stored in record["read"]]


def first_cut(tokens: Corpus | Chats, seq_len: int, share: float) -> Record:
    """As a cursor stored it. Version 1 stored none."""
    count = int(tokens.chat_numbers[-1]) + 1 if isinstance(tokens, Chats) else (len(tokens) - 1) // seq_len
    trained = max(count - max(round(share * count), share > 0), 1)
    return {"seq_len": seq_len, "chats" if isinstance(tokens, Chats) else "samples": trained}


def _cursor(tokens: Corpus | Chats, stored: Record, share: float) -> Cursor:
    lengths = _trained_lengths(tokens, stored)
    trained = Catalog(tokens.catalog.hashes, lengths)[lengths > 0]
    if isinstance(tokens, Chats):
        cut = SampleSplit(trained, stored["seq_len"], "best_fit")
        held_out = tokens.catalog[tokens.chat_numbers >= stored["chats"]]
    else:
        cut = SampleSplit(trained, stored["seq_len"])
        held_out = tokens.catalog[lengths < tokens.catalog.lengths]
    return Cursor(cut, stored.get("seed", 0), stored.get("drawn", 0), held_out, share)


def _trained_lengths(tokens: Corpus | Chats, cut: Record) -> Counts:
    lengths = tokens.catalog.lengths
    seq_len = cut["seq_len"]
    if isinstance(tokens, Chats):
        return lengths * (tokens.chat_numbers < cut["chats"]) * (lengths - 1 <= seq_len)
    has_all_samples = cut["samples"] >= (len(tokens) - 1) // seq_len
    return lengths if has_all_samples else _tokens_before(cut["samples"] * seq_len + 1, tokens)


def _held_out_parts(tokens: Corpus | Chats, cuts: Sequence[Record], seq_len: int) -> tuple[Counts, Counts]:
    """The start and the stop in each document of what lies beyond all these cuts."""
    if isinstance(tokens, Chats):
        lengths = tokens.catalog.lengths
        stops = lengths * (lengths - 1 <= seq_len) * (tokens.chat_numbers >= max(cut["chats"] for cut in cuts))
        return np.zeros_like(stops), stops
    first = max(math.ceil(cut["samples"] * cut["seq_len"] / seq_len) for cut in cuts)
    samples = (len(tokens) - 1) // seq_len
    return _tokens_before(first * seq_len, tokens), _tokens_before(samples * seq_len + 1, tokens)


def _tokens_before(position: int, corpus: Corpus) -> Counts:
    """Of each document."""
    return np.clip(position - corpus.catalog.starts, 0, corpus.catalog.lengths)
