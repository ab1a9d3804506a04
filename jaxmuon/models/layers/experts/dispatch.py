"""Takes tokens to their experts and back. The work follows the tokens, and none is dropped however they are routed.

On one device, the tiles of a grouped matmul have room for any routing. Between hosts, a token crosses the network once
for each host: it is gathered along its rail, which joins the devices that have the same place in their hosts. Inside a
host it goes to each of its experts there, and their outputs are summed before they go back along the rail.

That exchange inside a host has room for a little more than an even load. A loop runs further rounds if it must.

In FP8, tokens are rounded before they set out. The experts' outputs and all gradients travel as they are.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmuon.models.axes import UNSHARDED, MeshAxes
from jaxmuon.models.layers.experts.slots import (
    Buffer,
    Choices,
    Gates,
    Rows,
    Slots,
    assign,
    combine,
    dispatch,
    per_slot,
    rank,
)
from jaxmuon.models.ops.experts.exchange import Runs, Shapes, exchange, padded_exchange, tile_counts
from jaxmuon.models.ops.experts.float8_matmul import float8_matmul
from jaxmuon.models.ops.experts.grouped_matmul import Matrices, Results, grouped_matmul, tile_rows
from jaxmuon.models.ops.experts.tiles import Counts, ExpertMatrices
from jaxmuon.models.ops.float8 import Activations, Rounded
from jaxmuon.models.ops.groups import Group
from jaxmuon.models.ops.recompute import CHOICE, FROM_NETWORK, PRODUCT, named
from jaxmuon.models.ops.varying import vary, varying_axes

__all__ = ["copies_sent"]

Sinks = tuple[Any, ...]

_ROUND_SLACK = 1.25  # A round has room for this multiple of an even load, so that most steps need one.


class ExpertWeights(NamedTuple):
    """This device's shard of the experts."""

    gate_proj: ExpertMatrices
    up_proj: ExpertMatrices
    down_proj: ExpertMatrices

    @property
    def experts(self) -> int:
        return self.gate_proj.stack.shape[-3]

    @property
    def sinks(self) -> Sinks:
        return tuple(matrices.sink for matrices in self)

    def with_sinks(self, sinks: Sinks) -> "ExpertWeights":
        return ExpertWeights(*(matrices._replace(sink=sink) for matrices, sink in zip(self, sinks, strict=True)))


class _Routes(NamedTuple):
    """Where the choices go inside a group.

    Attributes:
        devices: Each choice's device, or the group's size if its expert is in another group.
        ranks: Its place among the choices that are bound for that device, sorted by expert.
        loads: How many choices each of the group's devices has for each expert.
    """

    devices: Choices
    ranks: Choices
    loads: Runs


@jax.named_scope("routed experts")
def mix_experts(
    rows: Rows,
    experts: Choices,
    gates: Gates,
    weights: ExpertWeights,
    axes: MeshAxes = UNSHARDED,
    in_float8: bool = False,
) -> tuple[Rows, Sinks]:
    """Sums each token's gated experts. Also returns the weights' sinks, passed on."""
    arguments = rows, experts, gates, weights
    rows, experts, gates, weights = vary(arguments, varying_axes(arguments))
    x = Activations.of(rows, in_float8=in_float8)
    if not axes.experts:
        return _on_this_device(x, experts, gates, weights)
    group = _exchange_group(axes, chosen=experts.shape[1])
    shapes = _round_shapes(group, experts.size, weights)
    if group.members is None:
        return _in_group(group, shapes, x, experts, gates, weights)
    rails = {"axis_name": group.axes, "axis_index_groups": list(zip(*group.members, strict=True)), "tiled": True}
    x, gate_proj = _overlapped_backward(x, weights.gate_proj)
    weights = weights._replace(gate_proj=gate_proj)
    x, experts, gates = jax.lax.all_gather((x, experts, gates), **rails)
    mixed, sinks = _in_group(group, shapes, named(FROM_NETWORK, x), experts, named(CHOICE, gates), weights)
    return jax.lax.psum_scatter(mixed, **rails), sinks


def _exchange_group(axes: MeshAxes, chosen: int) -> Group:
    devices = jax.lax.axis_size(axes.experts)
    size, spans_hosts = _group_size(devices, axes.experts_per_host or devices, chosen)
    return Group(axes.experts, size, spans_hosts)


def _group_size(devices: int, per_host: int, chosen: int) -> tuple[int, bool]:
    """A host's devices, unless there are so many hosts that a copy for each chosen expert is less traffic."""
    size = math.gcd(devices, per_host)
    spans_hosts = devices // size > _ROUND_SLACK * chosen
    return devices if spans_hosts else size, spans_hosts


