"""A source of preferences. It is one of chats, in which each chosen sequence is followed by its rejected one."""

import datetime
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from jaxmuon.data.chat.cache import ChatWriter
from jaxmuon.data.chat.chats import Chats, ChatSource
from jaxmuon.data.chat.masks import Run
from jaxmuon.data.chat.pair_records import equal_sides, read_pairs
from jaxmuon.data.chat.records import Chat
from jaxmuon.data.chat.turns import Transcript
from jaxmuon.data.sampling.catalog import Counts, Hashes


class _PairWriter(ChatWriter):
    """It adds the column `prompt_hashes`, with one for each pair."""

    read = staticmethod(read_pairs)

    def _transcripts_of(self, chat: Chat) -> list[Transcript]:
        transcripts = super()._transcripts_of(chat)
        if not transcripts:
            raise ValueError("A side has no reply to train.")
        if len(transcripts) > 1:
            raise ValueError("A side has several replies, and the chat template rewrites the earlier ones. Keep one.")
        return transcripts

    def _runs(self, chats: Iterable[Chat]) -> Iterator[tuple[Transcript, Run]]:
        sides = _whole_sequences(super()._runs(chats))
        for (transcript, chosen), (_, rejected) in zip(sides, sides, strict=True):
            if np.array_equal(chosen.ids, rejected.ids):
                raise equal_sides(transcript.where)
            start = _prompt_length(chosen, rejected)
            self.columns["prompt_hashes"].append(xxhash.xxh3_64_intdigest(chosen.ids[:start].tobytes()) >> 1)
            for side in (chosen, rejected):
                side.trained[start : side.trained.argmax()] = True
                yield transcript, side


class Pairs(Chats):
    """A pair fits in a row whole, or not at all. Each side is known by the hash of its chat.

    Attributes:
        prompt_hashes: For each sequence, that of its pair's prompt.
    """

    noun = "pair"
    writer = _PairWriter

    def __init__(self, prefix: Path, date: datetime.date | None) -> None:
        super().__init__(prefix, date)
        with np.load(prefix.with_suffix(".npz")) as summary:
            self.prompt_hashes: Hashes = summary["prompt_hashes"].astype(np.uint64).repeat(2)
        self.chat_numbers = self.chat_numbers // 2
        self._turn_rooms = (self.catalog.lengths - 1).reshape(-1, 2).sum(1)[self._turn_sequences // 2]


class PairSource(ChatSource):
    """The pairs of which both sides have `lengths`. Its targets are counted in pairs, as the loss is their mean."""

    def __init__(self, pairs: Pairs, lengths: Counts, seq_len: int, weight: float = 1) -> None:
        is_whole = (lengths == pairs.catalog.lengths).reshape(-1, 2).all(1)
        super().__init__(pairs, lengths * is_whole.repeat(2), seq_len, "pairs", weight)

    def target_count(self, index: int) -> int:
        first, stop = np.searchsorted(self._sorted_rows, [index, index + 1])
        return int(stop - first) // 2


def _whole_sequences(runs: Iterable[tuple[Transcript, Run]]) -> Iterator[tuple[Transcript, Run]]:
    parts = []
    for transcript, run in runs:
        parts.append(run)
        if run.is_last:
            ids = np.concatenate([part.ids for part in parts])
            yield transcript, Run(ids, np.concatenate([part.trained for part in parts]), is_last=True)
            parts = []


def _prompt_length(chosen: Run, rejected: Run) -> int:
    """The tokens that are the same on both sides and trained on neither.

    A template may prompt otherwise for a reply that reasons, and that is then a part of what is preferred.
    """
    shorter = min(len(chosen.ids), len(rejected.ids))
    ends_prompt = chosen.ids[:shorter] != rejected.ids[:shorter]
    ends_prompt |= chosen.trained[:shorter] | rejected.trained[:shorter]
    return max(int(ends_prompt.argmax()), 1)
