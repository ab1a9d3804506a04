"""From the paths in a config to tokens: which files, which tokenizer, and what to tell the user of them."""

import datetime
import glob
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmuon.data import (
    BYTES,
    DEFAULT_TEXT_KEY,
    LEGACY_READER,
    READER,
    ByteTokenizer,
    Chats,
    ChatSource,
    Corpus,
    FoundFiles,
    Source,
    Tokenizer,
    all_samples,
    as_pairs,
    describe_nulls,
    find_chat_files,
    find_files,
    find_legacy_files,
    load_legacy_tokenizer,
    load_tokenizer,
    open_chats,
    split_chats,
    split_samples,
)
from jaxmuon.training.checkpoint.manifest import Manifest
from jaxmuon.training.config.settings import Config, DataConfig

_STANDARD_LIBRARY = (
    f"Python {sys.version_info.major}.{sys.version_info.minor}'s standard library (data.path is not set)"
)


class Found(NamedTuple):
    """The files of one source, the config's `key` that names them, and the version of the rules to read them by."""

    key: str
    name: str
    files: FoundFiles
    weight: float
    reader: int

    @property
    def has_text(self) -> bool:
        return any(kind != "tokens" for kind in self.files.files.values())


class Opened(NamedTuple):
    """A source's tokens. `notes` end a line about it."""

    found: Found
    tokens: Corpus | Chats
    notes: str

    @property
    def cached(self) -> set[str]:
        """The stems of the files that it reads."""
        return {self.tokens.stem} if isinstance(self.tokens, Chats) else {file.path.stem for file in self.tokens.files}

    @property
    def rules(self) -> dict[str, int | str]:
        """What a checkpoint records, so that the same files give the same tokens later."""
        date = self.tokens.date if isinstance(self.tokens, Chats) else None
        return {"reader": self.found.reader} | ({"date": date.isoformat()} if date else {})

    @property
    def size(self) -> str:
        return f"{self.tokens.lengths.sum() if isinstance(self.tokens, Chats) else len(self.tokens):,} tokens"

    def describe(self, sources: Sequence[Source], epochs: float | None = None) -> str:
        """`sources` are all its samples."""
        size = _describe_chats(self.tokens, sources) if isinstance(self.tokens, Chats) else self.size
        passes = "" if epochs is None else f" {epochs:.2g} epochs,"
        return f"{size},{passes} of {self.found.name}: {self.found.files.describe()}{self.notes}"

    def split(self, data: DataConfig) -> tuple[Source, Source]:
        """The samples to train on, and those that are held out."""
        tokens, weight = self.tokens, self.found.weight
        if isinstance(tokens, Corpus):
            self._check_length(len(tokens), data)
            return split_samples(tokens, data.seq_len, data.held_out, weight, data.mask_documents)
        training, held_out = split_chats(tokens, data.seq_len, data.held_out, weight)
        self._check_fit(training)
        return training, held_out

    def whole(self, data: DataConfig) -> Source:
        """All its samples, for scoring."""
        if isinstance(self.tokens, Chats):
            source, _ = split_chats(self.tokens, data.seq_len, held_out=0)
            self._check_fit(source)
            return source
        source = all_samples(self.tokens, data.seq_len, data.mask_documents)
        if not any(map(source.target_count, range(len(source)))):
            raise ValueError(f"{self.found.key}: {self.found.name} has no token to predict. Name a longer text.")
        return source

    def _check_fit(self, source: ChatSource) -> None:
        if not len(source):
            lengths = source.chats.lengths
            raise ValueError(
                f"{self.found.key}: no chat that {self.found.name} has for this fits in data.seq_len = "
                f"{source.seq_len}, and none is ever cut. Set it to {lengths.max() - 1}, which holds the longest."
            )

    def _check_length(self, length: int, data: DataConfig) -> None:
        samples = 2 if data.held_out else 1
        if length <= samples * data.seq_len:
            need = "one sample to train on and one to hold out need" if data.held_out else "one sample needs"
            shorter = f", or set data.seq_len to {(length - 1) // samples}" if length > 2 * samples else ""
            raise ValueError(
                f"{self.found.key}: {self.found.name} is too short: it has {length} tokens, but {need} "
                f"{samples * data.seq_len + 1}. Name a longer text{shorter}."
            )


def find_sources(data: DataConfig, earlier: Manifest | None = None, *, is_resumed: bool = False) -> list[Found]:
    """Those of `data.path`. One that an `earlier` run read is read by the same rules, or it could give other tokens.

    A run that resumes has the same sources in the same order, wherever they now are. Any other knows them by path.
    """
    if data.path is None and data.format == "chat":
        raise ValueError("data.path is not set. Name a file of chats, with a record of `messages` on each line.")
    readers = [record.get("reader", LEGACY_READER) for record in earlier.data] if earlier else []
    paths_before = [paths for paths, _ in _weighted_paths(earlier.stored_config().data)] if earlier else []
    by_path = dict(zip(map(_absolute, paths_before), readers, strict=False))
    found = []
    for n, (paths, weight) in enumerate(_weighted_paths(data)):
        reader = readers[n] if is_resumed and n < len(readers) else by_path.get(_absolute(paths), READER)
        found.append(find_source("data.path", paths, data, weight, reader))
    return [found[0]._replace(name=_STANDARD_LIBRARY)] if data.path is None else found


