"""NorMuon: evens out the sizes of the neurons' updates, which orthogonalising a tall matrix leaves unequal.

For an orthogonalised matrix X of n_in x n_out, with one entry of v for each output neuron:

    v = beta v + (1 - beta) mean(X², over n_in)     from 0, with no bias correction
    Y = X / (√v + eps)
    X = Y |X| / max(|Y|, eps)                       back to the same Frobenius norm

It works on the leaf as it is sharded, by sums along its axes, so only those sums travel between devices.

Source: Li et al., "NorMuon: Making Muon more efficient and scalable", arXiv 2510.05491, as microsoft/dion has it.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from jaxmuon.optim.base.arrays import Leaf, MatrixBatch, Scalar, squared_magnitude
from jaxmuon.optim.base.matrices import ShapeFactor, map_matrices, matrix_indices, matrix_norms, matrix_shapes
from jaxmuon.optim.base.rules import Muon, as_tuple
from jaxmuon.optim.base.sharding import gather_axes, on_whole_axes, without_axes

PerNeuron = Float[Array, "*neurons"]
"""An array of a leaf's rank, whose input axes have size 1. A split input axis has one entry for each matrix."""

_EPS = 1e-8  # dion's.


def normalize_neurons(
    direction: Leaf, nu: PerNeuron, beta: Scalar, rule: Muon, shape_factor: ShapeFactor
) -> tuple[Leaf, PerNeuron]:
    """Takes Muon's `s X` and the second moment, and returns both after NorMuon."""
    if not direction.size:
        return direction, nu
    factors = _shape_factors(direction.shape, rule, shape_factor)
    x = direction / factors  # So that the state does not depend on `scaling`.
    nu = jnp.asarray(beta * nu + (1 - beta) * mean_squares(x, rule), jnp.float32)
    y = x / (jnp.sqrt(_for_each_row(nu, x.shape, rule)) + _EPS)
    return y * (factors * matrix_norms(x, rule) / jnp.maximum(matrix_norms(y, rule), _EPS)), nu


def mean_squares(x: Leaf, rule: Muon) -> PerNeuron:
    """The mean of X² over the inputs of each matrix."""
    split_axis = _split_input_axis(rule)
    whole_axes = [axis for axis in as_tuple(rule.in_axes) if axis != split_axis]
    means = jnp.sum(squared_magnitude(x), whole_axes, keepdims=True) / max(
        1, math.prod(x.shape[axis] for axis in whole_axes)
    )
    if split_axis is None:
        return means
    _, first_rows = np.unique(matrix_indices(x.shape, rule), return_index=True)
    return _take(map_matrices(_fill_with_column_means, means, rule), first_rows, split_axis)


def moment_shape(shape: tuple[int, ...], rule: Muon) -> tuple[int, ...]:
    """The shape of the second moment of a leaf of this shape."""
    sizes = list(shape)
    for axis in as_tuple(rule.in_axes):
        sizes[axis] = len(matrix_shapes(shape, rule)) if axis == _split_input_axis(rule) else 1
    return tuple(sizes)


def moment_sharding(sharding: NamedSharding | None, ndim: int, rule: Muon) -> NamedSharding | None:
    """The second moment is sharded as its leaf is, except along the input axes."""
    return sharding and without_axes(sharding, ndim, as_tuple(rule.in_axes))


def _for_each_row(nu: PerNeuron, shape: tuple[int, ...], rule: Muon) -> Float[Array, "..."]:
    """`nu` as an array that broadcasts against its leaf."""
    split_axis = _split_input_axis(rule)
    return nu if split_axis is None else _take(nu, matrix_indices(shape, rule), split_axis)


def _shape_factors(shape: tuple[int, ...], rule: Muon, shape_factor: ShapeFactor) -> Float[np.ndarray, "..."]:
    """s(n_in, n_out) of the matrix that each entry belongs to, as an array that broadcasts against the leaf."""
    factors = np.array([shape_factor(*sides) for sides in matrix_shapes(shape, rule)], np.float32)
    if not rule.split:
        return factors.reshape(())
    other_axes = [axis for axis in range(-len(shape), 0) if axis != rule.split.axis]
    return np.expand_dims(factors[matrix_indices(shape, rule)], other_axes)


def _split_input_axis(rule: Muon) -> int | None:
    return rule.split.axis if rule.split and rule.split.axis in as_tuple(rule.in_axes) else None


def _fill_with_column_means(x: MatrixBatch) -> MatrixBatch:
    return jnp.broadcast_to(x.mean(-2, keepdims=True), x.shape)


def _take(x: Float[Array, "..."], indices: Int[np.ndarray, " count"], axis: int) -> Float[Array, "..."]:
    take = functools.partial(jnp.take, indices=indices, axis=axis)
    return on_whole_axes(take, gather_axes(x, [axis]), [axis])
