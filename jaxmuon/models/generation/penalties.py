"""Lowers or rules out tokens for what a row has so far, as transformers' logits processors do."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxmuon.models.generation.sampling import NextLogits
from jaxmuon.models.generation.settings import GenerationSettings


def penalized(
    logits: NextLogits, rows: Sequence[np.ndarray], step: int, settings: GenerationSettings, stops: Sequence[int]
) -> NextLogits:
    """`rows` have each sequence without its padding, of which `step` tokens are new."""
    has_bans = settings.suppress_tokens or settings.begin_suppress_tokens or settings.bad_words_ids
    has_minimum = settings.min_length or settings.min_new_tokens
    if settings.repetition_penalty == 1 and not (has_bans or has_minimum or settings.no_repeat_ngram_size):
        return logits
    adjusted = np.array(logits)
    for own, row in zip(adjusted, rows, strict=True):
        _penalize_repeats(own, row, settings.repetition_penalty)
        own[[token for token in _banned(row, step, settings, stops) if token < len(own)]] -= np.inf
    return adjusted  # pyright: ignore[reportReturnType]


def _penalize_repeats(logits: Float[np.ndarray, " vocab"], row: Int[np.ndarray, " length"], penalty: float) -> None:
    repeated = logits[row]
    logits[row] = np.where(repeated < 0, repeated * penalty, repeated / penalty)


def _banned(
    row: Int[np.ndarray, " length"], step: int, settings: GenerationSettings, stops: Sequence[int]
) -> list[int]:
    banned = [*settings.suppress_tokens, *(settings.begin_suppress_tokens if step == 0 else ())]
    is_short = len(row) < settings.min_length if settings.min_new_tokens is None else step < settings.min_new_tokens
    if is_short:
        banned += stops
    for *start, last in settings.bad_words_ids:
        is_stop = not start and last in stops
        if not is_stop and row[max(len(row) - len(start), 0) :].tolist() == start:
            banned.append(last)
    size = settings.no_repeat_ngram_size
    if 0 < size <= len(row):
        ngrams = np.lib.stride_tricks.sliding_window_view(row, size)
        banned += ngrams[np.all(ngrams[:, :-1] == row[len(row) - size + 1 :], axis=1), -1].tolist()
    return banned
