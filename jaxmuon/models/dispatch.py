"""Takes tokens to their experts and back. The work follows the tokens, and none is dropped however they are routed.

Shapes must be static, so the choices are sorted by expert and worked off in pieces of one size, by a loop that runs for
as long as the routing needs. On a device a piece is a tile of one expert's rows. Across devices it is a round of
all-to-all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

Rows = Float[Array, "tokens hidden"]
Choices = Int[Array, "tokens chosen"]
Gates = Float[Array, "tokens chosen"]
Weights = tuple[Float[Array, "experts hidden width"], Float[Array, "experts hidden width"], Float[Array, "..."]]

_ROUND_SLACK = 1.25  # A round has room for this multiple of an even load, so that most steps need one.
_TILE_SLACK = 1.125  # Likewise for an expert's tiles.
# Fetching an expert's weights takes as long as so many rows do: measured in float32 on a CPU, and bfloat16 on an H100.
_TILE_COST_FULL, _TILE_COST_HALF = 64, 768


class _Pieces(NamedTuple):
    """Piece i < `used` takes the flat `choices[i]`, where one past the end is padding, and `weights[expert[i]]`."""

    used: Int[Array, ""]
    choices: Int[Array, "most size"]
    expert: Int[Array, " most"] | None


def mix_experts(x: Rows, experts: Choices, gates: Gates, weights: Weights, axes: tuple[str, ...] = ()) -> Rows:
    """Sums each token's gated experts. `weights` are this device's share of the gate, up and down projections."""
    # A custom gradient must have its argument's type, so all must vary over the same mesh axes.
    varying = jax.typeof(x).manual_axis_type.varying
    weights = jax.tree.map(lambda w: _vary(w, varying), weights)
    if not axes:
        return _on_this_device(x, experts, gates, weights)
    pieces = _rounds(experts // len(weights[0]), axes)
    return _sum_pieces(functools.partial(_exchange, axes), pieces, experts, x, gates, weights)


def _on_this_device(x: Rows, experts: Choices, gates: Gates, weights: Weights) -> Rows:
    return _sum_pieces(_feed_forward, _tiles(experts, len(weights[0]), x.dtype), experts, x, gates, weights)


def _feed_forward(experts: Choices, x: Rows, gates: Gates, weights: Weights) -> Rows:
    gate_proj, up_proj, down_proj = weights
    # Gating the narrow side is cheaper, and spares the backward pass from recomputing the last product.
    return (gates * jax.nn.silu(x @ gate_proj) * (x @ up_proj)).astype(x.dtype) @ down_proj


def _exchange(axes: tuple[str, ...], experts: Choices, x: Rows, gates: Gates, weights: Weights) -> Rows:
    def swap(rows: Array) -> Array:
        return jax.lax.all_to_all(rows, axes, 0, 0, tiled=True)

    own = jnp.where(experts < 0, len(weights[0]), experts % len(weights[0]))
    return swap(_on_this_device(swap(x), swap(own), swap(gates), weights))


def _tiles(experts: Choices, count: int, dtype: jnp.dtype) -> _Pieces:
    """Cuts each expert's choices into tiles. Choices of the expert `count` are padding, and get none."""
    size, together = _tile_shape(experts.size, count, dtype)
    order, starts, ends = _sort(experts, count)
    tiles = -((starts - ends) // size)
    number = jnp.arange(-((experts.size // size + count) // -together) * together).reshape(-1, together)
    expert = jnp.repeat(jnp.arange(count), tiles, total_repeat_length=number.size).reshape(number.shape)
    first = starts[expert] + size * (number - (jnp.cumsum(tiles) - tiles)[expert])
    return _Pieces(-(tiles.sum() // -together), _runs(order, first, ends[expert], size), expert)


def _tile_shape(choices: int, experts: int, dtype: jnp.dtype) -> tuple[int, int]:
    """The rows of a tile, and the tiles of a piece. Small tiles read the weights often, and large ones are padded."""
    load, overhead = choices / experts, _TILE_COST_FULL if dtype == jnp.float32 else _TILE_COST_HALF
    tiles = max(round(math.sqrt(load / (2 * overhead))), 1)
    size = 16 * math.ceil(_TILE_SLACK * load / tiles / 16)
    return size, max(min(6 * overhead // size, experts // 2, 8), 1)


def _rounds(devices: Choices, axes: tuple[str, ...]) -> _Pieces:
    """Each round sends every device the next run of the choices that are bound for it."""
    count = jax.lax.axis_size(axes)
    size = math.ceil(_ROUND_SLACK * devices.size / count)
    order, starts, ends = _sort(devices, count)
    first = starts + size * jnp.arange(-(-devices.size // size))[:, None]
    rounds = jax.lax.pmax(-((starts - ends) // size).min(), axes)
    return _Pieces(rounds, _runs(order, first, ends, size).reshape(len(first), -1), None)


def _sort(groups: Choices, count: int) -> tuple[Int[Array, " choices"], Int[Array, " count"], Int[Array, " count"]]:
    """The flat choices in order of their groups, and where each group starts and ends."""
    order = jnp.argsort(groups.ravel())
    edges = jnp.searchsorted(groups.ravel()[order], jnp.arange(count + 1), method="compare_all")
    return order, edges[:-1], edges[1:]


def _runs(order: Array, first: Int[Array, "*runs"], end: Int[Array, "*runs"], size: int) -> Int[Array, "*runs size"]:
    places = first[..., None] + jnp.arange(size)
    return jnp.where(places < end[..., None], order[places], len(order))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_pieces(fn: Callable[..., Rows], pieces: _Pieces, experts: Choices, *inputs: Any) -> Rows:
    """Runs `fn` on each piece of `inputs`, which are the tokens, gates and weights, and adds its rows to their tokens.

    JAX cannot differentiate a loop of unknown length in reverse, so the backward pass is a second loop.
    """

    def add_piece(i: Array, total: Rows) -> Rows:
        places = _places(pieces, i, experts)
        return _add(total, places[0], fn(_take(experts, places[1], -1), *jax.tree.map(_take, inputs, places)))

    return jax.lax.fori_loop(0, pieces.used, add_piece, jnp.zeros_like(inputs[0], jnp.float32)).astype(inputs[0].dtype)


def _backward(fn: Callable[..., Rows], saved: tuple[Any, ...], cotangent: Rows) -> tuple[Any, ...]:
    pieces, experts, inputs = saved

    def add_piece(i: Array, totals: PyTree) -> PyTree:
        places = _places(pieces, i, experts)
        _, pullback = jax.vjp(
            functools.partial(fn, _take(experts, places[1], -1)), *jax.tree.map(_take, inputs, places)
        )
        return jax.tree.map(_add, totals, places, pullback(_take(cotangent, places[0])))

    totals = jax.lax.fori_loop(
        0, pieces.used, add_piece, jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), inputs)
    )
    return None, None, *jax.tree.map(lambda total, x: total.astype(x.dtype), totals, inputs)


_sum_pieces.defvjp(lambda fn, *args: (_sum_pieces(fn, *args), (*args[:2], args[2:])), _backward)


def _places(pieces: _Pieces, i: Array, experts: Choices) -> tuple[Any, Any, Any]:
    """The index of a piece into the tokens, the gates and each weight."""
    token, choice = jnp.divmod(pieces.choices[i], experts.shape[1])
    return token, (token[..., None], choice[..., None]), (... if pieces.expert is None else pieces.expert[i],) * 3


def _take(x: Array, index: Any, padding: int = 0) -> Array:
    return x if index is ... else x.at[index].get(mode="fill", fill_value=padding)


def _add(total: Array, index: Any, values: Array) -> Array:
    return total + values if index is ... else total.at[index].add(values.astype(total.dtype), mode="drop")


def _vary(x: Array, axes: frozenset[str]) -> Array:
    return jax.lax.pcast(x, tuple(axes - jax.typeof(x).manual_axis_type.varying), to="varying")
