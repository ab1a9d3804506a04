"""A run's `data` settings, turned into its tokenizer and its samples."""

import glob
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmuon.data import (
    BYTES,
    DEFAULT_TEXT_KEY,
    LEGACY_READER,
    READER,
    ByteTokenizer,
    Corpus,
    FoundFiles,
    Source,
    Tokenizer,
    as_pairs,
    describe_nulls,
    find_files,
    find_legacy_files,
    load_legacy_tokenizer,
    load_tokenizer,
    samples_drawn,
    shuffle_seed,
    split_samples,
)
from jaxmuon.training.checkpoint.manifest import Manifest
from jaxmuon.training.config.settings import Config, DataConfig
from jaxmuon.training.folder import RunFolder

_STANDARD_LIBRARY = (
    f"Python {sys.version_info.major}.{sys.version_info.minor}'s standard library (data.path is not set)"
)


class Dataset:
    """Making one tokenises any text that `cache` does not have yet, and checks the tokens.

    Attributes:
        tokenizer: None if the tokens came ready-made, and nothing says from which.
        identity: For each source, the digest of its tokens and its share of the samples.
        entropy: The loss, in nats, of a model that knows only how often each token occurs.
    """

    def __init__(self, config: Config, folder: RunFolder, resumed: Manifest | None = None) -> None:
        data, cache = config.data, folder.tokens
        self._config, self._cache = config, cache
        self._reader = reader = _reader_of(resumed)
        sources = [(name, _find(paths, data, reader), weight) for name, paths, weight in _sources(data)]
        has_text = any(kind != "tokens" for _, found, _ in sources for kind in found.files.values())
        self.tokenizer = _tokenizer(config, has_text, _stored_tokenizer(config, folder, resumed), reader)
        self.training: list[Source] = []
        self.held_out: list[Source] = []
        self.identity, self.descriptions, frequencies = [], [], np.zeros(config.model.vocab_size)
        for name, found, weight in sources:
            pairs, nulls = as_pairs(found.files, self.tokenizer or ByteTokenizer(), data.text_key, cache, reader)
            corpus, share = Corpus(pairs, config.model.vocab_size), weight / sum(weight for *_, weight in sources)
            _check_length(name, len(corpus), data)
            training, held_out = split_samples(corpus, data.seq_len, data.held_out, weight)
            self.training.append(training)
            self.held_out.append(held_out)
            fingerprint = corpus.fingerprint()
            frequencies += share * fingerprint.counts / fingerprint.counts.sum()
            self.identity.append({"sha256": fingerprint.digest, "share": share})
            epochs = share * config.steps * config.batch.size / len(training.numbers)
            files = found.describe() + describe_nulls(nulls)
            self.descriptions.append(f"{len(corpus):,} tokens, {epochs:.2g} epochs, of {name}: {files}")
        if self.tokenizer and frequencies[self.tokenizer.size :].any():
            if not isinstance(self.tokenizer, ByteTokenizer):
                raise ValueError(
                    f"data.path has tokens beyond the tokenizer's {self.tokenizer.size}. Did another make it?"
                )
            self.tokenizer = None
        self.entropy = float(-np.sum((seen := frequencies[frequencies > 0]) * np.log(seen)))

    def summary(self) -> dict[str, str]:
        """What tells this data from any other, in words for an error."""
        return {
            f"Source {n} of data.path": f"{len(source.corpus):,} tokens, hash {identity['sha256'][:16]}, "
            f"share {identity['share']}"
            for n, (source, identity) in enumerate(zip(self.training, self.identity, strict=True), 1)
        }

    def after(self, steps: int) -> list[dict[str, Any]]:
        """Each source's identity, and how far so many steps have read it."""
        config, places = self._config, []
        counts = samples_drawn([source.weight for source in self.training], steps * config.batch.size)
        for n, (source, drawn) in enumerate(zip(self.training, counts, strict=True)):
            seed = shuffle_seed(config.seed, n)
            reading = {"seq_len": source.seq_len, "samples": len(source.numbers), "seed": seed, "drawn": drawn}
            places.append(self.identity[n] | {"reader": self._reader, "read": [reading]})
        return places

    def drop_unused_tokens(self) -> None:
        used = {file.path.stem for source in self.training for file in source.corpus.files}
        for path in self._cache.glob("[0-9a-f]" * 32 + ".*"):
            if path.stem not in used:
                path.unlink()
        for path in self._cache.glob(".partial-*"):
            shutil.rmtree(path)


def _sources(data: DataConfig) -> Sequence[tuple[str, list[str], float]]:
    """Each source's name, paths and weight."""
    if data.path is None:
        return [(_STANDARD_LIBRARY, [os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py")], 1)]
    if isinstance(data.path, list):
        return [(", ".join(data.path), data.path, 1)]
    weights = {data.path: 1} if isinstance(data.path, str) else data.path
    return [(path, [path], weight) for path, weight in weights.items()]


def _reader_of(resumed: Manifest | None) -> int:
    """A run reads its data to the end by the rules that it began with."""
    return resumed.data[0].get("reader", LEGACY_READER) if resumed else READER


def _find(paths: list[str], data: DataConfig, reader: int) -> FoundFiles:
    try:
        if reader == LEGACY_READER:
            return find_legacy_files(paths)
        return find_files(paths, None if data.text_key == DEFAULT_TEXT_KEY else data.text_key)
    except ValueError as error:
        raise ValueError(f"data.path: {error}") from None


def _stored_tokenizer(config: Config, folder: RunFolder, resumed: Manifest | None) -> Path | None:
    """The run's own copy, if it resumes with a tokenizer from the hub, which may have been edited or withdrawn."""
    name = config.data.tokenizer or config.model.pretrained
    if not resumed or not name or name == BYTES or os.path.exists(os.path.expanduser(name)):
        return None
    before = resumed.stored_config()
    is_same = name == (before.data.tokenizer or before.model.pretrained)
    return folder.tokenizer if is_same and (folder.tokenizer / "tokenizer.json").exists() else None


def _tokenizer(config: Config, has_text: bool, stored: Path | None, reader: int) -> Tokenizer | None:
    model, name = config.model, str(stored) if stored else config.data.tokenizer
    if name is None and model.pretrained:
        folder = Path(os.path.expanduser(model.pretrained))
        if not folder.is_dir() or (folder / "tokenizer.json").exists():
            name = model.pretrained
        elif has_text and model.vocab_size != ByteTokenizer.size:
            raise ValueError(f"{folder} has no tokenizer.json. Name the model's tokenizer with data.tokenizer.")
    if name is None and not has_text:
        return None
    load = load_legacy_tokenizer if reader == LEGACY_READER else load_tokenizer
    try:
        tokenizer = load(name or BYTES, model.revision if name == model.pretrained else None)
    except ValueError as error:
        raise ValueError(f"data.tokenizer: {error}") from None
    if tokenizer.size > model.vocab_size and not model.pretrained:
        raise ValueError(
            f"model.vocab_size is {model.vocab_size}, too few for the tokenizer. Set it to {tokenizer.size}."
        )
    return tokenizer


def _check_length(name: str, length: int, data: DataConfig) -> None:
    samples = 2 if data.held_out else 1
    if length <= samples * data.seq_len:
        need = "one sample to train on and one to hold out need" if data.held_out else "one sample needs"
        shorter = f", or set data.seq_len to {(length - 1) // samples}" if length > 2 * samples else ""
        raise ValueError(
            f"data.path: {name} is too short: it has {length} tokens, but {need} {samples * data.seq_len + 1}. "
            f"Name a longer text{shorter}."
        )
