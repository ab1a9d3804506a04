"""From the paths in a config to their files and tokens."""

import datetime
import glob
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmuon.data import (
    DEFAULT_TEXT_KEY,
    FIRST_READER,
    READER,
    SECOND_READER,
    ByteTokenizer,
    ChatRules,
    Chats,
    Corpus,
    FoundFiles,
    Pairs,
    Tokenizer,
    describe_nulls,
    find_chat_files,
    find_files,
    find_legacy_files,
    open_chats,
    open_text,
)
from jaxmuon.io.paths import real_name
from jaxmuon.training.config.settings import DataConfig
from jaxmuon.training.inputs.data_state import DataState
from jaxmuon.training.migrate import STANDARD_LIBRARY


class SourceFiles(NamedTuple):
    """The files of one source, the config's `key` that names them, and the version of the rules to read them by.

    A run that `is_resumed` began with them, and is not refused what a new one would be.
    """

    key: str
    name: str
    files: FoundFiles
    weight: float
    reader: int
    is_resumed: bool

    @property
    def has_text(self) -> bool:
        return any(kind != "tokens" for kind in self.files.files.values())


class TokenizedSource(NamedTuple):
    """A source's tokens. `notes` end a line about it."""

    found: SourceFiles
    tokens: Corpus | Chats
    notes: str

    @property
    def rules(self) -> dict[str, int | str]:
        """What a checkpoint records, so that the same files give the same tokens later."""
        date = self.tokens.date if isinstance(self.tokens, Chats) else None
        return {"reader": self.found.reader} | ({"date": date.isoformat()} if date else {})

    @property
    def size(self) -> str:
        return f"{self.tokens.catalog.tokens:,} tokens"


def check_has_path(data: DataConfig) -> None:
    if data.is_preference and data.path in (None, STANDARD_LIBRARY):
        raise ValueError("data.path is not set. Name a file of records with `prompt`, `chosen` and `rejected`.")
    if data.is_chat and data.path in (None, STANDARD_LIBRARY):
        raise ValueError("data.path is not set. Name a file of chats, with a record of `messages` on each line.")
    if data.path is None:
        raise ValueError(
            "data.path is not set. Name what to train on, as in data.path=corpus/, or for a trial on Python's own "
            f"sources, set data.path={STANDARD_LIBRARY}."
        )


def find_sources(data: DataConfig, earlier: DataState | None = None, *, is_resumed: bool = False) -> list[SourceFiles]:
    """Those of `data.path`. A run that resumes has the same sources in the same order, wherever they now are."""
    check_has_path(data)
    found = []
    for n, (paths, weight) in enumerate(weighted_paths(data)):
        reader = reader_for(paths, data, earlier)
        if earlier and is_resumed and n < len(earlier.records):
            reader = earlier.records[n].get("reader", FIRST_READER)
        found.append(find_source("data.path", paths, data, reader, weight, is_resumed=is_resumed))
    return found


def reader_for(paths: list[str], data: DataConfig, earlier: DataState | None) -> int:
    """Text is split as the `earlier` run split it, so that its documents are known again."""
    if earlier is None or data.is_chat:
        return READER
    before = earlier.spec.data
    readers = [record.get("reader", FIRST_READER) for record in earlier.records]
    if before.is_chat:
        return READER
    by_path = dict(zip((_absolute(own) for own, _ in weighted_paths(before)), readers, strict=False))
    return by_path.get(_absolute(paths), max(*readers, SECOND_READER))


def reader_for_scoring(sources: Sequence[SourceFiles]) -> int:
    """That of `eval.data`, which the first reader did not have."""
    return max(min(source.reader for source in sources), SECOND_READER)


def weighted_paths(data: DataConfig) -> list[tuple[list[str], float]]:
    if isinstance(data.path, dict):
        return [([path], weight) for path, weight in data.path.items()]
    return [(as_list(data.path or []), 1)]


def as_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def _absolute(paths: list[str]) -> tuple[str, ...]:
    return tuple(map(os.path.abspath, paths))


def find_source(
    key: str, paths: list[str], data: DataConfig, reader: int, weight: float = 1, *, is_resumed: bool = False
) -> SourceFiles:
    name = ", ".join(paths)
    if paths == [STANDARD_LIBRARY]:
        name = f"Python {sys.version_info.major}.{sys.version_info.minor}'s standard library"
        paths = [os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py")]
    try:
        if data.is_chat:
            files = find_chat_files(paths, is_resumed=is_resumed)
        elif reader == FIRST_READER:
            files = find_legacy_files(paths)
        else:
            text_key = None if data.text_key == DEFAULT_TEXT_KEY else data.text_key
            files = find_files(paths, text_key, is_resumed=is_resumed)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    return SourceFiles(key, name, files, weight, reader, is_resumed)


def check_apart(sources: Sequence[SourceFiles]) -> None:
    """A file in two sources would get neither's weight."""
    owners: dict[str, SourceFiles] = {}
    for source in sources:
        for path in source.files.files:
            owner = owners.setdefault(real_name(path), source)
            if owner is not source:
                raise ValueError(
                    f"data.path has {path} in both {owner.name} and {source.name}. Name sources that share no file, "
                    "such as each subfolder with a weight of its own."
                )


def open_source(
    found: SourceFiles,
    tokenizer: Tokenizer | None,
    data: DataConfig,
    cache: Path,
    earlier: DataState | None,
    *,
    is_trained: bool = False,
) -> TokenizedSource:
    """Tokenises what `cache` does not have yet. A chat template gets the date that the `earlier` run gave it.

    Only a source that `is_trained` on may be known by file, since every document that is scored must be looked up.
    """
    if tokenizer is None and found.has_text:
        raise ValueError(f"{found.key} has text, and nothing says what the model's tokens are. Set data.tokenizer.")
    tokenizer = tokenizer or ByteTokenizer()
    files = found.files.files
    if data.is_chat:
        date = earlier and earlier.records[0].get("date")
        rules = ChatRules(data.chat_template_kwargs, data.ignored_fields, found.reader)
        kind = Pairs if data.is_preference else Chats
        chats = open_chats(files, tokenizer, cache, rules, date and datetime.date.fromisoformat(date), kind)
        return TokenizedSource(found, chats, chats.notes)
    pairs, nulls = open_text(files, tokenizer, data.text_key, cache, found.reader, is_resumed=found.is_resumed)
    corpus = Corpus(pairs, may_be_by_file=is_trained)
    return TokenizedSource(found, corpus, describe_nulls(nulls))
