"""Tokenises transcripts, and carries their trained stretches over from characters to tokens."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool

from jaxmuon.data.chat_template import ChatTemplate
from jaxmuon.data.chat_turns import Transcript
from jaxmuon.data.documents import Fragment
from jaxmuon.data.prepare import encode_in_background
from jaxmuon.data.tokenizer import Ids

Mask = Bool[np.ndarray, " _length"]


def encode_transcripts(template: ChatTemplate, transcripts: Iterable[Transcript]) -> Iterator[tuple[Ids, Mask]]:
    """Each transcript's tokens, and which are trained: those that hold any trained text, even along with other text.

    Tokenizers give no offsets from version 1 on. So a boundary is placed by tokenising the text before it, and adding
    up the widths of those tokens, which is right even if the last of them merges with what follows.
    """
    ahead, behind = itertools.tee(transcripts)
    encoded = (ids for _, ids in encode_in_background(_with_prefixes(ahead), template.tokenizer))
    widths = template.token_widths
    for text, spans in behind:
        ids = next(encoded)
        ends = np.cumsum(widths[ids])
        starts = ends - widths[ids]
        trained = np.zeros(len(ids), bool)
        for span in spans:
            start, end = (widths[next(encoded) if cut < len(text) else ids].sum() for cut in span)
            trained |= (ends > start) & (starts < end)
        trained[:1] = False  # Nothing comes before it to predict it from.
        yield ids, trained


def _with_prefixes(transcripts: Iterable[Transcript]) -> Iterator[Fragment]:
    """Each whole text, and then the text before each boundary within it."""
    for text, spans in transcripts:
        yield Fragment("", text, is_last=True)
        yield from (Fragment("", text[:cut], is_last=True) for span in spans for cut in span if cut < len(text))
