"""Cuts opened sources into the samples that are trained on, held out or scored. No scored document is trained on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmuon.data import (
    Catalog,
    Chats,
    ChatSource,
    Corpus,
    Counts,
    Excerpt,
    Packing,
    Pairs,
    PairSource,
    Source,
    TextSource,
)
from jaxmuon.data.sampling.holding_out import (
    History,
    Split,
    hold_out,
    hold_out_groups,
    longest_trained,
    trainable,
    unseen_from,
)
from jaxmuon.training.config.settings import DataConfig
from jaxmuon.training.config.specs import DataSpec
from jaxmuon.training.inputs.sources import TokenizedSource


class Samples(NamedTuple):
    """One source's."""

    training: Source
    held_out: Source


class Sampler(NamedTuple):
    """A run's way to cut any source. Unless it `keeps_first_turns`, a chat that is too long is left out whole."""

    data: DataConfig
    packing: Packing = "best_fit"
    keeps_first_turns: bool = True

    def split(self, sources: Sequence[TokenizedSource], history: History) -> list[Samples]:
        """What one source holds out, no source trains on."""
        catalogs = [self._usable(source, samples=2 if self.data.held_out else 1) for source in sources]
        splits = [self._hold_out(x, catalog, history) for x, catalog in zip(sources, catalogs, strict=True)]
        limits = [split.limits(catalog) for split, catalog in zip(splits, catalogs, strict=True)]
        held_out_prompts = [
            source.tokens.prompt_hashes[split.is_held_out]
            for source, split in zip(sources, splits, strict=True)
            if isinstance(source.tokens, Pairs)
        ]
        samples = []
        for source, catalog, split in zip(sources, catalogs, splits, strict=True):
            lengths = trainable(catalog, limits)
            if isinstance(source.tokens, Pairs):
                lengths[np.isin(source.tokens.prompt_hashes, np.concatenate(held_out_prompts))] = 0
            training = self.training(source, lengths)
            if not len(training):
                raise ValueError(
                    f"{source.found.key}: {source.found.name} has nothing left to train on, as its documents are "
                    "copies of those that are held out. Leave it out, or set data.held_out=0."
                )
            if isinstance(source.tokens, Chats):
                numbers = source.tokens.chat_numbers
                stops = catalog.lengths * np.isin(numbers, numbers[split.is_held_out])
            else:
                stops = catalog.lengths * split.is_held_out
            samples.append(Samples(training, self.held_out(source, unseen_from(split.seen), stops)))
        return samples

    def training(self, source: TokenizedSource, lengths: Counts) -> Source:
        """The first `lengths` tokens of each document."""
        return self._cut(source, 0, lengths, has_rest=False)

    def held_out(self, source: TokenizedSource, starts: Counts, stops: Counts) -> Source:
        is_short = np.maximum(stops - starts, 0).sum() <= self.data.seq_len
        return self._cut(source, starts, stops, has_rest=bool(is_short))

    def scored(self, source: TokenizedSource, trained: Sequence[Catalog] = ()) -> tuple[Source, int]:
        """All of it but the documents that were `trained` on, and how many tokens those have."""
        catalog = self._usable(source, samples=0)
        is_seen = longest_trained(trained, catalog.hashes) > 1  # A first token is only an input of what is held out.
        samples = self._cut(source, 0, catalog.lengths * ~is_seen, has_rest=True)
        if not (is_seen.any() or has_targets(samples)):
            raise ValueError(f"{source.found.key}: {source.found.name} has no token to predict. Name a longer text.")
        return samples, catalog[is_seen].tokens

    def fitting_lengths(self, chats: Chats) -> Counts:
        lengths = chats.fitting_lengths(self.data.seq_len)
        return lengths if self.keeps_first_turns else lengths * (lengths == chats.catalog.lengths)

    def count_too_long(self, source: TokenizedSource) -> int:
        """The chats that are left out, whole or in part."""
        if not isinstance(source.tokens, Chats):
            return 0
        chats = source.tokens
        return len(np.unique(chats.chat_numbers[chats.fitting_lengths(self.data.seq_len) < chats.catalog.lengths]))

    def describe_too_long(self, source: TokenizedSource) -> str:
        """A warning, if any chat is."""
        chats = source.tokens
        count = self.count_too_long(source)
        if not (isinstance(chats, Chats) and count):
            return ""
        dropped = chats.dropped_fraction(self.fitting_lengths(chats))
        return (
            f"data.seq_len = {self.data.seq_len} is too short for {count:,} of the {chats.chat_numbers[-1] + 1:,} "
            f"{chats.noun}s of {source.found.name}, which drops {dropped:.2%} of "
            f"the assistant's tokens. The longest needs {chats.seq_len_for(0)}."
        )

    def _cut(self, source: TokenizedSource, starts: Counts | int, stops: Counts, *, has_rest: bool) -> Source:
        tokens = source.tokens
        weight = source.found.weight
        data = self.data
        if isinstance(tokens, Pairs):
            return PairSource(tokens, stops, data.seq_len, weight)
        if isinstance(tokens, Chats):
            return ChatSource(tokens, stops, data.seq_len, self.packing, weight)
        return TextSource(Excerpt.of(tokens, starts, stops), data.seq_len, weight, data.mask_documents, has_rest)

    def _hold_out(self, source: TokenizedSource, catalog: Catalog, history: History) -> Split:
        if isinstance(source.tokens, Corpus):
            return hold_out(catalog, self.data.held_out, self.data.seq_len, history)
        if isinstance(source.tokens, Pairs):
            return hold_out_groups(catalog, source.tokens.prompt_hashes, self.data.held_out, history)
        # A chat counts as one, by its first sequence that fits.
        fitting = np.flatnonzero(catalog.lengths)
        split = hold_out(Catalog(catalog.hashes[fitting], np.ones_like(fitting)), self.data.held_out, None, history)
        is_held_out = np.isin(np.arange(len(catalog)), fitting[split.is_held_out])
        return Split(is_held_out, np.zeros_like(catalog.lengths))

    def _usable(self, source: TokenizedSource, samples: int) -> Catalog:
        """Its documents, at the lengths that can be used. Text must fill so many `samples`."""
        if isinstance(source.tokens, Corpus):
            self._check_length(source, samples)
            return source.tokens.catalog
        lengths = self.fitting_lengths(source.tokens)
        self._check_dropped(source, source.tokens, lengths)
        return Catalog(source.tokens.catalog.hashes, lengths)

    def _check_length(self, source: TokenizedSource, samples: int) -> None:
        length = source.tokens.catalog.tokens
        seq_len = self.data.seq_len
        if samples and length <= samples * seq_len:
            need = "one sample to train on and one to hold out need" if samples > 1 else "one sample needs"
            shorter = f", or set data.seq_len to {(length - 1) // samples}" if length > 2 * samples else ""
            raise ValueError(
                f"{source.found.key}: {source.found.name} is too short: it has {length} tokens, but {need} "
                f"{samples * seq_len + 1}. Name a longer text{shorter}."
            )

    def _check_dropped(self, source: TokenizedSource, chats: Chats, lengths: Counts) -> None:
        found = source.found
        allowed = self.data.max_dropped_fraction
        dropped = chats.dropped_fraction(lengths)
        is_pairs = isinstance(chats, Pairs)
        if dropped == 1:
            fits = "fits, with both its sides," if is_pairs else "has a turn that fits"
            raise ValueError(
                f"{found.key}: no {chats.noun} of {found.name} {fits} in data.seq_len = {self.data.seq_len}. "
                f"Set it to {chats.seq_len_for(0)}, which holds the longest."
            )
        if dropped > allowed and not found.is_resumed:
            whole = chats.seq_len_for(0)
            nearly = chats.seq_len_for(allowed)
            shorter = f" ({nearly} holds all but {allowed:.2%})" if nearly < whole else ""
            lost = "pairs whose two sides together pass" if is_pairs else "turns that end beyond"
            raise ValueError(
                f"{found.key}: {dropped:.1%} of the assistant's tokens in {found.name} are in {lost} "
                f"data.seq_len = {self.data.seq_len}. Set data.seq_len={whole} to hold them{shorter}, or "
                f"data.max_dropped_fraction={math.ceil(100 * dropped) / 100} to do without them."
            )


def new_sampler(spec: DataSpec) -> Sampler:
    """For data that no run has begun with."""
    return Sampler(spec.data, "best_fit" if spec.tokens.keeps_documents_apart else "one_a_row")


def has_targets(source: Source) -> bool:
    return any(map(source.target_count, range(len(source))))


def describe_source(source: TokenizedSource, samples: Sequence[Source], epochs: float | None = None) -> str:
    size = source.size
    if isinstance(source.tokens, Chats):
        members = np.concatenate([own.members for own in samples if isinstance(own, ChatSource)])
        rows = sum(map(len, samples))
        filled = sum((own.split.catalog.lengths - 1).sum() for own in samples) / max(rows * samples[0].split.seq_len, 1)
        count = len(np.unique(source.tokens.chat_numbers[members]))
        size = f"{count:,} {source.tokens.noun}s packed in {rows:,} rows, {filled:.0%} full"
    passes = "" if epochs is None else f" {epochs:.2g} epochs,"
    return f"{size},{passes} of {source.found.name}: {source.found.files.describe()}{source.notes}"
