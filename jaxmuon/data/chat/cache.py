"""Tokenises a source of chats into a cache, with a loss mask.

The cache has a Megatron pair whose numbers are twice each token, plus one if it is trained, so that tokens and mask
cannot fall out of step. An `.npz` beside it describes the sequences. That is written last, and marks the pair as whole.
"""

import array
import collections
import datetime
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from jaxmuon.data.chat.fitting import ChatFitter, text_of
from jaxmuon.data.chat.masks import Run, encode_transcripts
from jaxmuon.data.chat.records import Chat, ChatRules, read_chats
from jaxmuon.data.chat.template import ChatTemplate
from jaxmuon.data.chat.turns import Transcript, TurnFinder
from jaxmuon.data.chat.warnings import ChatWarning, ChatWarnings, describe_warnings
from jaxmuon.data.files.kinds import FileKind
from jaxmuon.data.files.progress import reading_with_progress
from jaxmuon.data.files.readers import READER
from jaxmuon.data.text.pair_writer import write_pair
from jaxmuon.data.tokenizers.tokenizer import Ids, Tokenizer, identify
from jaxmuon.io.writing import write_atomic


def write_chats(
    files: Mapping[Path, FileKind],
    tokenizer: Tokenizer,
    rules: ChatRules,
    today: datetime.date | None,
    prefix: Path,
    kind: "type[ChatWriter]",
) -> None:
    for suffix in (".npz", ".bin"):
        prefix.with_suffix(suffix).unlink(missing_ok=True)
    writer = kind(ChatTemplate(tokenizer, today), rules)
    source = f"{next(iter(files))}{' or the files after it' if len(files) > 1 else ''}"
    with reading_with_progress(files, functools.partial(kind.read, rules=rules)) as chats:
        write_pair(prefix, writer.stored_runs(chats, source), 2 * tokenizer.size, identify(tokenizer))
    notes = describe_warnings(writer.warnings) + (f"; the template's date is {today}" if today else "")
    if not writer.learns_to_stop:
        notes += "; a turn ends with no special token, so the model learns none to stop at"
    with write_atomic(prefix.with_suffix(".npz")) as file:
        columns: Any = {name: np.frombuffer(numbers, np.int64) for name, numbers in writer.columns.items()}
        np.savez(file, hashes=np.frombuffer(writer.hashes, np.uint64), notes=notes, **columns)


class ChatWriter:
    """Turns chats into runs of tokens, and notes what the summary says of them.

    Attributes:
        hashes: For each sequence, that of its chat.
        columns: For each sequence its `chat_numbers`, and for each trained turn its `turn_sequences` and `turn_edges`.
    """

    read = staticmethod(read_chats)

    def __init__(self, template: ChatTemplate, rules: ChatRules) -> None:
        template.check_reads(rules.template_kwargs, "data.chat_template_kwargs")
        self._template = template
        self._checked_arguments = {"tools", *rules.template_kwargs}
        self._is_strict = rules.reader == READER
        self.warnings = ChatWarnings()
        self.learns_to_stop = True
        self.hashes = array.array("Q")
        self.columns = collections.defaultdict(lambda: array.array("q"))

    def stored_runs(self, chats: Iterable[Chat], source: str) -> Iterator[tuple[Ids, bool]]:
        sequences = length = 0
        edges = []  # Where the sequence's trained stretches start and end.
        for transcript, run in self._runs(chats):
            edges += (length + _changes(run, was_trained=len(edges) % 2 == 1)).tolist()
            length += len(run.ids)
            yield 2 * run.ids + run.trained, run.is_last
            if not run.is_last:
                continue
            if not edges:
                raise ValueError(f"{transcript.where}: The chat template gives an assistant turn no token to train.")
            self.columns["turn_edges"].extend(edges)
            self.columns["turn_sequences"].extend([sequences] * (len(edges) // 2))
            sequences += 1
            length = 0
            edges = []
        if not sequences:
            raise ValueError(f"No chat in {source} has an assistant turn to train{describe_warnings(self.warnings)}.")

    def _runs(self, chats: Iterable[Chat]) -> Iterator[tuple[Transcript, Run]]:
        return encode_transcripts(self._template, self._transcripts(chats))

    def _transcripts(self, chats: Iterable[Chat]) -> Iterator[Transcript]:
        number = 0
        for chat in chats:
            try:
                transcripts = self._transcripts_of(chat)
                for transcript in transcripts:
                    transcript.text.encode()  # JSON can spell a lone surrogate, which no tokenizer takes.
            except UnicodeEncodeError as error:
                raise ValueError(f"{chat.where} has half of a character, {error.object[error.start]!r}.") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{chat.where}: {error}") from None
            if transcripts:
                self.hashes.extend([_hash_of(chat)] * len(transcripts))
                self.columns["chat_numbers"].extend([number] * len(transcripts))
                number += 1
            yield from (transcript._replace(where=chat.where) for transcript in transcripts)

    def _transcripts_of(self, chat: Chat) -> list[Transcript]:
        if chat.messages is None:
            self.warnings[ChatWarning.NULL] += 1
            return []
        if chat.is_plain:
            prompt, completion = map(text_of, chat.messages)
            self.learns_to_stop &= bool(self._template.tokenizer.end)
            self.warnings[ChatWarning.PLAIN] += 1
            return [Transcript(prompt + completion, [(len(prompt), len(prompt) + len(completion))], is_plain=True)]
        unchecked = chat.arguments.keys() - self._checked_arguments
        if unchecked and self._is_strict:
            self._template.check_reads(dict.fromkeys(sorted(unchecked)), "Its 'chat_template_kwargs'")
            self._checked_arguments |= unchecked
        messages = self._fitter.fit(chat.messages, chat.arguments)
        self.learns_to_stop &= bool(self._template.end_of_turn)
        return TurnFinder(self._template, chat.arguments, self.warnings, self._is_strict).transcripts(messages)

    @functools.cached_property
    def _fitter(self) -> ChatFitter:
        """Plain text needs no template."""
        return ChatFitter(self._template, self.warnings, self._is_strict)


def _changes(run: Run, was_trained: bool) -> np.ndarray:
    """Where in a run a trained stretch starts or ends."""
    flags = np.concatenate([[was_trained], run.trained, np.zeros(int(run.is_last), bool)])
    return np.flatnonzero(flags[1:] != flags[:-1])


def _hash_of(chat: Chat) -> int:
    """Of what is said up to the last reply, so that a copy is known in any format, under any template or system prompt.

    Stored runs rely on it.
    """
    messages = [message for message in chat.messages or () if message["role"] not in ("system", "developer")]
    if chat.is_implied:
        messages = [{"role": "assistant", "content": "".join(map(text_of, messages))}]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    digest = xxhash.xxh3_64()
    for message in messages:
        calls = json.dumps(message["tool_calls"], sort_keys=True, default=str) if "tool_calls" in message else ""
        digest.update(f"{message['role']}\0{text_of(message)}\0{calls}\0".encode(errors="surrogatepass"))
    return digest.intdigest()
