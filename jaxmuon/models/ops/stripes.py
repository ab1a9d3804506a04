"""Context parallelism. Of n devices that share a sequence, the i-th holds tokens i, i + n, i + 2n and so on.

Such stripes (arXiv 2311.09431) give all devices the same causal load, and the same shapes in every band of queries.
The sequence is axis 1. Without a `group`, a stripe is all of it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped

from jaxmuon.models.ops.groups import Group


def own_stripe(whole: PyTree, group: Group | None) -> PyTree:
    """Of sequences that every device has whole."""
    if group is None:
        return whole
    return jax.tree.map(lambda x: jnp.take(_by_stripe(x, group), group.own_index, axis=2, mode="clip"), whole)


def gather_stripes(stripe: PyTree, group: Group | None) -> PyTree:
    """The whole sequences, in their order."""
    if group is None:
        return stripe
    stripes = jax.lax.all_gather(stripe, group.axes, axis_index_groups=group.members)
    return jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, 2), 1, 3), stripes)


def sum_over_stripes(own: Shaped[Array, "batch count ..."], group: Group | None) -> Shaped[Array, "batch count ..."]:
    """Of what each device has counted in its stripe. `psum` takes no groups inside `shard_map`."""
    if group is None:
        return own
    among = {"axis_name": group.axes, "axis_index_groups": group.members}
    if own.shape[1] % group.size:
        return jax.lax.all_gather(own, **among).sum(0)
    part = jax.lax.psum_scatter(own, scatter_dimension=1, tiled=True, **among)
    return jax.lax.all_gather(part, axis=1, tiled=True, **among)


def stripes_to_heads(x: Shaped[Array, "batch stripe heads ..."], group: Group) -> Shaped[Array, "batch seq _heads ..."]:
    """From all heads of a stripe to a share of the heads of the whole sequence, as in Ulysses (arXiv 2309.14509)."""
    by_owner = x.reshape(*x.shape[:2], group.size, -1, *x.shape[3:])
    return jax.lax.collapse(_swap(by_owner, group), 1, 3)


def heads_to_stripes(x: Shaped[Array, "batch seq heads ..."], group: Group) -> Shaped[Array, "batch stripe _heads ..."]:
    return jax.lax.collapse(_swap(_by_stripe(x, group), group), 2, 4)


def _by_stripe(x: Shaped[Array, "batch seq ..."], group: Group) -> Shaped[Array, "batch stripe devices ..."]:
    return x.reshape(len(x), -1, group.size, *x.shape[2:])


def _swap(x: Array, group: Group) -> Array:
    return jax.lax.all_to_all(x, group.axes, 2, 2, tiled=True, axis_index_groups=group.members)
