"""The reference model's log-probability of each reply. They are computed once, so that no second model is kept."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash
from jaxtyping import Float

from jaxmuon.data import DAMAGED_ARCHIVE, Packed, stack, unstack
from jaxmuon.io.writing import write_atomic

LogProbs = Callable[[Packed], Float[np.ndarray, "batch seq"]]


class ReferenceTable:
    """A sequence is known by its tokens, in whatever row it lies.

    Attributes:
        model: What tells the reference from any other model, if it is a stored one.
    """

    def __init__(self, path: Path | None = None) -> None:
        """It is empty unless the file at `path` is whole."""
        self.model = ""
        self._log_probs: dict[int, float] = {}
        if path is None:
            return
        with contextlib.suppress(FileNotFoundError, *DAMAGED_ARCHIVE), np.load(io.BytesIO(path.read_bytes())) as stored:
            self._log_probs = dict(zip(stored["hashes"].tolist(), stored["log_probs"].tolist(), strict=True))
            self.model = str(stored["model"])

    def save(self, path: Path) -> None:
        hashes = np.fromiter(self._log_probs, np.uint64)
        with write_atomic(path) as file:
            np.savez(file, hashes=hashes, log_probs=np.fromiter(self._log_probs.values(), np.float32), model=self.model)

    def lacks_any(self, rows: Iterable[Packed]) -> bool:
        return any(map(self._lacks, rows))

    def fill(self, rows: Iterable[Packed], log_probs: LogProbs, size: int) -> None:
        """Scores those of the `rows` that it lacks, in batches of this `size`."""
        for batch in _batched(filter(self._lacks, rows), size):
            scores = log_probs(stack([*batch, *batch[:1] * (size - len(batch))]))
            if not np.isfinite(scores).all():
                raise FloatingPointError("The reference model's log-probabilities are not finite. It may be ruined.")
            for row, own in zip(batch, scores.tolist(), strict=False):
                for key, score in zip(_hashes(row), own, strict=False):
                    self._log_probs.setdefault(key, score)

    def attach(self, batch: Packed) -> Packed:
        reference = np.zeros(batch.weights.shape, np.float32)
        for own, row in zip(reference, unstack(batch), strict=True):
            scores = [self._log_probs[key] for key in _hashes(row)]
            own[: len(scores)] = scores
        return batch._replace(reference=reference)

    def _lacks(self, row: Packed) -> bool:
        return any(key not in self._log_probs for key in _hashes(row))


def _hashes(row: Packed) -> list[int]:
    """Of each sequence's tokens and which are trained. A row that only fills a batch has none."""
    if row.segment_ids is None or not row.weights.any():
        return []
    ends = np.cumsum(np.bincount(row.segment_ids[row.segment_ids >= 0]))
    numbers = np.column_stack([row.tokens, row.targets, row.weights > 0]).astype("<i4")
    return [xxhash.xxh3_64_intdigest(sequence.tobytes()) for sequence in np.split(numbers, ends)[:-1]]


def _batched(rows: Iterator[Packed], size: int) -> Iterator[list[Packed]]:
    return iter(lambda: list(itertools.islice(rows, size)), [])
