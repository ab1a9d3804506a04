"""Tokens to vectors, and vectors to logits and their loss. Each device may hold one run of the vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmuon.models.axes import Axes
from jaxmuon.models.blocks import map_blocks
from jaxmuon.models.parts import Hidden, Init

Logits = Float[Array, "batch seq vocab"]
Tokens = Int[Array, "batch seq"]
Vectors = Float[Array, "vocab hidden"]

_LOSS_BLOCKS = 8
_FEWEST_VECTORS = 1024  # In a block. Its logits are then no larger than a layer's own activations.


class Embedding(nnx.Module):
    """Token vectors, which are also the head of a tied model."""

    def __init__(self, vocab: int, hidden: int, pad_token_id: int | None, init: Init, axes: Axes) -> None:
        self.embedding = init(vocab, hidden)
        self.vocab, self.pad_token_id, self.axes = vocab, pad_token_id, axes

    @property
    def vectors(self) -> Vectors:
        return self.embedding[...]

    def __call__(self, tokens: Tokens) -> Hidden:
        wide = self.vectors.astype(jnp.float32)  # The gradient of a common token is a long sum.
        found = wide.at[_local(tokens, wide, self.axes)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        found = jnp.where(((tokens >= 0) & (tokens < self.vocab))[..., None], found, jnp.nan)
        if self.pad_token_id is not None:  # As in transformers, looking up the padding token does not train its row.
            found = jnp.where(
                (tokens == self.pad_token_id % self.vocab)[..., None], jax.lax.stop_gradient(found), found
            )
        return self.axes.scatter(found.astype(self.vectors.dtype))


class Head(nnx.Module):
    def __init__(self, hidden: int, vocab: int, init: Init, axes: Axes) -> None:
        self.kernel = init(hidden, vocab)
        self.axes = axes

    @property
    def vectors(self) -> Vectors:
        return self.kernel[...].T


def logits(x: Hidden, vectors: Vectors) -> Logits:
    return jnp.einsum("...d,vd->...v", x, vectors, preferred_element_type=jnp.float32)


@jax.named_scope("loss")
def cross_entropy(head: Head | Embedding, x: Hidden, targets: Tokens) -> Float[Array, "batch seq"]:
    """The loss of each target. The logits exist for one block of the vocabulary at a time.

    Blocks of tokens would each make a gradient as large as the head.
    """
    axes, vectors = head.axes, head.vectors
    places = _local(targets, vectors, axes)

    def score_block(rows: tuple[Array, Array], x: Hidden) -> tuple[Array, Array]:
        (numbers,), (block,) = rows
        scores = logits(x, block)
        total = jax.nn.logsumexp(scores + jnp.where(numbers > 0, 0, -jnp.inf), axis=-1)
        target = jnp.sum(scores * (places[..., None] + 1 == numbers), axis=-1)
        return total[None, None], target[None, None]

    rows = jnp.arange(1, len(vectors) + 1)[None], vectors[None]  # Padding gets the number 0.
    size = max(-(-len(vectors) // _LOSS_BLOCKS), _FEWEST_VECTORS)
    (totals,), (found,) = map_blocks(score_block, rows, axes.gather(x), size)
    largest = jax.lax.stop_gradient(totals).max(0)
    largest = jax.lax.pmax(largest, axes.tensor) if axes.tensor else largest
    total, target = jax.lax.psum((jnp.exp(totals - largest).sum(0), found.sum(0)), axes.tensor)
    return jnp.log(total) + (largest - target)


def _local(tokens: Tokens, vectors: Vectors, axes: Axes) -> Tokens:
    """Each token's place among this device's vectors, out of range if another device has it."""
    return tokens.astype(jnp.int32) - len(vectors) * jax.lax.axis_index(axes.tensor)
