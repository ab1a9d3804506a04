"""Tokenises transcripts, and carries their trained stretches over from characters to tokens.

Tokenizers give no offsets from version 1 on. So a place in the text is measured by the widths of the tokens before it,
whose sum is the same even if the last of them merges with what follows.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxmuon.data.chat.template import ChatTemplate
from jaxmuon.data.chat.turns import Transcript
from jaxmuon.data.files.documents import TextChunk, split_text
from jaxmuon.data.text.prepare import encode_in_background
from jaxmuon.data.tokenizers.tokenizer import Ids

Mask = Bool[np.ndarray, " _length"]
Encoded = Iterator[tuple[TextChunk, Ids]]

_LONGEST_WHOLE = 2**20  # Characters. A longer text goes in chunks, as a tokenizer takes 50 times its size.
_CONTEXT = 256  # Characters before a piece, for a tokenizer that treats the start of a text apart.


class Run(NamedTuple):
    """Tokens of a sequence, and which are trained: those that hold any trained text, even along with other text."""

    ids: Ids
    trained: Mask
    is_last: bool


def encode_transcripts(template: ChatTemplate, transcripts: Iterable[Transcript]) -> Iterator[tuple[Transcript, Run]]:
    """Each transcript's tokens in turn. Its time is linear in their number."""
    ahead, behind = itertools.tee(transcripts)
    encoded = encode_in_background(itertools.chain.from_iterable(map(_texts_to_encode, ahead)), template.tokenizer)
    for transcript in behind:
        pieces = [_next_piece_width(encoded, template) for _ in range(2 * len(transcript.spans))]
        runs = _masked_runs(transcript, np.cumsum(pieces), encoded, template)
        if transcript.is_plain:
            runs = _with_start_and_end(runs, template)
        first = next(runs)
        first.trained[:1] = False  # Nothing comes before it to predict it from.
        yield from ((transcript, run) for run in itertools.chain([first], runs))


def _texts_to_encode(transcript: Transcript) -> Iterator[TextChunk]:
    """For each piece between two edges of spans, its context and then both together. Last comes the whole."""
    text = transcript.text
    for start, stop in itertools.pairwise([0, *itertools.chain(*transcript.spans)]):
        context_start = max(start - _CONTEXT, 0)
        yield from _chunks(text[context_start:start])
        yield from _chunks(text[context_start:stop])
    yield from _chunks(text)


def _chunks(text: str) -> Iterable[TextChunk]:
    return split_text(text) if len(text) > _LONGEST_WHOLE else [TextChunk("", text, is_last=True)]


def _next_piece_width(encoded: Encoded, template: ChatTemplate) -> int:
    widths = [0, 0]  # Of the context, and of that with the piece.
    for part in range(2):
        for chunk, ids in encoded:
            widths[part] += int(template.token_widths[ids].sum())
            if chunk.is_last:
                break
    return widths[1] - widths[0]


def _masked_runs(
    transcript: Transcript, edges: Int[np.ndarray, " edges"], encoded: Encoded, template: ChatTemplate
) -> Iterator[Run]:
    span_starts = edges[::2]
    span_ends = edges[1::2]
    width = 0
    for chunk, ids in encoded:
        widths = template.token_widths[ids]
        ends = width + np.cumsum(widths)
        width += int(widths.sum())
        begun = np.searchsorted(span_starts, ends, "left")
        finished = np.searchsorted(span_ends, ends - widths, "right")
        if chunk.is_last and width != edges[-1]:
            raise ValueError(f"{transcript.where}: The tokenizer spells its turns otherwise than the whole chat.")
        yield Run(ids, begun > finished, chunk.is_last)
        if chunk.is_last:
            return


def _with_start_and_end(runs: Iterable[Run], template: ChatTemplate) -> Iterator[Run]:
    """Plain text gets the tokens that go round a document, and learns to write the last."""
    start = np.array(template.tokenizer.start, np.int32)
    end = np.array(template.tokenizer.end, np.int32)
    if len(start):
        yield Run(start, np.zeros(len(start), bool), is_last=False)
    for run in runs:
        lacks_end = run.is_last and not np.array_equal(run.ids[len(run.ids) - len(end) :], end)
        yield run._replace(is_last=False) if lacks_end else run
        if lacks_end:
            yield Run(end, np.ones(len(end), bool), is_last=True)
