"""DeepSeek sparse attention (arXiv 2512.02556): latent attention over the keys that an indexer selects.

Keys are selected once, without a gradient. The reference then masks the others. The gathered form reads only the
selected ones, so that nothing after the selection grows with the square of the sequence. Where the selection
is a fair share of the keys, it is faster to give cuDNN all of them, and the selection as its mask.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmuon.models.ops.attention import attention_cudnn
from jaxmuon.models.ops.attention.causal import (
    Documents,
    Heads,
    Keys,
    Mask,
    MaxLogits,
    Mixed,
    Values,
    attend,
    map_queries,
    peaks_of,
    visible_keys,
)
from jaxmuon.models.ops.attention.dense import TOLERANCE, cudnn_takes, sample_documents
from jaxmuon.models.ops.attention.index_scores import (
    IndexerProjections,
    Scores,
    fits_mosaic,
    fits_square,
    index_scores,
    sample_index,
    score_keys,
)
from jaxmuon.models.ops.attention.key_selection import NO_KEY, Losses, TopKIndices, indexer_loss, select_keys
from jaxmuon.models.ops.blocks import map_blocks
from jaxmuon.models.ops.groups import Group
from jaxmuon.models.ops.kernels import NVIDIA, Architecture, Kernel, Op, normal_like
from jaxmuon.models.ops.recompute import NARROW, PRODUCT, named
from jaxmuon.models.ops.varying import vary, varying_axes

Latents = Float[Array, "batch key latent"]
"""Each token's latent, followed by the one rotary key that serves all heads."""
Absorbed = Float[Array, "batch query heads latent"]
UpProjection = Float[Array, "rank heads up"]
"""From a latent to each head's key, less its rotary part, followed by its value."""

_MOST_MASKED = 32  # Keys for each selected one. Beyond about that, gathering has the shorter modelled time.


def masked_attention(
    queries: Heads,
    keys: Keys,
    values: Values,
    index: IndexerProjections | None,
    selected: TopKIndices | None,
    documents: Documents | None,
    *,
    scale: float,
    head_axes: tuple[str, ...],
    context: Group | None = None,
    with_peaks: bool = False,
) -> tuple[Mixed, Losses | None, MaxLogits | None]:
    """Returns the mixed values and, given `index`, the indexer's loss. Devices along `head_axes` split the heads.

    With a `context`, the queries are this device's stripe, and all on the keys' side is whole.
    """

    def attend_block(query_side: tuple[Any, ...], key_side: tuple[Any, ...], visible: Mask) -> tuple[Any, ...]:
        (queries, selected, index_queries, index_weights) = query_side
        (keys, values, index_keys) = key_side
        mask = visible if selected is None else as_mask(selected, keys.shape[1])
        mixed, weights, logits = attend(queries, keys, values, mask, scale)
        peaks = peaks_of(logits) if with_peaks else None
        if index is None:
            return mixed, None, peaks
        scores = score_keys("bsd", index_queries, index_weights, index_keys, head_axes)
        return mixed, indexer_loss(scores, jax.lax.pmean(weights.mean(1), head_axes), mask), peaks

    index_queries, index_weights, index_keys = index or (None, None, None)
    query_side = (queries, selected, index_queries, index_weights)
    key_side = (keys, values, index_keys)
    return named(PRODUCT, map_queries(attend_block, query_side, key_side, documents, context=context))


def expand_latents(latents: Latents, up: UpProjection, key_size: int) -> tuple[Keys, Values]:
    """Each head's keys and values."""
    latent, rotary = jnp.split(latents, [len(up)], axis=-1)
    plain, values = jnp.split(jnp.tensordot(latent, up, 1), [key_size - rotary.shape[-1]], axis=-1)
    return jnp.concatenate([plain, jnp.repeat(rotary[:, :, None], plain.shape[2], axis=2)], axis=-1), values


def _reference(
    queries: Heads,
    latents: Latents,
    up: UpProjection,
    index: IndexerProjections | None,
    selected: TopKIndices | None,
    documents: Documents | None,
    *,
    scale: float,
    head_axes: tuple[str, ...],
    context: Group | None = None,
    with_peaks: bool = False,
) -> tuple[Mixed, Losses | None, MaxLogits | None]:
    options = {"scale": scale, "head_axes": head_axes, "context": context, "with_peaks": with_peaks}
    if context is None:
        keys, values = expand_latents(latents, up, queries.shape[-1])
        return masked_attention(queries, keys, values, index, selected, documents, **options)
    # Each device would expand the whole sequence, which for GLM-5 is 57 times the size of its latents.
    into_latent, out_of_latent = absorb(up, queries.shape[-1], latents.shape[-1])
    absorbed = jnp.einsum("bthd,hdr->bthr", queries, into_latent)
    one_head = latents[:, :, None]
    mixed, losses, peaks = masked_attention(absorbed, one_head, one_head, index, selected, documents, **options)
    return jnp.einsum("bthr,hrd->bthd", mixed, out_of_latent), losses, peaks


