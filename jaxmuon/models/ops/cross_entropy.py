"""The cross-entropy of a linear head in three products: the logits, and the gradients of its input and its weights.

The result is a scalar, so its gradients are known up to a factor as soon as the logits are. The forward pass therefore
computes them too, a block of tokens at a time, and logits are neither saved nor computed again.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.recompute import PRODUCT, named
from jaxmuon.models.ops.varying import vary, varying_axes

Rows = Float[Array, "tokens hidden"]
Vectors = Float[Array, "vocab hidden"]
Targets = Int[Array, " tokens"]
Weights = Float[Array, " tokens"]
Loss = Float[Array, ""]
Normalizer = tuple[Float[Array, "*tokens"], Float[Array, "*tokens"]]
"""The largest of some logits, and the sum of their exponentials once that is taken from them."""

_FEWEST_TOKENS = 256  # In a block.


class Losses(NamedTuple):
    """Only the `total` has a gradient. `z` is the squared log of the softmax's normaliser."""

    total: Loss
    cross_entropy: Loss
    z: Loss


@jax.named_scope("cross-entropy")
def cross_entropy(
    x: Rows,
    vectors: Vectors,
    targets: Targets,
    weights: Weights,
    vocab_axes: tuple[str, ...] = (),
    z_weight: float = 0.0,
) -> Losses:
    """The weighted sums of the tokens' losses, in float32. The weights get no gradient.

    Devices along `vocab_axes` each hold one run of the vocabulary, and `targets` count from the start of this one's.
    """
    varying = varying_axes((x, vectors, targets, weights))
    x, vectors, targets = vary((x, vectors, targets), varying)
    weights = vary(jax.lax.stop_gradient(weights), varying - set(vocab_axes))
    losses: Any = _losses(vocab_axes, z_weight, x, vectors, targets, weights)
    total, *terms = losses
    return Losses(total, *jax.lax.stop_gradient(terms))


@jax.named_scope("log-probabilities")
def log_probabilities(x: Rows, vectors: Vectors, targets: Targets, vocab_axes: tuple[str, ...] = ()) -> Weights:
    """Of each target, in float32, with no gradient. The arguments are those of `cross_entropy`."""
    x, vectors, targets = vary(jax.lax.stop_gradient((x, vectors, targets)), varying_axes((x, vectors, targets)))

    def of_block(block: tuple[Rows, Targets]) -> Weights:
        rows, targets = block
        logits = jnp.einsum("td,vd->tv", rows, vectors, preferred_element_type=jnp.float32)
        (cross_entropy, _), _ = _softmax_loss(logits, targets, vocab_axes, z_weight=0)
        return -cross_entropy

    return jax.lax.map(of_block, _in_blocks(x, targets)).ravel()[: len(x)]


def _in_blocks(x: Rows, *others: Array) -> Any:
    """Each array with a leading axis of blocks, padded with zeros."""
    # With as many tokens as the width, a block's logits are as large as the head's gradient, which each block rewrites.
    count = math.ceil(len(x) / max(x.shape[1], _FEWEST_TOKENS))
    size = math.ceil(len(x) / count)

    def cut(array: Array) -> Array:
        padding = [(0, count * size - len(x))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, size, *array.shape[1:])

    return tuple(map(cut, (x, *others)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _losses(
    axes: tuple[str, ...], z_weight: float, x: Rows, vectors: Vectors, targets: Targets, weights: Weights
) -> Losses:
    return _forward(axes, z_weight, x, vectors, targets, weights)[0]  # The compiler drops the gradients.


def _forward(
    axes: tuple[str, ...], z_weight: float, x: Rows, vectors: Vectors, targets: Targets, weights: Weights
) -> tuple[Losses, tuple[Rows, Vectors]]:
    def add_block(d_vectors: Vectors, block: tuple[Rows, Targets, Weights]) -> tuple[Vectors, tuple[Array, Rows]]:
        rows, targets, weights = block
        logits = jnp.einsum("td,vd->tv", rows, vectors, preferred_element_type=jnp.float32)
        terms, d_logits = _softmax_loss(logits, targets, axes, z_weight)
        d_logits = (weights[:, None] * d_logits).astype(vectors.dtype)
        d_vectors += jnp.einsum("tv,td->vd", d_logits, rows, preferred_element_type=jnp.float32)
        return d_vectors, (jnp.sum(weights * terms, axis=1), (d_logits @ vectors).astype(x.dtype))

    blocks = _in_blocks(x, targets, weights)
    d_vectors, (terms, d_rows) = jax.lax.scan(add_block, jnp.zeros_like(vectors, jnp.float32), blocks)
    gradients = jax.lax.collapse(d_rows, 0, 2)[: len(x)], d_vectors.astype(vectors.dtype)
    cross_entropy, z = terms.sum(0)
    return Losses(cross_entropy + z_weight * z, cross_entropy, z), named(PRODUCT, gradients)


def _backward(axes: tuple[str, ...], z_weight: float, gradients: tuple[Rows, Vectors], d: Losses) -> tuple[Any, ...]:
    return *((d.total * gradient).astype(gradient.dtype) for gradient in gradients), None, None


_losses.defvjp(_forward, _backward)


def _softmax_loss(
    logits: Float[Array, "tokens vocab"], targets: Targets, axes: tuple[str, ...], z_weight: float
) -> tuple[Float[Array, "2 tokens"], Float[Array, "tokens vocab"]]:
    """Each token's cross-entropy and z-loss, and the gradient of their weighted sum."""
    own_largest, own_total = jax.lax.platform_dependent(logits, cuda=_in_one_pass, default=_in_two_passes)
    largest = jax.lax.pmax(own_largest, axes) if axes else own_largest
    own = logits.at[jnp.arange(len(logits)), targets].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    total, target = jax.lax.psum((own_total * jnp.exp(own_largest - largest), own), axes)
    log_total = jnp.log(total)
    log_normalizer = largest + log_total
    # A second exponential, in place of a division of the first, which would have to be stored in between.
    d_logits = jnp.exp(logits - log_normalizer[:, None])
    if z_weight:
        d_logits *= 1 + 2 * z_weight * log_normalizer[:, None]
    d_logits -= targets[:, None] == jnp.arange(logits.shape[1])
    return jnp.stack([log_total + (largest - target), log_normalizer**2]), d_logits


def _in_two_passes(logits: Float[Array, "tokens vocab"]) -> Normalizer:
    largest = logits.max(-1)
    return largest, jnp.exp(logits - largest[:, None]).sum(-1)


def _in_one_pass(logits: Float[Array, "tokens vocab"]) -> Normalizer:
    """The online softmax (arXiv 1805.02867). A GPU takes a second exponential sooner than it reads a logit again."""

    def merge(left: Normalizer, right: Normalizer) -> Normalizer:
        largest = jnp.maximum(left[0], right[0])
        return largest, left[1] * jnp.exp(left[0] - largest) + right[1] * jnp.exp(right[0] - largest)

    nothing = vary((jnp.finfo(logits.dtype).min, jnp.zeros((), logits.dtype)), varying_axes(logits))
    return jax.lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, [1])