def copies_sent(devices: int, per_host: int, chosen: int, *, saves_arrivals: bool) -> tuple[float, float]:
    """How often a token is sent in a layer's two passes under even routing: within hosts, and between them.

    It goes there and back in each pass, and there once more to be recomputed, but for any leg whose end is saved.
    """
    size, spans_hosts = _group_size(devices, per_host, chosen)
    if spans_hosts:
        return 0, 5 * _ROUND_SLACK * chosen * (1 - 1 / devices)
    return 5 * chosen * (1 - 1 / size), (4 if saves_arrivals else 5) * (devices // size - 1)


def _on_this_device(x: Activations, experts: Choices, gates: Gates, weights: ExpertWeights) -> tuple[Rows, Sinks]:
    tile = tile_rows(experts.size / weights.experts, weights.gate_proj)
    places, loads = rank(experts, weights.experts)
    counts = (loads + tile - 1) // tile
    padding = tile * counts - loads
    padding_before = jnp.cumsum(padding) - padding
    slots = assign(places + padding_before[experts], tile * _most_tiles(experts.size, weights.experts, tile))
    outputs, sinks = _feed_forward(_dispatch(x, slots), per_slot(gates, slots), counts, tile, weights)
    return combine(outputs, slots), sinks


def _dispatch(x: Activations, slots: Slots) -> Activations:
    return jax.tree.map(lambda rows: dispatch(rows, slots), x)


def _feed_forward(
    rows: Activations, gates: Float[Array, "slots 1"], counts: Counts, tile: int, weights: ExpertWeights
) -> tuple[Buffer, Sinks]:
    tiles = jax.tree.map(lambda x: x.reshape(-1, tile, x.shape[1]), rows)
    products, first_sinks = _multiply(tiles, (weights.gate_proj, weights.up_proj), counts)
    gate, up = named(PRODUCT, products)
    # Gating the narrow side is cheaper, and spares the backward pass from recomputing the last product.
    gated = gates.reshape(-1, tile, 1) * (jax.nn.silu(gate) * up)
    hidden = Activations.of(gated.astype(rows.exact.dtype), in_float8=rows.rounded is not None)
    (outputs,), last_sinks = _multiply(hidden, (weights.down_proj,), counts)
    return outputs.reshape(rows.exact.shape), first_sinks + last_sinks


def _multiply(tiles: Activations, matrices: Matrices, counts: Counts) -> Results:
    if tiles.rounded is None:
        return grouped_matmul(tiles.exact, matrices, counts)
    return float8_matmul(tiles, matrices, counts)


def _most_tiles(rows: int, experts: int, tile: int) -> int:
    return (rows + experts * (tile - 1)) // tile


def _round_shapes(group: Group, choices: int, weights: ExpertWeights) -> Shapes:
    """Under even routing, a device sends and gets as many `choices` as its own tokens make."""
    parcel = math.ceil(_ROUND_SLACK * choices / group.size)
    tile = tile_rows(choices / weights.experts, weights.gate_proj)
    return Shapes(parcel, tile, _most_tiles(group.size * parcel, weights.experts, tile))


def _in_group(
    group: Group, shapes: Shapes, x: Activations, experts: Choices, gates: Gates, weights: ExpertWeights
) -> tuple[Rows, Sinks]:
    """The sum over those of each token's experts that this group holds."""
    routes = named(CHOICE, _route(group, experts, weights.experts))
    mixed, sinks = _run_round(group, shapes, routes, 0, x, gates, weights)
    results: Any = _further_rounds(group, shapes, routes, mixed, x, gates, weights.with_sinks(sinks))
    mixed, sinks = results
    return named(PRODUCT, mixed), sinks


def _route(group: Group, experts: Choices, experts_per_device: int) -> _Routes:
    count = group.size * experts_per_device
    is_here = experts // count == jax.lax.axis_index(group.axes) // group.size
    local = jnp.where(is_here, experts % count, count)
    places, loads = rank(local, count)
    loads = loads.reshape(group.size, experts_per_device)
    devices = local // experts_per_device
    device_starts = jnp.cumulative_sum(loads.sum(1), include_initial=True)
    all_loads = jax.lax.all_gather(loads, group.axes, axis_index_groups=group.members)
    return _Routes(devices, places - device_starts[devices], all_loads)


@jax.named_scope("round")
def _run_round(
    group: Group,
    shapes: Shapes,
    routes: _Routes,
    number: Int[Array, ""] | int,
    x: Activations,
    gates: Gates,
    weights: ExpertWeights,
) -> tuple[Rows, Sinks]:
    """Sends every device the next parcel of the choices that are bound for it, and sums what comes back."""
    sent_before = number * shapes.parcel
    rows = routes.ranks - sent_before
    is_in_round = (rows >= 0) & (rows < shapes.parcel)
    slot_count = group.size * shapes.parcel
    slots = assign(jnp.where(is_in_round, routes.devices * shapes.parcel + rows, slot_count), slot_count)
    run_ends = jnp.clip(jnp.cumsum(routes.loads, axis=2) - sent_before, 0, shapes.parcel)
    lengths = jnp.diff(run_ends, axis=2, prepend=0)

    options = {"group": group, "shapes": shapes}
    parcels, up_proj = _overlapped_backward(_dispatch(x, slots), weights.up_proj)
    weights = weights._replace(up_proj=up_proj)
    their_rows = Activations(exchange(parcels.exact, lengths, back=False, **options))
    # A ragged exchange waits for the host, which so few bytes as those of gates or scales do not repay.
    their_gates = named(CHOICE, padded_exchange(per_slot(gates, slots), lengths, back=False, **options))
    if parcels.rounded is not None:
        bits = exchange(parcels.rounded.bits, lengths, back=False, **options)
        exponents = padded_exchange(parcels.rounded.exponents, lengths, back=False, **options)
        their_rows = their_rows._replace(rounded=Rounded(bits, exponents))
    counts = tile_counts(lengths, shapes.tile)[group.own_index]
    outputs, sinks = _feed_forward(their_rows, their_gates, counts, shapes.tile, weights)
    return combine(exchange(outputs, lengths, back=True, **options), slots), sinks


def _overlapped_backward(rows: Activations, matrices: ExpertMatrices) -> tuple[Activations, ExpertMatrices]:
    """Has the gradient of `matrices` computed while that of `rows` travels. XLA would put it off until the end."""
    exact, sink = _cotangents_together((rows.exact, matrices.sink))
    return rows._replace(exact=exact), matrices._replace(sink=sink)


@jax.custom_vjp
def _cotangents_together(arrays: Any) -> Any:
    return arrays


_cotangents_together.defvjp(lambda arrays: (arrays, None), lambda _, d: (jax.lax.optimization_barrier(d),))


def _over_further_rounds(shapes: Shapes, routes: _Routes, add_round: Any, totals: Any) -> Any:
    """All of a group's devices know all loads, so they agree on the number of rounds."""
    needed = (routes.loads.sum(2).max() + shapes.parcel - 1) // shapes.parcel
    with jax.named_scope("further rounds"):
        return jax.lax.fori_loop(1, needed, add_round, totals)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _further_rounds(
    group: Group, shapes: Shapes, routes: _Routes, mixed: Rows, x: Activations, gates: Gates, weights: ExpertWeights
) -> tuple[Rows, Sinks]:
    """JAX cannot differentiate a loop of unknown length in reverse, so the backward pass is a second loop."""
    frozen = weights.with_sinks((None,) * len(weights))

    def add_round(number: Array, mixed: Rows) -> Rows:
        more, _ = _run_round(group, shapes, routes, number, x, gates, frozen)
        return mixed + more

    return _over_further_rounds(shapes, routes, add_round, mixed), weights.sinks


def _further_rounds_forward(
    group: Group, shapes: Shapes, routes: _Routes, mixed: Rows, x: Activations, gates: Gates, weights: ExpertWeights
) -> tuple[Any, ...]:
    rows = x.exact if x.rounded is None else None
    saved = routes, rows, x.rounded, gates, weights.with_sinks((None,) * len(weights))
    return _further_rounds(group, shapes, routes, mixed, x, gates, weights), saved


def _further_rounds_backward(group: Group, shapes: Shapes, saved: Any, cotangents: tuple[Rows, Sinks]) -> Any:
    routes, x, rounded, gates, weights = saved
    d_mixed, d_sinks = cotangents
    if x is None:  # Nothing reads it.
        x = jnp.zeros_like(d_mixed)

    def add_round(number: Array, totals: tuple[Rows, Gates, Sinks]) -> tuple[Rows, Gates, Sinks]:
        def run(x: Rows, gates: Gates, sinks: Sinks) -> tuple[Rows, Sinks]:
            return _run_round(group, shapes, routes, number, Activations(x, rounded), gates, weights.with_sinks(sinks))

        d_x, d_gates, d_sinks = totals
        _, pullback = jax.vjp(run, x, gates, d_sinks)  # Nothing reads a sink, so any array of its type will do.
        more_d_x, more_d_gates, d_sinks = pullback((d_mixed, d_sinks))
        return d_x + more_d_x, d_gates + more_d_gates, d_sinks

    totals = jnp.zeros_like(x), jnp.zeros_like(gates), d_sinks
    d_x, d_gates, d_sinks = _over_further_rounds(shapes, routes, add_round, totals)
    return None, d_mixed, Activations(d_x), d_gates, jax.tree.map(lambda _: None, weights).with_sinks(d_sinks)


_further_rounds.defvjp(_further_rounds_forward, _further_rounds_backward)
