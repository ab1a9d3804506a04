"""Reads a parameter as a batch of whole matrices, as its rule describes them.

Every rule here has been through `for_shape`, so its axes are negative: they count from the end.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from jaxmuon.optim.base.arrays import Leaf, Leaves, MatrixBatch, squared_magnitude
from jaxmuon.optim.base.rules import MatrixRule, Split, as_tuple
from jaxmuon.optim.base.sharding import on_whole_axes

MatrixFn = Callable[[MatrixBatch], MatrixBatch]
ShapeFactor = Callable[[int, int], float]
"""The factor on an orthogonalised matrix, from its n_in and n_out."""
_LeafFn = Callable[[Leaf], Leaf]


def map_matrices(fn: MatrixFn, x: Leaf, rule: MatrixRule) -> Leaf:
    """Applies `fn` to the matrices in `x`, as `[*batch, n_in, n_out]`. Under a split, each slice is a matrix."""

    def on_slice(x: Leaf) -> Leaf:
        moved = matrix_axes_last(x, rule)
        batch_shape = moved.shape[: moved.ndim - len(rule.axes)]
        matrices = moved.reshape(*batch_shape, *_matrix_shape(x.shape, rule))
        return restore_axes(fn(matrices).reshape(moved.shape), rule)

    def on_leaf(x: Leaf) -> Leaf:
        return _map_split(on_slice, x, rule.split) if rule.split else on_slice(x)

    return on_whole_axes(on_leaf, x, rule.axes)


def matrix_shapes(shape: tuple[int, ...], rule: MatrixRule) -> list[tuple[int, int]]:
    """The (n_in, n_out) of a parameter's matrix or, under a split, of each matrix that it is cut into."""
    if not rule.split:
        return [_matrix_shape(shape, rule)]
    axis = rule.split.axis
    sizes = _group_sizes(rule.split, shape[axis])
    return [_matrix_shape(_replace_axis(shape, axis, size), rule) for size in sizes]


def matrix_indices(shape: tuple[int, ...], rule: MatrixRule) -> Int[np.ndarray, " width"]:
    """For each position along the split axis, which of `matrix_shapes` it belongs to."""
    if not rule.split:
        raise ValueError(f"{rule} has no split.")
    sizes = rule.split.cut(shape[rule.split.axis])
    labels = rule.split.groups or range(len(sizes))
    in_order = list(dict.fromkeys(labels))
    return np.repeat([in_order.index(label) for label in labels], sizes)


def matrix_norms(x: Leaf, rule: MatrixRule) -> Float[Array, "*#shape"]:
    """The Frobenius norm of the matrix that each entry belongs to, as an array that broadcasts against `x`."""
    # Summing first along the axes that are not split leaves little to gather from other devices.
    unsplit_axes = [axis for axis in rule.axes if not rule.split or axis != rule.split.axis]
    partial_sums = jnp.sum(squared_magnitude(x), unsplit_axes, keepdims=True)
    return jnp.sqrt(map_matrices(_fill_with_sum, partial_sums, rule))


def matrix_axes_last(x: Leaf, rule: MatrixRule) -> Inexact[Array, "*moved"]:
    """Moves the rule's input axes, then its output axes, to the end."""
    return jnp.moveaxis(x, rule.axes, range(-len(rule.axes), 0))


def restore_axes(x: Inexact[Array, "*moved"], rule: MatrixRule) -> Leaf:
    """Inverts `matrix_axes_last`."""
    return jnp.moveaxis(x, range(-len(rule.axes), 0), rule.axes)


def _fill_with_sum(x: MatrixBatch) -> MatrixBatch:
    return jnp.broadcast_to(x.sum((-2, -1), keepdims=True), x.shape)


def _matrix_shape(shape: tuple[int, ...], rule: MatrixRule) -> tuple[int, int]:
    n_in = math.prod(shape[axis] for axis in as_tuple(rule.in_axes))
    n_out = math.prod(shape[axis] for axis in as_tuple(rule.out_axes))
    return n_in, n_out


def _map_split(fn: _LeafFn, x: Leaf, split: Split) -> Leaf:
    """Applies `fn` to each slice of `x`, with the slices of a group joined into one."""
    axis = split.axis
    width = x.shape[split.axis]
    sizes = split.cut(width)
    if split.groups is None:
        return _map_slices(fn, x, axis, sizes)

    # Sorting the slices by where their label first appears puts each group's side by side.
    first_appearances = [split.groups.index(label) for label in split.groups]
    order = np.argsort(first_appearances, stable=True).tolist()
    grouped = _permute_slices(x, axis, sizes, order)
    result = _map_slices(fn, grouped, axis, _group_sizes(split, width))
    inverse_order = np.argsort(order).tolist()
    return _permute_slices(result, axis, [sizes[index] for index in order], inverse_order)


def _map_slices(fn: _LeafFn, x: Leaf, axis: int, sizes: tuple[int, ...]) -> Leaf:
    # Repeats of a pattern of sizes become a batch axis, so that 64 heads cost one call and not 64.
    pattern = _repeating_pattern(sizes)
    repeats = len(sizes) // len(pattern)
    folded = x.reshape(_replace_axis(x.shape, axis, repeats, sum(pattern)))
    repeats_axis = axis - 1
    batched = jnp.moveaxis(folded, repeats_axis, 0)
    result = jnp.concatenate([fn(part) for part in _split_by_sizes(batched, axis, pattern)], axis)
    return jnp.moveaxis(result, 0, repeats_axis).reshape(x.shape)


def _repeating_pattern(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The shortest prefix that `sizes` repeats: (4, 1, 4, 1) gives (4, 1)."""
    for length in range(1, len(sizes)):
        if sizes[:length] * (len(sizes) // length) == sizes:
            return sizes[:length]
    return sizes


def _group_sizes(split: Split, width: int) -> tuple[int, ...]:
    """The total size of each group, in order of first appearance. Without labels, each slice is a group."""
    sizes = split.cut(width)
    if split.groups is None:
        return sizes
    totals = dict.fromkeys(split.groups, 0)
    for label, size in zip(split.groups, sizes, strict=True):
        totals[label] += size
    return tuple(totals.values())


def _permute_slices(x: Leaf, axis: int, sizes: Sequence[int], order: Sequence[int]) -> Leaf:
    slices = _split_by_sizes(x, axis, sizes)
    return jnp.concatenate([slices[index] for index in order], axis)


def _split_by_sizes(x: Leaf, axis: int, sizes: Sequence[int]) -> Leaves:
    boundaries = list(itertools.accumulate(sizes[:-1]))
    return list(jnp.split(x, boundaries, axis))


def _replace_axis(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    """`shape`, with one axis replaced by axes of these sizes."""
    position = axis % len(shape)
    return (*shape[:position], *sizes, *shape[position + 1 :])
