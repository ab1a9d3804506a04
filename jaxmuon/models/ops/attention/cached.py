"""Attention of a few new tokens to a key-value cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.attention.causal import Heads, Keys, Mask, Mixed, Values, attend, wide_einsum
from jaxmuon.models.ops.attention.key_selection import NO_KEY, TopKIndices
from jaxmuon.models.ops.attention.sparse import UpProjection, absorb, as_mask

_KEY_BLOCK = 128


def write_in_place(
    cache: Float[Array, "*rows capacity dim"], new: Float[Array, "*rows new dim"], positions: Int[Array, " new"]
) -> Float[Array, "*rows capacity dim"]:
    """The positions are consecutive.

    For a batch of one, XLA's CPU compiler repeats the update of a slice for each of its readers, and so copies the
    whole cache four times. It leaves a scatter alone.
    """
    return jax.lax.platform_dependent(
        cpu=lambda: jnp.put_along_axis(cache, jnp.broadcast_to(positions[:, None], new.shape), new, -2, inplace=False),
        default=lambda: jax.lax.dynamic_update_slice_in_dim(cache, new, positions[0], axis=-2),
    )


def cached_attention(
    queries: Heads, keys: Keys, values: Values, visible: Mask, selected: TopKIndices | None, *, scale: float
) -> Mixed:
    """A query reads the keys that are `selected`, or else all that are `visible`."""
    if selected is None:
        mask = visible
    elif queries.shape[1] == 1:  # A lone query gathers its keys, so that its cost does not grow with the cache.
        rows = jnp.arange(len(keys))[:, None]
        places = jnp.maximum(selected[:, 0], 0)
        keys = keys[rows, places]
        values = values[rows, places]
        mask = selected != NO_KEY
    else:
        mask = as_mask(selected, keys.shape[1])

    def at_once() -> Mixed:
        mixed, *_ = attend(queries, keys, values, mask, scale)
        return mixed

    if keys.shape[1] <= 2 * _KEY_BLOCK or keys.shape[1] % _KEY_BLOCK:
        return at_once()
    # A GPU would wait for the host at each turn of a loop whose length it has computed.
    return jax.lax.platform_dependent(cpu=lambda: _by_blocks(queries, keys, values, mask, scale), default=at_once)


def _by_blocks(queries: Heads, keys: Keys, values: Values, mask: Mask, scale: float) -> Mixed:
    """The online softmax, over only the blocks of keys that some query reads. A block's logits fit a CPU's cache."""
    batch, length, heads, _ = queries.shape
    groups = keys.shape[2]
    queries = queries.swapaxes(1, 2).reshape(batch, groups, -1, keys.shape[-1])
    keys, values = (x.swapaxes(1, 2) for x in (keys, values))
    is_read = mask.any((0, 1)).reshape(-1, _KEY_BLOCK).any(1)
    starts = _KEY_BLOCK * jnp.argsort(~is_read)

    def add_block(n: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        largest, total, mixed = so_far
        own_keys, own_values, own_mask = (
            jax.lax.dynamic_slice_in_dim(x, starts[n], _KEY_BLOCK, axis=2) for x in (keys, values, mask)
        )
        logits = scale * wide_einsum("bgtd,bgsd->bgts", queries, own_keys).reshape(batch, heads, length, -1)
        logits = jnp.where(own_mask[:, None], logits, -jnp.inf)
        new_largest = jnp.maximum(largest, logits.max(-1, keepdims=True))
        weights = jnp.exp(logits - new_largest)
        by_group = weights.astype(values.dtype).reshape(batch, groups, -1, _KEY_BLOCK)
        own_mixed = wide_einsum("bgts,bgsd->bgtd", by_group, own_values).reshape(mixed.shape)
        kept = jnp.exp(largest - new_largest)
        return new_largest, kept * total + weights.sum(-1, keepdims=True), kept * mixed + own_mixed

    zeros = jnp.zeros((batch, heads, length, 1), jnp.float32)
    nothing = (
        zeros + jnp.finfo(jnp.float32).min,
        zeros,
        jnp.broadcast_to(zeros, (batch, heads, length, values.shape[-1])),
    )
    _, total, mixed = jax.lax.fori_loop(0, is_read.sum(), add_block, nothing)
    return (mixed / total).astype(values.dtype).swapaxes(1, 2)


def cached_latent_attention(
    queries: Heads,
    latents: Float[Array, "batch key latent"],
    up: UpProjection,
    visible: Mask,
    selected: TopKIndices | None,
    *,
    scale: float,
) -> Mixed:
    """The latents are never expanded. With the up-projection absorbed, they are all heads' keys and values."""
    into_latent, out_of_latent = absorb(up, queries.shape[-1], latents.shape[-1])
    absorbed = jnp.einsum("bthd,hdr->bthr", queries, into_latent)
    one_head = latents[:, :, None]
    mixed = cached_attention(absorbed, one_head, one_head, visible, selected, scale=scale)
    return jnp.einsum("bthr,hrd->bthd", mixed, out_of_latent)
