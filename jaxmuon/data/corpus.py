"""One source of tokens: Megatron pairs end to end, which may first have to be made from text."""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxmuon.data.kinds import FileKind
from jaxmuon.data.megatron import TokenFile
from jaxmuon.data.prepare import prepare
from jaxmuon.data.tokenizer import Ids, Tokenizer

# The version of the rules by which files become tokens, which checkpoints record. `legacy.py` has those of the first.
READER, LEGACY_READER = 2, 1
# Checkpoints store the fingerprint's digest, so these are part of their format.
_FINGERPRINT_BLOCKS = 512
_BLOCK_TOKENS = 2**19


class Fingerprint(NamedTuple):
    """A SHA-256 that identifies a corpus, and how often each token occurs in the part that was hashed."""

    digest: str
    counts: Int[np.ndarray, " vocab"]


class Corpus:
    """The tokens of several Megatron pairs as one stream, checked against the vocabulary as they are read."""

    def __init__(self, pairs: Sequence[Path], vocab_size: int) -> None:
        self.files = [file for file in map(TokenFile, pairs) if file.length]
        self._vocab_size = vocab_size
        self._starts = np.array([0, *itertools.accumulate(file.length for file in self.files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, stop: int) -> Int[np.ndarray, " length"]:
        """The tokens from `start` up to `stop`, which may lie in different files."""
        parts = []
        while start < stop:
            number = int(np.searchsorted(self._starts, start, "right")) - 1
            file, file_start = self.files[number], int(self._starts[number])
            tokens = self._read_checked(file, start - file_start, min(stop - file_start, file.length))
            parts.append(tokens)
            start += len(tokens)
        return np.concatenate(parts, dtype="<i4")

    def document_starts(self, start: int, stop: int) -> Int[np.ndarray, " documents"]:
        """Those from `start` up to `stop`. A file starts with one."""
        first, last = np.searchsorted(self._starts, [start, max(start, stop - 1)], "right") - 1
        files = zip(self.files[first : last + 1], self._starts[first : last + 1].tolist(), strict=False)
        starts = [offset + file.document_starts(start - offset, stop - offset) for file, offset in files]
        return np.concatenate([np.empty(0, np.int64), *starts])

    def fingerprint(self) -> Fingerprint:
        """Reads up to 268 million tokens: all of a small corpus, and evenly spaced blocks of a large one."""
        blocks = math.ceil(len(self) / _BLOCK_TOKENS)
        sampled = min(blocks, _FINGERPRINT_BLOCKS)
        digest = hashlib.sha256(str(len(self)).encode())
        counts = np.zeros(self._vocab_size, np.int64)
        for n in range(sampled):
            block = n * (blocks - 1) // max(sampled - 1, 1)  # From the first to the last.
            start = block * _BLOCK_TOKENS
            tokens = self.read(start, min(start + _BLOCK_TOKENS, len(self)))
            digest.update(tokens.data)
            counts += np.bincount(tokens, minlength=self._vocab_size)
        return Fingerprint(digest.hexdigest(), counts)

    def _read_checked(self, file: TokenFile, start: int, stop: int) -> Ids:
        tokens = file.read(start, stop)
        if tokens.min() < 0 or tokens.max() >= self._vocab_size:
            bad = int(np.argmax((tokens < 0) | (tokens >= self._vocab_size)))
            raise OSError(
                f"{file.path} has the token {tokens[bad]} at position {start + bad:,}, outside the vocabulary: "
                f"model.vocab_size is {self._vocab_size}. Was it made with another tokenizer?"
            )
        return tokens


def as_pairs(
    files: Mapping[Path, FileKind], tokenizer: Tokenizer, text_key: str, cache: Path, reader: int = READER
) -> tuple[list[Path], int]:
    """The `.idx` files of a source, and how many of its texts are null.

    Text is tokenised once, into a pair in `cache` that is named for its content.
    """
    pairs = [path for path, kind in files.items() if kind == "tokens"]
    texts = [path for path, kind in files.items() if kind != "tokens"]
    if pairs and texts:
        raise ValueError(f"{pairs[0]} holds tokens and {texts[0]} text, perhaps the same. Name one kind in a source.")
    if pairs:
        return pairs, 0
    prefix = cache / _cache_key(files, tokenizer, text_key, reader)
    data, index, note = (prefix.with_suffix(suffix) for suffix in (".bin", ".idx", ".nulls"))
    # The note is written last, so it is missing or empty if a run was stopped on the way.
    nulls = note.read_bytes() if note.exists() else b""
    if reader == LEGACY_READER:
        nulls = nulls or b"0"  # It refused a null, and so left no note.
    if nulls.isdigit() and data.exists() and index.exists():
        return [index], int(nulls)
    data.unlink(missing_ok=True)
    counts = prepare(files, tokenizer, prefix, text_key)
    try:
        note.write_text(str(counts.nulls))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(note)) from None
    return [index], counts.nulls


def _cache_key(texts: Mapping[Path, FileKind], tokenizer: Tokenizer, text_key: str, reader: int) -> str:
    """A hash of everything that the tokens depend on."""
    digest = hashlib.sha256(repr((text_key, sorted(tokenizer.files.items()))).encode())
    if reader != LEGACY_READER:  # Its runs find the pairs that they have.
        digest.update(f"reader {reader}".encode())
    for path, kind in texts.items():
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file, and cannot be read twice. Give it to `jaxmuon prepare`.")
        with path.open("rb") as file:
            digest.update(kind.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
