"""Moves rows between the devices of a group: from the senders' parcels straight into the experts' tiles, or back.

A device has a parcel for each peer, whose rows are sorted by the expert that they go to. The rows of one sender for one
expert are a run. All devices know the length of every run, and so where each begins at both of its ends. Rows that
nothing lands on are zeros.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Num

from jaxmuon.models.ops.groups import Group
from jaxmuon.models.ops.kernels import NVIDIA, Kernel, Op, normal_like
from jaxmuon.models.ops.varying import vary, varying_axes

Buffer = Num[Array, "_rows width"]
Runs = Int[Array, "senders receivers experts"]


class Shapes(NamedTuple):
    """The rows of a parcel, those of a tile, and the number of tiles."""

    parcel: int
    tile: int
    tiles: int


class _Ends(NamedTuple):
    """The row at which each run begins: among its sender's parcels, and among its receiver's tiles."""

    in_parcels: Runs
    in_tiles: Runs


def tile_counts(lengths: Runs, tile: int) -> Int[Array, "receivers experts"]:
    return (lengths.sum(0) + tile - 1) // tile


def _ends(lengths: Runs, shapes: Shapes) -> _Ends:
    parcel_starts = shapes.parcel * jnp.arange(len(lengths))[:, None]
    expert_starts = shapes.tile * _before(tile_counts(lengths, shapes.tile), axis=1)
    return _Ends(parcel_starts + _before(lengths, axis=2), expert_starts + _before(lengths, axis=0))


def _before(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


def padded_exchange(rows: Buffer, lengths: Runs, *, group: Group, shapes: Shapes, back: bool) -> Buffer:
    """Whole parcels travel, and the receiver sorts their rows."""
    ends = _ends(lengths, shapes)
    here = group.own_index
    in_parcels = ends.in_parcels[:, here] + shapes.parcel * (jnp.arange(group.size)[:, None] - here)
    runs = in_parcels.ravel(), ends.in_tiles[:, here].ravel(), lengths[:, here].ravel()
    sizes = group.size * shapes.parcel, shapes.tiles * shapes.tile
    tile_row, parcel_row = _matching_rows(*runs, *sizes)

    def swap(parcels: Buffer) -> Buffer:
        return jax.lax.all_to_all(parcels, group.axes, 0, 0, tiled=True, axis_index_groups=group.members)

    return swap(_permute(rows, tile_row, parcel_row)) if back else _permute(swap(rows), parcel_row, tile_row)


def _matching_rows(
    starts: Array, other_starts: Array, lengths: Array, size: int, other_size: int
) -> tuple[Array, Array]:
    """For each row of two buffers, its row in the other, or past the end. `starts` must be sorted."""
    rows = jnp.arange(size)
    run = jnp.searchsorted(starts, rows, side="right", method="compare_all") - 1
    offset = rows - starts[run]
    others = jnp.where(offset < lengths[run], other_starts[run] + offset, other_size)
    return others, jnp.full_like(others, size, shape=other_size).at[others].set(rows, mode="drop")


@jax.custom_vjp
def _permute(rows: Buffer, sources: Int[Array, " _rows"], inverse: Int[Array, " _rows"]) -> Buffer:
    return rows.at[sources].get(mode="fill", fill_value=0)


# JAX would derive a scatter-add, which is slower than a gather.
_permute.defvjp(
    lambda rows, sources, inverse: (_permute(rows, sources, inverse), (inverse, sources)),
    lambda indices, cotangent: (_permute(cotangent, *indices), None, None),
)


def _ragged(rows: Buffer, lengths: Runs, *, group: Group, shapes: Shapes, back: bool) -> Buffer:
    """Only the runs travel, and each lands where it is needed."""
    return _ragged_exchange(group, shapes, back, rows, lengths)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _ragged_exchange(group: Group, shapes: Shapes, back: bool, rows: Buffer, lengths: Runs) -> Buffer:
    ends = _ends(lengths, shapes)
    here = group.own_index
    if back:
        runs = ends.in_tiles[:, here], lengths[:, here], ends.in_parcels[:, here], lengths[here]
        size = group.size * shapes.parcel
    else:
        runs = ends.in_parcels[here], lengths[here], ends.in_tiles[here], lengths[:, here]
        size = shapes.tiles * shapes.tile
    zeros = jnp.zeros_like(rows, shape=(size, rows.shape[1]))
    arrived = jax.lax.ragged_all_to_all(
        rows, zeros, *(x.ravel() for x in runs), axis_name=group.axes, axis_index_groups=group.members
    )
    return vary(arrived, varying_axes(rows))


# The gradient is the same exchange the other way. JAX's rule would first exchange the offsets, which are known here.
_ragged_exchange.defvjp(
    lambda group, shapes, back, rows, lengths: (_ragged_exchange(group, shapes, back, rows, lengths), lengths),
    lambda group, shapes, back, lengths, d: (_ragged_exchange(group, shapes, not back, d, lengths), None),
)


def _fits_ragged(*_: Any, group: Group, **__: Any) -> bool:
    return not group.spans_hosts  # XLA would turn it into an all-gather of the whole buffer between the hosts.


def _sample(key: Array, rows: Any, lengths: Any, *, group: Group, shapes: Shapes, back: bool) -> tuple[Any, ...]:
    """Runs of any length, of which some are empty, in parcels of which some are full."""
    cuts = jax.random.randint(key, lengths.shape, -shapes.parcel // 4, shapes.parcel + shapes.parcel // 4)
    cuts = jnp.sort(jnp.clip(cuts, 0, shapes.parcel))
    own_key = jax.random.fold_in(key, jax.lax.axis_index(group.axes))
    is_bytes = rows.dtype == jnp.uint8
    sample = jax.random.bits(own_key, rows.shape, jnp.uint8) if is_bytes else normal_like(own_key, rows)
    return sample, jnp.diff(cuts, prepend=0)


exchange = Op(
    "expert exchange",
    padded_exchange,
    _sample,
    (Kernel("ragged_all_to_all", (*NVIDIA, "tpu"), _ragged, _fits_ragged),),
    tolerance=0,
)
