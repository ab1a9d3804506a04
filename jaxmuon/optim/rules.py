"""Update rules: what a parameter gets, and how it is read as matrices."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

Axes = int | tuple[int, ...]
MatrixFn = Callable[[Float[Array, "*batch n_in n_out"]], Float[Array, "*batch n_in n_out"]]


@dataclasses.dataclass(frozen=True)
class Split:
    """Cuts a fused matrix into pieces that are orthogonalised and scaled one by one.

    Attributes:
        axis: The axis to cut, one of the rule's `in_axes` or `out_axes`.
        sizes: The size of each piece, or a count of equal pieces.
    """

    axis: int
    sizes: int | Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.sizes, int):
            object.__setattr__(self, "sizes", tuple(self.sizes))
        if min(_as_tuple(self.sizes), default=0) < 1:
            raise ValueError(f"Split sizes must be positive, but are {self.sizes}.")


class Rule:
    """How a parameter is updated."""

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        """Checks the rule against a parameter, and restates it so that it also holds for a stack of them."""
        return self


@dataclasses.dataclass(frozen=True)
class AdamW(Rule):
    """Adam with decoupled weight decay."""


@dataclasses.dataclass(frozen=True)
class Frozen(Rule):
    """No update and no optimizer state."""


@dataclasses.dataclass(frozen=True)
class Muon(Rule):
    """Orthogonalised momentum.

    Attributes:
        in_axes: The axes that together form the matrix's input dimension.
        out_axes: Those that form its output dimension. All other axes index independent matrices.
        split: How to cut a fused matrix.
    """

    in_axes: Axes = -2
    out_axes: Axes = -1
    split: Split | None = None

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        def from_end(axis: int) -> int:
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"{self} names axis {axis}, but the shape is {shape}.")
            return axis % len(shape) - len(shape)

        in_axes, out_axes = (tuple(map(from_end, _as_tuple(axes))) for axes in (self.in_axes, self.out_axes))
        if len(set(in_axes + out_axes)) < len(in_axes + out_axes):
            raise ValueError(f"{self} names an axis twice.")
        split = self.split and Split(from_end(self.split.axis), self.split.sizes)
        if split and split.axis not in in_axes + out_axes:
            raise ValueError(f"{self} splits an axis that is in neither in_axes nor out_axes.")
        if split and not _covers(split.sizes, shape[split.axis]):
            raise ValueError(f"{self.split} does not cut a width of {shape[split.axis]} exactly.")
        in_axes, out_axes = (axes[0] if len(axes) == 1 else axes for axes in (in_axes, out_axes))
        return dataclasses.replace(self, in_axes=in_axes, out_axes=out_axes, split=split)


def map_matrices(fn: MatrixFn, x: Float[Array, "*shape"], rule: Muon) -> Float[Array, "*shape"]:
    """Applies `fn` to the matrices that `rule`, a result of `for_shape`, sees in `x`."""
    if rule.split is None:
        return _map_whole_matrices(fn, x, rule)
    axis = rule.split.axis
    pattern = _repeating_pattern(rule.split.sizes, x.shape[axis])
    # The pattern's repeats become a batch axis, so that 64 heads cost one call and not 64.
    folded = x.reshape(*x.shape[:axis], -1, sum(pattern), *x.shape[axis:][1:])
    pieces = jnp.split(jnp.moveaxis(folded, axis - 1, 0), list(itertools.accumulate(pattern[:-1])), axis)
    joined = jnp.concatenate([_map_whole_matrices(fn, piece, rule) for piece in pieces], axis)
    return jnp.moveaxis(joined, 0, axis - 1).reshape(x.shape)


def _map_whole_matrices(fn: MatrixFn, x: Float[Array, "*shape"], rule: Muon) -> Float[Array, "*shape"]:
    in_axes, out_axes = _as_tuple(rule.in_axes), _as_tuple(rule.out_axes)
    last_axes = range(-len(in_axes + out_axes), 0)
    moved = jnp.moveaxis(x, in_axes + out_axes, last_axes)
    n_in, n_out = (math.prod(x.shape[axis] for axis in axes) for axes in (in_axes, out_axes))
    matrices = moved.reshape(*moved.shape[: last_axes.start], n_in, n_out)
    return jnp.moveaxis(fn(matrices).reshape(moved.shape), last_axes, in_axes + out_axes)


def _repeating_pattern(sizes: int | Sequence[int], width: int) -> Sequence[int]:
    if isinstance(sizes, int):
        return (width // sizes,)
    prefixes = (tuple(sizes[:length]) for length in range(1, len(sizes) + 1))
    return next(prefix for prefix in prefixes if prefix * (len(sizes) // len(prefix)) == sizes)


def _covers(sizes: int | Sequence[int], width: int) -> bool:
    return width % sizes == 0 if isinstance(sizes, int) else sum(sizes) == width


def _as_tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value)