def _weighted_paths(data: DataConfig) -> list[tuple[list[str], float]]:
    if data.path is None:
        return [([os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py")], 1)]
    if isinstance(data.path, dict):
        return [([path], weight) for path, weight in data.path.items()]
    return [([data.path] if isinstance(data.path, str) else data.path, 1)]


def _absolute(paths: list[str]) -> tuple[str, ...]:
    return tuple(map(os.path.abspath, paths))


def find_source(key: str, paths: str | list[str], data: DataConfig, weight: float = 1, reader: int = READER) -> Found:
    paths = [paths] if isinstance(paths, str) else paths
    try:
        if data.format == "chat":
            files = find_chat_files(paths)
        elif reader == LEGACY_READER:
            files = find_legacy_files(paths)
        else:
            files = find_files(paths, None if data.text_key == DEFAULT_TEXT_KEY else data.text_key)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    return Found(key, ", ".join(paths), files, weight, reader)


def open_source(
    found: Found, tokenizer: Tokenizer | None, config: Config, cache: Path, earlier: Manifest | None
) -> Opened:
    """Tokenises what `cache` does not have yet. A chat template gets the date that the `earlier` run gave it."""
    if tokenizer is None and found.has_text:
        raise ValueError(f"{found.key} has text, and nothing says what the model's tokens are. Set data.tokenizer.")
    tokenizer, files = tokenizer or ByteTokenizer(), found.files.files
    if config.data.format == "chat":
        date = earlier and earlier.data[0].get("date")
        chats = open_chats(files, tokenizer, cache, config.model.vocab_size, date and datetime.date.fromisoformat(date))
        return Opened(found, chats, chats.notes)
    pairs, nulls = as_pairs(files, tokenizer, config.data.text_key, cache, found.reader)
    return Opened(found, Corpus(pairs, config.model.vocab_size), describe_nulls(nulls))


def choose_tokenizer(config: Config, sources: Sequence[Found], stored: Path | None) -> Tokenizer | None:
    """None if the tokens come ready-made, and nothing says from which. `stored` is a run's copy, to use first."""
    model, name = config.model, str(stored) if stored else config.data.tokenizer
    has_text = any(source.has_text for source in sources)
    if name is None and model.pretrained:
        folder = Path(os.path.expanduser(model.pretrained))
        if not folder.is_dir() or (folder / "tokenizer.json").exists():
            name = model.pretrained
        elif has_text and model.vocab_size != ByteTokenizer.size:
            raise ValueError(f"{folder} has no tokenizer.json. Name the model's tokenizer with data.tokenizer.")
    if name is None and not has_text:
        return None
    load = load_legacy_tokenizer if any(source.reader == LEGACY_READER for source in sources) else load_tokenizer
    try:
        tokenizer = load(name or BYTES, model.revision if name == model.pretrained else None)
    except ValueError as error:
        raise ValueError(f"data.tokenizer: {error}") from None
    if tokenizer.size > model.vocab_size and not (model.pretrained or config.init_from):
        raise ValueError(
            f"model.vocab_size is {model.vocab_size}, too few for the tokenizer. Set it to {tokenizer.size}."
        )
    return tokenizer


def count_too_long(source: Source) -> int:
    """The chats of all its files that are left out, whole or in part."""
    if not isinstance(source, ChatSource):
        return 0
    return len(np.unique(source.chats.chat_numbers[source.chats.lengths - 1 > source.seq_len]))


def describe_too_long(name: str, source: Source) -> str:
    """A warning, if any chat is."""
    if not (isinstance(source, ChatSource) and (count := count_too_long(source))):
        return ""
    return (
        f"{count:,} of the {source.chats.chat_numbers[-1] + 1:,} chats of {name} {'is' if count == 1 else 'are'} too "
        f"long for data.seq_len = {source.seq_len}, and left out. The longest needs {source.chats.lengths.max() - 1}."
    )


def _describe_chats(chats: Chats, sources: Sequence[Source]) -> str:
    packed = np.concatenate([source.members for source in sources if isinstance(source, ChatSource)])
    rows = sum(map(len, sources))
    filled = (chats.lengths[packed] - 1).sum() / (rows * sources[0].seq_len)
    return f"{len(np.unique(chats.chat_numbers[packed])):,} chats packed in {rows:,} rows, {filled:.0%} full"