def _gathered(
    pairs: int,
    queries: Heads,
    latents: Latents,
    up: UpProjection,
    index: IndexerProjections | None,
    selected: TopKIndices,
    documents: Documents | None,
    *,
    scale: float,
    head_axes: tuple[str, ...],
    context: Group | None = None,
    with_peaks: bool = False,
) -> tuple[Mixed, Losses | None, MaxLogits | None]:
    """All heads read the same latents, so a query gathers them once. It works on `pairs` (query, key) at a time."""
    block = max(pairs // (len(selected) * selected.shape[-1]), 1)

    def attend_block(rows: tuple[Array, TopKIndices], table: Latents) -> tuple[Array, Array, Array | None]:
        results: Any = _attend_selected(scale, *vary((*rows, table), varying_axes((rows, table))))
        mixed, *statistics = results
        weights, peaks = jax.lax.stop_gradient(statistics)
        return mixed, jax.lax.pmean(weights, head_axes), peaks if with_peaks else None

    @jax.checkpoint  # The gathered keys are too large to save.
    def block_loss(rows: tuple[Array, ...], table: Array) -> Losses:
        queries, weights, selected, attention = rows
        scores = score_keys("btsd", queries, weights, _gather(table, selected).astype(queries.dtype), head_axes)
        return indexer_loss(scores, attention, selected != NO_KEY)

    into_latent, out_of_latent = absorb(up, queries.shape[-1], latents.shape[-1])
    absorbed = named(PRODUCT, jnp.einsum("bthd,hdr->bthr", queries, into_latent))
    # The tables are float32, since the gradient of a key is a long sum.
    mixed, attention, peaks = named(
        PRODUCT, map_blocks(attend_block, (absorbed, selected), latents.astype(jnp.float32), block)
    )
    losses = None
    if index is not None:
        rows = index.queries, index.weights, selected, attention
        losses = map_blocks(block_loss, rows, index.keys.astype(jnp.float32), block)
    return named(PRODUCT, jnp.einsum("bthr,hrd->bthd", mixed, out_of_latent)), losses, peaks


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_selected(
    scale: float, queries: Absorbed, selected: TopKIndices, table: Latents
) -> tuple[Absorbed, Float[Array, "batch query count"], Array]:
    """The mixed latents, and without a gradient, the heads' mean weights and each head's largest logit."""
    latents, logits = _gather_and_score(scale, queries, selected, table)
    weights = jax.nn.softmax(logits)
    return jnp.einsum("bthk,btkr->bthr", weights.astype(queries.dtype), latents), weights.mean(2), logits.max(-1)


def _attend_backward(scale: float, arguments: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Any, ...]:
    (queries, selected, table) = arguments
    (d_mixed, *_) = cotangents
    # The barrier keeps the compiler from reusing the forward pass's gathered latents, which are too large to hold.
    selected, d_mixed = jax.lax.optimization_barrier((selected, d_mixed))
    latents, logits = _gather_and_score(scale, queries, selected, table)
    weights = jax.nn.softmax(logits)
    d_weights = jnp.einsum("bthr,btkr->bthk", d_mixed, latents, preferred_element_type=jnp.float32)
    d_logits = scale * weights * (d_weights - jnp.sum(weights * d_weights, axis=-1, keepdims=True))
    d_logits = d_logits.astype(queries.dtype)
    weights = weights.astype(queries.dtype)
    # A latent is both key and value. One product over twice the heads gives both gradients, already summed.
    factors = jnp.concatenate([d_logits, weights], axis=2), jnp.concatenate([queries, d_mixed], axis=2)
    d_latents = jnp.einsum("bthk,bthr->btkr", *factors).astype(table.dtype)
    (d_table,) = jax.linear_transpose(functools.partial(_gather, selected=selected), table)(d_latents)
    return jnp.einsum("bthk,btkr->bthr", d_logits, latents), None, d_table


_attend_selected.defvjp(lambda scale, *arguments: (_attend_selected(scale, *arguments), arguments), _attend_backward)


def _gather_and_score(scale: float, queries: Absorbed, selected: TopKIndices, table: Latents) -> tuple[Array, Array]:
    latents = _gather(table.astype(queries.dtype), selected)
    logits = scale * jnp.einsum("bthr,btkr->bthk", queries, latents, preferred_element_type=jnp.float32)
    return latents, jnp.where(selected[:, :, None] == NO_KEY, -jnp.inf, logits)


def _masked_in_cudnn(
    queries: Heads,
    latents: Latents,
    up: UpProjection,
    index: IndexerProjections | None,
    selected: TopKIndices | None,
    documents: Documents | None,
    *,
    scale: float,
    head_axes: tuple[str, ...],
    context: Group | None = None,
    with_peaks: bool = False,
) -> tuple[Mixed, Losses | None, MaxLogits | None]:
    """cuDNN keeps its weights to itself, so a kernel of ours works them out again from its logsumexp."""
    from jaxmuon.models.ops.attention import pairs_gpu  # Pallas takes a second to import.

    batch, length, heads, dim = queries.shape
    into_latent, out_of_latent = absorb(up, dim, latents.shape[-1])
    keys = jnp.einsum("bsr,hdr->bshd", latents, into_latent)
    values = jnp.einsum("bsr,hrd->bshd", latents, out_of_latent)
    visible = visible_keys(documents, length) if selected is None else as_mask(selected, length)
    visible = jnp.broadcast_to(visible, (batch, length, length))
    mixed, logsumexp = attention_cudnn.masked(queries, keys, values, visible, scale)

    queries, keys, logsumexp = jax.lax.stop_gradient((queries, keys, logsumexp))
    results = pairs_gpu.summed_weights(queries, keys, logsumexp, visible, scale)
    weights, peaks = vary(results, varying_axes(mixed))
    peaks = peaks if with_peaks else None
    if index is None:
        return mixed, None, peaks
    squares = index_scores(index), weights / (heads * jax.lax.axis_size(head_axes))
    if selected is None:
        scores, attention = jax.lax.psum(squares, head_axes)
        return mixed, indexer_loss(scores, attention, visible), peaks
    scores, attention = named(NARROW, jax.lax.psum([_pick(x, selected) for x in squares], head_axes))
    return mixed, indexer_loss(scores, attention, selected != NO_KEY), peaks


def _pick(square: Scores, selected: TopKIndices) -> Float[Array, "batch query count"]:
    batch, query, _ = jnp.indices(selected.shape, sparse=True)
    return square.at[batch, query, selected].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _fits_cudnn(queries: Any, latents: Any, up: Any, index: Any, selected: Any, *_: Any, **__: Any) -> bool:
    _, length, _, dim = queries.shape
    value_dim = up.shape[-1] - dim + latents.shape[-1] - up.shape[0]
    is_dense_enough = selected is None or length <= _MOST_MASKED * selected.shape[-1]
    has_kernels = latents.shape[1] == length and fits_square(queries) and (index is None or fits_mosaic(index))
    return is_dense_enough and has_kernels and cudnn_takes("hopper", queries, value_dim, has_mask=True)


def absorb(
    up: UpProjection, query_dim: int, latent_dim: int
) -> tuple[Float[Array, "heads dim latent"], Float[Array, "heads latent value_dim"]]:
    """The up-projection, moved from the keys onto the queries and from the values onto the output.

    The rotary part passes through an identity and is dropped by zeros. That costs less than to split and join arrays.
    """
    rope = latent_dim - len(up)
    to_keys, to_values = jnp.split(jnp.pad(up, [(0, rope), (0, 0), (0, 0)]), [query_dim - rope], axis=-1)
    identity = jnp.eye(rope, latent_dim, len(up), dtype=up.dtype)
    into_latent = jnp.concatenate([to_keys.transpose(1, 2, 0), jnp.tile(identity, (up.shape[1], 1, 1))], axis=1)
    return into_latent, to_values.swapaxes(0, 1)


def _gather(table: Float[Array, "batch key dim"], selected: TopKIndices) -> Float[Array, "batch query count dim"]:
    return jax.vmap(lambda rows, places: rows.at[places].get(mode="promise_in_bounds"))(table, jnp.maximum(selected, 0))


def as_mask(selected: TopKIndices, keys: int) -> Mask:
    batch, query, _ = jnp.indices(selected.shape, sparse=True)
    nothing = jnp.zeros((*selected.shape[:2], keys), bool)
    return nothing.at[batch, query, selected].set(True, mode="drop", wrap_negative_indices=False)


def _sample(key: Array, *types: Any, context: Group | None = None, **_: Any) -> tuple[Any, ...]:
    *floats, index, selected, documents = types
    queries, latents, up = normal_like(key, floats)
    index = index and sample_index(jax.random.fold_in(key, 1), index)
    documents = sample_documents(key, documents)
    chooser = index or IndexerProjections(queries, jnp.ones(queries.shape[:3]), _any_keys(queries, latents))
    selected = selected and select_keys(chooser, selected.shape[-1], documents, context=context)
    return queries, latents, up / math.sqrt(len(up)), index, selected, documents


def _any_keys(queries: Heads, latents: Latents) -> Array:
    return jnp.resize(latents, (*latents.shape[:2], queries.shape[-1]))


def _gathering(architectures: tuple[Architecture, ...], sparsity: int, pairs: int) -> Kernel:
    """Gathering, for sequences at least `sparsity` times as long as the selection."""

    def fits(queries: Any, latents: Any, up: Any, index: Any, selected: Any, *_: Any, **__: Any) -> bool:
        return selected is not None and latents.shape[1] >= sparsity * selected.shape[-1]

    return Kernel("gathered attention", architectures, functools.partial(_gathered, pairs), fits)


sparse_attention = Op(
    "sparse attention",
    _reference,
    _sample,
    (
        _gathering(("cpu",), sparsity=8, pairs=2**15),
        Kernel("cuDNN with the selection as mask", ("hopper",), _masked_in_cudnn, _fits_cudnn),
        _gathering((*NVIDIA, "other"), sparsity=6, pairs=2**20),
        _gathering(("tpu",), sparsity=32, pairs=2**18),  # A TPU multiplies far faster than it gathers.
    ),
    tolerance=TOLERANCE,
)
