"""The next token's logits from a built-in decoder, through a key-value cache.

A group of a few blocks is one program, which like groups share. So compiling takes no longer for a deep model, and it
is cheap to let the cache grow with the text. Lengths are rounded up to powers of two, so that few programs are needed.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from jaxmuon.models.batch import Tokens
from jaxmuon.models.decoder.model import Block, Decoder
from jaxmuon.models.generation.sampling import NextLogits
from jaxmuon.models.layers.cache import Arrays, LayerCache, PrefixTree, with_capacity
from jaxmuon.models.layers.factory import Hidden
from jaxmuon.models.layers.norm import RMSNorm
from jaxmuon.models.layers.vocabulary import Embedding, Head, logits
from jaxmuon.models.ops.attention.key_selection import TopKIndices

Sequences = Int[np.ndarray, "batch length"]
Position = Int[Array, ""]

SHORTEST_BUCKET = 16
PREFILL_CHUNK = 256  # A longer prompt goes in by chunks, which bounds the memory of its attention logits.
SMALLEST_CACHE = 256
LARGEST_GROUP = 8  # Each program costs a call for every token, and each block in it costs time to compile.


ROWS_AXIS = "rows"
"""If the mesh on which the weights lie has an axis of this name, it splits the batch."""


class CachedBlocks:
    """A decoder's embedding and blocks, and what they keep of the tokens so far. Blocks may lie on other devices."""

    def __init__(self, model: Decoder) -> None:
        self._embed = bind(_embed, model.embed)
        self._blocks = _equal_groups(list(model.layers))
        self._groups = [bind(_run_blocks, blocks, donate="caches", static="capacity") for blocks in self._blocks]
        self.clear()

    def clear(self) -> None:
        self.capacity = 0
        self._caches: list[list[Arrays]] = [[{} for _ in blocks] for blocks in self._blocks]

    def make_room(self, length: int) -> None:
        if length > self.capacity:
            self.capacity = max(bucket(length), SMALLEST_CACHE)
            for group, caches in enumerate(self._caches):  # One at a time, so that no two whole caches exist.
                self._caches[group] = [with_capacity(arrays, self.capacity) for arrays in caches]

    def extend(
        self,
        tokens: Int[np.ndarray, "batch new"],
        start: int,
        length: int,
        padding: Int[Array, " batch"],
        tree: PrefixTree | None = None,
    ) -> Hidden:
        """The arguments are as in `LayerCache`."""
        x = self._embed(tokens)
        selected = None
        place = jax.device_put((np.int32(start), np.int32(length), padding, tree))
        for group, run in enumerate(self._groups):
            x, selected, self._caches[group] = run((x, selected), self._caches[group], *place, self.capacity)
        return x


class CachedDecoder:
    """Maps sequences to the logits of their next tokens. Each call's sequences are the last's and one token more.

    Each row begins with so many places of `padding`.
    """

    def __init__(self, model: Decoder, padding: Int[np.ndarray, " batch"]) -> None:
        self._padding = jax.device_put(padding.astype(np.int32))
        config: Any = model.config
        self._rope = config.rope()
        self.vocab_size = model.embed.vocab
        self._blocks = CachedBlocks(model)
        self._score = bind(_score, (model.norm, model.output))
        self._cached = 0

    def __call__(self, sequences: Sequences) -> NextLogits:
        length = sequences.shape[1]
        self._blocks.make_room(length)
        first = 0 if self._rope.is_stretched(length) else self._cached
        chunk = 1 if length - first == 1 else min(bucket(length - first), PREFILL_CHUNK)
        # No real token sees the padding, and later ones overwrite it.
        padded = np.pad(sequences[:, first:], [(0, 0), (0, (first - length) % chunk)])
        *earlier, last = range(0, padded.shape[1], chunk)
        for offset in earlier:
            self._blocks.extend(padded[:, offset : offset + chunk], first + offset, length, self._padding)
        hidden = self._blocks.extend(padded[:, last:], first + last, length, self._padding)
        self._cached = length
        return self._score(hidden, length - 1 - first - last)


def bucket(length: int) -> int:
    """The next power of two."""
    return max(1 << (length - 1).bit_length(), SHORTEST_BUCKET)


def mesh_of(modules: Any) -> Any:
    """That of their weights, or None if those are on one device and no mesh."""
    return getattr(getattr(jax.tree.leaves(modules)[0], "sharding", None), "mesh", None)


def _equal_groups(blocks: list[Block]) -> list[list[Block]]:
    groups = []
    for _, neighbours in itertools.groupby(blocks, mesh_of):
        stage = list(neighbours)
        size = max(size for size in range(1, LARGEST_GROUP + 1) if len(stage) % size == 0)
        groups += [stage[first : first + size] for first in range(0, len(stage), size)]
    return groups


def _embed(embed: Embedding, tokens: Tokens) -> Hidden:
    return embed(tokens)


def _run_blocks(
    blocks: list[Block],
    inputs: tuple[Hidden, TopKIndices | None],
    caches: list[Arrays],
    start: Position,
    length: Position,
    padding: Int[Array, " batch"],
    tree: PrefixTree | None,
    capacity: int,
) -> tuple[Hidden, TopKIndices | None, list[Arrays]]:
    x, selected = inputs
    slots = start + jnp.arange(x.shape[1])
    extended = []
    for block, arrays in zip(blocks, caches, strict=True):
        cache = LayerCache(arrays, capacity, slots, length, padding, tree)
        x, _, _, selected = block(x, selected=selected, cache=cache)
        extended.append(cache.arrays)
    return x, selected, extended


def _score(modules: tuple[RMSNorm, Head | Embedding], x: Hidden, last: Position) -> NextLogits:
    norm, head = modules
    return logits(norm(jax.lax.dynamic_slice_in_dim(x, last, 1, axis=1)), head.vectors)[:, 0]


def bind(fn: Callable[..., Any], modules: Any, **options: str) -> Callable[..., Any]:
    """`fn(modules, ...)`, compiled. Flax flattens modules in Python, so that is done once and not for every token.

    The first argument has rows, and is moved to the modules' devices.
    """
    weights, structure = jax.tree.flatten(modules)
    compiled = functools.partial(_compiled(fn, structure, **options), weights)
    mesh = mesh_of(weights)
    if mesh is None:
        return compiled

    def on_mesh(rows: Any, *arguments: Any) -> Any:
        is_split = ROWS_AXIS in mesh.shape and len(jax.tree.leaves(rows)[0]) % mesh.shape[ROWS_AXIS] == 0
        return compiled(
            jax.device_put(rows, NamedSharding(mesh, PartitionSpec(ROWS_AXIS if is_split else None))), *arguments
        )

    return on_mesh


@functools.lru_cache(maxsize=128)
def _compiled(fn: Callable[..., Any], structure: Any, donate: Any = (), static: Any = ()) -> Callable[..., Any]:
    @functools.wraps(fn)
    def from_weights(weights: list[Array], *arguments: Any) -> Any:
        return fn(structure.unflatten(weights), *arguments)

    return jax.jit(from_weights, donate_argnames=donate, static_argnames=static)
