"""Tokens to vectors, and vectors to logits and their loss. Each device may hold one shard of the vocabulary."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxmuon.models.axes import MeshAxes
from jaxmuon.models.batch import LossWeights, Tokens
from jaxmuon.models.layers.factory import Hidden, WeightFactory
from jaxmuon.models.ops.cross_entropy import Losses, cross_entropy, log_probabilities
from jaxmuon.models.weights import is_in_stack

Logits = Float[Array, "batch seq vocab"]
Vectors = Float[Array, "vocab hidden"]

_OR_ZEROS: dict[str, Any] = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}


class Embedding(nnx.Module):
    """Token vectors, which are also the head of a tied model."""

    def __init__(self, vocab: int, hidden: int, pad_token_id: int | None, is_head: bool, make: WeightFactory) -> None:
        sharding = PartitionSpec(make.axes.tensor)
        self.embedding = make.param(vocab, hidden, sharding=sharding, rule="adamw", in_place=not is_head)
        self.vocab = vocab
        self.pad_token_id = pad_token_id
        self.axes = make.axes

    @property
    def vectors(self) -> Vectors:
        return self.embedding[...]

    def __call__(self, tokens: Tokens) -> Hidden:
        table = self.embedding.get_value()
        if is_in_stack(table):
            dtype = table.stack.dtype
            rows = _local(tokens, table.stack.shape[-2], self.axes)
            found, table.sink = _look_up_in_stack(table.stack, table.sink, table.slot, rows)
        else:
            dtype = table.dtype
            wide = table.astype(jnp.float32)  # The gradient of a common token is a long sum.
            found = wide.at[_local(tokens, len(table), self.axes)].get(**_OR_ZEROS)
        found = jnp.where(((tokens >= 0) & (tokens < self.vocab))[..., None], found, jnp.nan)
        if self.pad_token_id is not None:  # As in transformers, looking up the padding token does not train its row.
            is_padding = tokens == self.pad_token_id % self.vocab
            found = jnp.where(is_padding[..., None], jax.lax.stop_gradient(found), found)
        return self.axes.reduce_scatter(found.astype(dtype))


class Head(nnx.Module):
    """The output vectors of a model that does not tie them to its embedding."""

    def __init__(self, hidden: int, vocab: int, make: WeightFactory) -> None:
        self.kernel = make.param(hidden, vocab, sharding=PartitionSpec(None, make.axes.tensor), rule="adamw")
        self.axes = make.axes

    @property
    def vectors(self) -> Vectors:
        return self.kernel[...].T


def logits(x: Hidden, vectors: Vectors) -> Logits:
    return jnp.einsum("...d,vd->...v", x, vectors, preferred_element_type=jnp.float32)


def token_loss(
    head: Head | Embedding, x: Hidden, targets: Tokens, weights: LossWeights, z_weight: float = 0.0
) -> Losses:
    """The sums of the targets' losses, each times its weight."""
    axes = head.axes
    vectors = head.vectors
    rows = jax.lax.collapse(axes.all_gather(x), 0, 2)
    places = _local(targets, len(vectors), axes)
    return cross_entropy(rows, vectors, places.ravel(), weights.ravel(), axes.tensor, z_weight)


def token_log_probs(head: Head | Embedding, x: Hidden, targets: Tokens) -> LossWeights:
    """They have no gradient."""
    axes = head.axes
    rows = jax.lax.collapse(axes.all_gather(x), 0, 2)
    places = _local(targets, len(head.vectors), axes)
    return log_probabilities(rows, head.vectors, places.ravel(), axes.tensor).reshape(targets.shape)


def _local(tokens: Tokens, count: int, axes: MeshAxes) -> Tokens:
    """Each token's place among this device's `count` vectors, out of range if another device has it."""
    return tokens.astype(jnp.int32) - count * jax.lax.axis_index(axes.tensor)


@jax.custom_vjp
def _look_up_in_stack(stack: Array, sink: Array | None, slot: Int[Array, ""], rows: Tokens) -> tuple[Array, Any]:
    """The vectors in float32, and the sink passed on. The backward pass touches only their rows of the gradient."""
    return _by_slot(stack).at[slot, rows].get(**_OR_ZEROS).astype(jnp.float32), sink


def _add_to_rows(place: tuple[Array, Tokens], cotangents: tuple[Array, Array | None]) -> tuple[Any, ...]:
    d_found, total = cotangents
    if total is not None:
        total = _by_slot(total).at[place].add(d_found, mode="drop", wrap_negative_indices=False).reshape(total.shape)
    return None, total, None, None


_look_up_in_stack.defvjp(lambda *arguments: (_look_up_in_stack(*arguments), arguments[2:]), _add_to_rows)


def _by_slot(stack: Array) -> Float[Array, "slots vocab hidden"]:
    return stack.reshape(-1, *stack.shape[-2:])
