"""Attention of a few new tokens to a key-value cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.ops.attention.causal import Heads, Keys, Mask, Mixed, Values, attend
from jaxmuon.models.ops.attention.key_selection import NO_KEY, TopKIndices
from jaxmuon.models.ops.attention.sparse import UpProjection, absorb, as_mask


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
    mixed, *_ = attend(queries, keys, values, mask, scale)
    return mixed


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
