"""How likely a model finds given continuations.

A benchmark asks for several answers to one question, often after the same examples. So sequences are sorted and
merged into prefix trees, and what they share is computed once. Every row is a tree, so few shapes are compiled.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxmuon.models.decoder.model import Decoder
from jaxmuon.models.generation.cached import PREFILL_CHUNK, ROWS_AXIS, CachedBlocks, bind, bucket, mesh_of
from jaxmuon.models.layers.cache import PrefixTree
from jaxmuon.models.layers.factory import Hidden
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.vocabulary import Embedding, Head, Logits, logits

Scores = tuple[Float[Array, "batch scored"], Bool[Array, "batch scored"]]

_SMALLEST_TREE = 2 * PREFILL_CHUNK  # In a larger one, attention spends more on keys that it masks.
_SCORED_AT_ONCE = 64


class Continuation(NamedTuple):
    """The last so many of the `tokens` are `scored`, and at least one comes before them."""

    tokens: tuple[int, ...]
    scored: int


class Likelihood(NamedTuple):
    """It `is_greedy` if each of its tokens is the likeliest."""

    log_prob: float
    is_greedy: bool


class _Tree:
    """One row. Sequences must be added in sorted order, so that each branches off the one before.

    Attributes:
        scored: For each token that is scored: the slot that predicts it, the token, and its continuation's number.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.ends: list[int] = []
        self.scored: list[tuple[int, int, int]] = []
        self.numbers: list[int] = []
        self._path: list[int] = []  # The slots of the latest sequence.

    def has_room_for(self, continuation: Continuation) -> bool:
        length = len(continuation.tokens) - 1
        limit = max(_SMALLEST_TREE, bucket(length + length // 4))
        return len(self.tokens) + length - self._shared(continuation) <= limit

    def add(self, continuation: Continuation, number: int) -> None:
        tokens, count = continuation
        shared = self._shared(continuation)
        new = range(shared, len(tokens) - 1)  # The last token is only a target.
        if new:
            self._path[shared:] = range(len(self.tokens), len(self.tokens) + len(new))
            self.tokens += tokens[shared:-1]
            self.depths += new
            self.ends += [0] * len(new)
            for slot in self._path:
                self.ends[slot] = len(self.tokens)
        self.scored += [(self._path[n - 1], tokens[n], number) for n in range(len(tokens) - count, len(tokens))]
        self.numbers.append(number)

    def _shared(self, continuation: Continuation) -> int:
        pairs = zip(self._path, continuation.tokens[:-1], strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: self.tokens[pair[0]] == pair[1], pairs))


def likelihoods(model: Any, continuations: Sequence[Continuation]) -> Iterator[tuple[int, Likelihood]]:
    """Each with its number, in the order in which they are computed."""
    longest = max((len(x.tokens) - 1 for x in continuations), default=0)
    config: Any = model.config
    if not isinstance(model, Decoder) or config.rope().is_stretched(longest):
        yield from ((number, _alone(model, x)) for number, x in enumerate(continuations))
        return
    blocks = CachedBlocks(model)
    score = bind(_score_slots, (model.norm, model.output))
    mesh = mesh_of(model.embed)
    rows = mesh.shape.get(ROWS_AXIS, 1) if mesh else 1
    trees = _trees(continuations)
    for batch in iter(lambda: list(itertools.islice(trees, rows)), []):
        yield from _score_trees(blocks, score, batch + [_Tree()] * (rows - len(batch))).items()


def _trees(continuations: Sequence[Continuation]) -> Iterator[_Tree]:
    tree = _Tree()
    for number in sorted(range(len(continuations)), key=lambda n: continuations[n].tokens[:-1]):
        if not tree.has_room_for(continuations[number]):
            yield tree
            tree = _Tree()
        tree.add(continuations[number], number)
    if tree.numbers:
        yield tree


def _score_trees(blocks: CachedBlocks, score: Any, trees: Sequence[_Tree]) -> dict[int, Likelihood]:
    length = max(len(tree.tokens) for tree in trees)
    size = max(bucket(length), PREFILL_CHUNK)
    tokens, depths, ends = np.zeros((3, len(trees), size), np.int32)
    ends[:] = np.arange(size) + 1  # A slot that is not used sees itself.
    for row, tree in enumerate(trees):
        used = row, slice(len(tree.tokens))
        tokens[used], depths[used], ends[used] = tree.tokens, tree.depths, tree.ends

    no_padding = jax.device_put(np.zeros(len(trees), np.int32))
    started = []
    blocks.clear()
    for start in range(0, length, PREFILL_CHUNK):
        blocks.make_room(start + PREFILL_CHUNK)
        so_far: Any = depths[:, : blocks.capacity], ends[:, : blocks.capacity]
        hidden = blocks.extend(tokens[:, start : start + PREFILL_CHUNK], start, 1, no_padding, PrefixTree(*so_far))
        for slots, targets, numbers in _scored_in_chunk(trees, start):
            started.append((numbers, score(hidden, slots, targets)))

    totals = {number: Likelihood(0.0, True) for tree in trees for number in tree.numbers}
    for numbers, scores in jax.device_get(started):
        for number, log_prob, is_greedy in zip(*(x[numbers >= 0].tolist() for x in (numbers, *scores)), strict=True):
            totals[number] = Likelihood(totals[number].log_prob + log_prob, totals[number].is_greedy and is_greedy)
    return totals


def _scored_in_chunk(trees: Sequence[_Tree], start: int) -> Iterator[Int[np.ndarray, "3 batch scored"]]:
    """Their slots in that chunk, their tokens and their continuations' numbers, filled up with the number -1."""
    rows = [[(slot - start, *x) for slot, *x in tree.scored if 0 <= slot - start < PREFILL_CHUNK] for tree in trees]
    for first in range(0, max(map(len, rows)), _SCORED_AT_ONCE):
        parts = [row[first : first + _SCORED_AT_ONCE] for row in rows]
        filled = [part + [(0, 0, -1)] * (_SCORED_AT_ONCE - len(part)) for part in parts]
        yield np.array(filled, np.int32).transpose(2, 0, 1)


def _score_slots(
    modules: tuple[RMSNorm, Head | Embedding],
    hidden: Hidden,
    slots: Int[Array, "batch scored"],
    targets: Int[Array, "batch scored"],
) -> Scores:
    norm, head = modules
    return _scores(logits(norm(jnp.take_along_axis(hidden, slots[..., None], axis=1)), head.vectors), targets)


def _scores(all_logits: Logits, targets: Int[Array, "batch seq"]) -> Scores:
    own = jnp.take_along_axis(all_logits, targets[..., None], axis=-1)[..., 0]
    return own - jax.nn.logsumexp(all_logits, axis=-1), all_logits.argmax(-1) == targets


def _alone(model: Any, continuation: Continuation) -> Likelihood:
    """For a model with no cache, or whose RoPE depends on the length. Padding would change the latter's."""
    tokens, count = continuation
    length = len(tokens) - 1
    limit = model.config.max_positions() or bucket(length)
    padded = np.pad(np.array([tokens], np.int32), [(0, 0), (0, max(min(bucket(length), limit) - length, 0))])
    log_probs, is_greedy = (
        np.asarray(x)[0, length - count : length] for x in _score_all(model, jax.device_put(padded))
    )
    return Likelihood(float(log_probs.sum(dtype=np.float64)), bool(is_greedy.all()))


@nnx.jit
def _score_all(model: Any, tokens: Int[Array, "batch seq_and_last_target"]) -> Scores:
    return _scores(model(tokens[:, :-1]).astype(jnp.float32), tokens[:, 1:])
