"""Causal attention a block of queries at a time, so that its memory grows with the sequence and not with the square."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxmuon.models.ops.blocks import map_blocks
from jaxmuon.models.ops.groups import Group
from jaxmuon.models.ops.stripes import own_stripe

Mask = Bool[Array, "#batch _query key"]
Heads = Float[Array, "batch seq heads dim"]
Keys = Float[Array, "batch key groups dim"]
Values = Float[Array, "batch key groups value_dim"]
Mixed = Float[Array, "batch seq heads value_dim"]
Pairs = Float[Array, "batch heads seq key"]
MaxLogits = Float[Array, "batch seq heads"]
"""The largest scaled logit among the keys that a query reads, or a bound on it. It has no gradient."""

QUERY_BLOCK = 256
_MOST_PAIRS = 2**23  # Of a block of queries and all keys. In float32, 64 heads of so many take 2 GiB.
# A band of queries leaves out the keys after its end. Four do 62.5% of the square's work, and each is compiled apart.
_BANDS = 4
BAND_UNIT = 64


class Documents(NamedTuple):
    """Where the tokens of packed sequences lie. A token sees those of its own segment, up to its own position.

    A segment is one run of tokens, along which positions rise. Kernels rely on it. A negative id marks padding, which
    no loss may count.
    """

    positions: Int[Array, "batch seq"]
    segment_ids: Int[Array, "batch seq"]

    @property
    def is_real(self) -> Bool[Array, "batch seq"]:
        return self.segment_ids >= 0


def visible_keys(documents: Documents | None, length: int, window: int | None = None) -> Mask:
    """For a whole sequence at once."""
    is_earlier = jnp.tri(length, dtype=bool)[None]
    if window:
        is_earlier &= ~jnp.tri(length, k=-window, dtype=bool)[None]
    if documents is None:
        return is_earlier
    return is_earlier & (documents.segment_ids[:, :, None] == documents.segment_ids[:, None])


def map_queries(
    fn: Callable[[PyTree, PyTree, Mask], PyTree],
    queries: PyTree,
    keys: PyTree,
    documents: Documents | None,
    window: int | None = None,
    context: Group | None = None,
) -> PyTree:
    """`fn(queries, keys, visible)`, for a function that treats each query alone. Axis 1 is the sequence.

    A query sees at most a sliding `window` of keys, its own included. With a `context`, the queries are this device's
    stripe, and the keys and documents are whole.
    """
    length = jax.tree.leaves(queries)[0].shape[1]
    stride = context.size if context else 1
    key_count = length * stride
    width = BAND_UNIT * math.ceil(length / (BAND_UNIT * _BANDS))
    block = min(QUERY_BLOCK, math.ceil(_MOST_PAIRS / key_count))
    if documents is None:
        documents = Documents(jnp.arange(key_count)[None], jnp.zeros((1, key_count), int))
    own_documents = own_stripe(documents, context)

    def run_block(query_side: tuple[Documents, PyTree], key_side: tuple[Documents, PyTree]) -> PyTree:
        (here, queries) = query_side
        (there, keys) = key_side
        is_earlier = there.positions[:, None] <= here.positions[..., None]
        if window:
            is_earlier &= there.positions[:, None] > here.positions[..., None] - window
        return fn(queries, keys, is_earlier & (there.segment_ids[:, None] == here.segment_ids[..., None]))

    # `map_blocks` recomputes only where it loops, and a band of one block must not be saved either.
    run = jax.checkpoint(run_block) if width <= block < length else run_block

    def run_band(start: int) -> PyTree:
        query_side = jax.tree.map(lambda x: x[:, start : start + width], (own_documents, queries))
        first_key = max(start * stride - window, 0) if window else 0
        key_side = jax.tree.map(lambda x: x[:, first_key : (start + width) * stride], (documents, keys))
        return map_blocks(run, query_side, key_side, block)

    return jax.tree.map(lambda *bands: jnp.concatenate(bands, axis=1), *map(run_band, range(0, length, width)))


def attend(queries: Heads, keys: Keys, values: Values, mask: Mask, scale: float) -> tuple[Mixed, Pairs, Pairs]:
    """Returns the mixed values, and in float32 the weights and the logits, which are -inf where masked.

    A run of query heads may share each key and value head.
    """
    (batch, length, heads, _) = queries.shape
    groups = keys.shape[2]
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    logits = wide_einsum("bgtd,bgsd->bgts", queries.reshape(batch, groups, -1, keys.shape[-1]), keys)
    logits = scale * logits.reshape(batch, heads, length, -1)
    logits += jnp.where(mask[:, None], 0, -jnp.inf)  # A sum leaves no mask to save.
    weights = _softmax(logits)
    mixed = weights.astype(values.dtype).reshape(batch, groups, -1, values.shape[2]) @ values
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2), weights, logits


def peaks_of(logits: Pairs, reduce: Callable[..., Array] = jnp.max) -> MaxLogits:
    return reduce(jax.lax.stop_gradient(logits), axis=-1).swapaxes(1, 2)


def wide_einsum(subscripts: str, left: Array, right: Array) -> Array:
    """A float32 product whose gradients are products in the operands' dtype. JAX would widen the operands for those."""
    wide = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)

    def tangent(operands: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        _, narrow = jax.jvp(functools.partial(jnp.einsum, subscripts), operands, tangents)
        return wide(*operands), narrow.astype(jnp.float32)

    product = jax.custom_jvp(lambda left, right: wide(left, right))
    product.defjvp(tangent)
    return product(left, right)


@jax.custom_jvp
def _softmax(logits: Float[Array, "*rows key"]) -> Float[Array, "*rows key"]:
    """Its gradient needs only its result, which is saved anyway. JAX's would save the exponentials too."""
    return jax.nn.softmax(logits)


_softmax.defjvps(lambda tangent, weights, _: weights * (tangent - jnp.sum(weights * tangent, -1, keepdims=True)))
