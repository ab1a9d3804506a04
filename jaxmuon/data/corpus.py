"""One source of tokens: Megatron pairs end to end, which may first have to be made from text."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from jaxtyping import Int

from jaxmuon.data.files import kind_of
from jaxmuon.data.megatron import TokenFile
from jaxmuon.data.prepare import prepare
from jaxmuon.data.tokenizer import Tokenizer

# Checkpoints store the survey's digest, so these are part of their format.
_SURVEY_BLOCKS, _SURVEY_BLOCK = 512, 2**19


class Survey(NamedTuple):
    digest: str
    counts: Int[np.ndarray, " vocab"]


class Corpus:
    def __init__(self, pairs: Sequence[Path], vocab_size: int) -> None:
        self.files, self._vocab_size = [file for file in map(TokenFile, pairs) if file.length], vocab_size
        self._starts = np.array([0, *itertools.accumulate(file.length for file in self.files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, stop: int) -> Int[np.ndarray, " length"]:
        parts = []
        while start < stop:
            number = int(np.searchsorted(self._starts, start, "right")) - 1
            file, first = self.files[number], start - int(self._starts[number])
            parts.append(tokens := file.read(first, min(first + stop - start, file.length)))
            if tokens.min() < 0 or tokens.max() >= self._vocab_size:
                place = int(np.argmax((tokens < 0) | (tokens >= self._vocab_size)))
                raise OSError(
                    f"{file.path} has the token {tokens[place]} at position {first + place:,}, outside the vocabulary: "
                    f"model.vocab_size is {self._vocab_size}. Was it made with another tokenizer?"
                )
            start += len(tokens)
        return np.concatenate(parts, dtype="<i4")

    def survey(self) -> Survey:
        """Reads up to 268 million tokens: all of a small corpus, and evenly spaced blocks of a large one."""
        blocks = -(-len(self) // _SURVEY_BLOCK)
        digest, counts = hashlib.sha256(str(len(self)).encode()), np.zeros(self._vocab_size, np.int64)
        for n in range(chosen := min(blocks, _SURVEY_BLOCKS)):
            start = n * (blocks - 1) // max(chosen - 1, 1) * _SURVEY_BLOCK
            tokens = self.read(start, min(start + _SURVEY_BLOCK, len(self)))
            digest.update(tokens.data)
            counts += np.bincount(tokens, minlength=self._vocab_size)
        return Survey(digest.hexdigest(), counts)


def as_pairs(files: Sequence[Path], tokenizer: Tokenizer, text_key: str, cache: Path) -> Sequence[Path]:
    """The `.idx` files of a source. Text is tokenised once, into a pair in `cache` that is named for its content."""
    pairs, texts = ([path for path in files if (kind_of(path) == "tokens") == wanted] for wanted in (True, False))
    if pairs and texts:
        raise ValueError(f"{pairs[0]} holds tokens and {texts[0]} text, perhaps the same. Name one kind in a source.")
    if pairs:
        return pairs
    digest = hashlib.sha256(repr((text_key, sorted(tokenizer.files.items()))).encode())
    for path in texts:
        with path.open("rb") as file:
            digest.update(kind_of(path).encode() + hashlib.file_digest(file, "sha256").digest())
    index = cache / f"{digest.hexdigest()[:32]}.idx"
    with filelock.FileLock(cache / "lock"):  # Of a run's processes, the first does the work.
        if not index.exists():
            index.with_suffix(".bin").unlink(missing_ok=True)  # Left if a run was killed between the two.
            prepare(texts, tokenizer, index.with_suffix(""), text_key)
    return [index]
