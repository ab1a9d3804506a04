"""Reads a parameter as a batch of whole matrices, as its rule describes them."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmuon.optim.rules import MatrixRule, Split, as_tuple
from jaxmuon.optim.sharding import on_whole_axes

Leaf = Float[Array, "*shape"]
MatrixFn = Callable[[Float[Array, "*batch n_in n_out"]], Float[Array, "*batch n_in n_out"]]


def map_matrices(fn: MatrixFn, x: Leaf, rule: MatrixRule) -> Leaf:
    """Applies `fn` to the matrices in `x`. `rule` counts axes from the end, as a result of `for_shape` does."""

    def on_piece(piece: Leaf) -> Leaf:
        last_axes = range(-len(rule.axes), 0)
        moved = jnp.moveaxis(piece, rule.axes, last_axes)
        n_in, n_out = (math.prod(piece.shape[a] for a in as_tuple(axes)) for axes in (rule.in_axes, rule.out_axes))
        matrices = moved.reshape(*moved.shape[: moved.ndim - len(last_axes)], n_in, n_out)
        return jnp.moveaxis(fn(matrices).reshape(moved.shape), last_axes, rule.axes)

    return on_whole_axes(lambda x: _map_groups(on_piece, x, rule.split) if rule.split else on_piece(x), x, rule.axes)


def matrix_shapes(shape: tuple[int, ...], rule: MatrixRule) -> list[tuple[int, int]]:
    """The (n_in, n_out) of each piece of one matrix."""
    pieces = [list(shape)]
    if rule.split:
        axis = rule.split.axis
        pieces = [[*shape[:axis], size, *shape[axis:][1:]] for size in _group_sizes(rule.split, shape[axis])]
    in_axes, out_axes = as_tuple(rule.in_axes), as_tuple(rule.out_axes)
    return [(math.prod(piece[a] for a in in_axes), math.prod(piece[a] for a in out_axes)) for piece in pieces]


def _map_groups(fn: Callable[[Leaf], Leaf], x: Leaf, split: Split) -> Leaf:
    axis, width = split.axis, x.shape[split.axis]
    if split.groups is None:
        return _map_pieces(fn, x, axis, split.cut(width))
    sizes = np.array(split.cut(width))
    order = np.argsort([split.groups.index(label) for label in split.groups], stable=True)
    result = _map_pieces(fn, _reorder(x, axis, sizes.tolist(), order.tolist()), axis, _group_sizes(split, width))
    return _reorder(result, axis, sizes[order].tolist(), np.argsort(order).tolist())


def _map_pieces(fn: Callable[[Leaf], Leaf], x: Leaf, axis: int, sizes: tuple[int, ...]) -> Leaf:
    # Repeats of a pattern of sizes become a batch axis, so that 64 heads cost one call and not 64.
    prefixes = (sizes[:length] for length in range(1, len(sizes) + 1))
    pattern = next(prefix for prefix in prefixes if prefix * (len(sizes) // len(prefix)) == sizes)
    folded = x.reshape(*x.shape[:axis], len(sizes) // len(pattern), sum(pattern), *x.shape[axis:][1:])
    pieces = _cut(jnp.moveaxis(folded, axis - 1, 0), axis, pattern)
    return jnp.moveaxis(jnp.concatenate([fn(piece) for piece in pieces], axis), 0, axis - 1).reshape(x.shape)


def _group_sizes(split: Split, width: int) -> tuple[int, ...]:
    sizes, totals = split.cut(width), {}
    for label, size in zip(split.groups or range(len(sizes)), sizes, strict=True):
        totals[label] = totals.get(label, 0) + size
    return tuple(totals.values())


def _reorder(x: Leaf, axis: int, sizes: Sequence[int], order: Sequence[int]) -> Leaf:
    pieces = _cut(x, axis, sizes)
    return jnp.concatenate([pieces[index] for index in order], axis)


def _cut(x: Leaf, axis: int, sizes: Sequence[int]) -> list[Leaf]:
    return jnp.split(x, list(itertools.accumulate(sizes[:-1])), axis)
