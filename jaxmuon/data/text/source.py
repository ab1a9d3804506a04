"""Cuts a stream of tokens into samples."""

import numpy as np
from jaxtyping import Int

from jaxmuon.data.sampling.packed import Packed, pack_text
from jaxmuon.data.sampling.sources import SampleSplit
from jaxmuon.data.text.corpus import Excerpt


class TextSource:
    """The samples of a stream, in which no target comes twice. With `has_rest`, a last, short one counts too."""

    def __init__(
        self, tokens: Excerpt, seq_len: int, weight: float = 1, has_documents: bool = False, has_rest: bool = False
    ) -> None:
        self.tokens = tokens
        self.seq_len = seq_len
        self.weight = weight
        self.has_documents = has_documents
        self.has_rest = has_rest
        self.split = SampleSplit(tokens.catalog, seq_len)

    def with_tokens(self, tokens: Excerpt) -> "TextSource":
        has_rest = self.has_rest or len(tokens) <= self.seq_len
        return TextSource(tokens, self.seq_len, self.weight, self.has_documents, has_rest)

    def __len__(self) -> int:
        whole, rest = divmod(max(len(self.tokens) - 1, 0), self.seq_len)
        return whole + bool(rest and self.has_rest)

    def read(self, index: int) -> Packed | Int[np.ndarray, " seq_and_last_target"]:
        return self.read_packed(index) if self.has_documents else self.tokens.read(*self._span(index))

    def read_packed(self, index: int) -> Packed:
        row = pack_text(np.split(self.tokens.read(*self._span(index)), self._document_starts(index)), self.seq_len)
        return row if self.has_documents else row._replace(positions=None, segment_ids=None)

    def target_count(self, index: int) -> int:
        start, stop = self._span(index)
        return stop - start - 1 - len(self._document_starts(index))

    def _span(self, index: int) -> tuple[int, int]:
        start = index * self.seq_len
        return start, min(start + self.seq_len + 1, len(self.tokens))

    def _document_starts(self, index: int) -> list[int]:
        """Within a sample, after its first token."""
        start, stop = self._span(index)
        return (self.tokens.document_starts(start + 1, stop) - start).tolist() if self.has_documents else []
