"""Update rules: what a parameter gets, and which of its axes form a matrix."""

import dataclasses
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, Self

Axes = int | tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    """Cuts a fused matrix into pieces, each of which is then a matrix of its own.

    Attributes:
        axis: The axis to cut, one of the rule's `in_axes` or `out_axes`.
        sizes: The size of each piece, or a count of equal pieces.
        groups: A label for each piece; those with the same label are joined into one matrix. For a grouped-query
            projection that interleaves q, k and v: `Split(-1, [q, k, v] * kv_heads, groups="qkv" * kv_heads)`.
    """

    axis: int
    sizes: int | Sequence[int]
    groups: Sequence[Hashable] | None = None

    def __post_init__(self) -> None:
        sizes = as_tuple(self.sizes)
        if not sizes or not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
            raise ValueError(f"Split sizes must be positive integers, but are {self.sizes!r}.")
        is_count = isinstance(self.sizes, numbers.Integral)
        object.__setattr__(self, "sizes", int(sizes[0]) if is_count else tuple(map(int, sizes)))
        if self.groups is not None:
            object.__setattr__(self, "groups", tuple(self.groups))
            if len(self.groups) != (pieces := sizes[0] if is_count else len(sizes)):
                raise ValueError(f"Split groups must label each of the {pieces} pieces, but has {len(self.groups)}.")

    def cut(self, width: int) -> tuple[int, ...]:
        """The sizes of the pieces of an axis."""
        sizes = (width // self.sizes,) * self.sizes if isinstance(self.sizes, int) else tuple(self.sizes)
        if sum(sizes) != width:
            raise ValueError(f"{self} does not cut a width of {width} exactly.")
        return sizes


class Rule:
    """How a parameter is updated."""

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        """Checks the rule against a parameter, and restates it so that it also holds for a stack of them."""
        return self


@dataclasses.dataclass(frozen=True)
class Frozen(Rule):
    """No update and no optimizer state."""


@dataclasses.dataclass(frozen=True)
class MatrixRule(Rule):
    """A rule that can read its parameter as matrices.

    Attributes:
        in_axes: The axes that together form a matrix's input dimension.
        out_axes: Those that form its output dimension. All other axes index independent matrices.
        split: How to cut a fused matrix.
        hyperball: Keep each matrix at its norm, and make the learning rate relative to that norm. There is no decay.
    """

    in_axes: Axes = -2
    out_axes: Axes = -1
    split: Split | None = None
    hyperball: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.split, Split | None):
            raise ValueError(f"split must be a Split(axis, sizes), but is {self.split!r}.")

    @property
    def axes(self) -> tuple[int, ...]:
        return as_tuple(self.in_axes) + as_tuple(self.out_axes)

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        def from_end(axis: int) -> int:
            if axis not in range(-len(shape), len(shape)):
                raise ValueError(f"{self} names axis {axis}, but the shape is {shape}.")
            return int(axis) % len(shape) - len(shape)

        in_axes, out_axes = (tuple(map(from_end, as_tuple(axes))) for axes in (self.in_axes, self.out_axes))
        if len(set(in_axes + out_axes)) < len(in_axes + out_axes):
            raise ValueError(f"{self} names an axis twice.")
        split = self.split and dataclasses.replace(self.split, axis=from_end(self.split.axis))
        if split:
            if split.axis not in in_axes + out_axes:
                raise ValueError(f"{self} splits an axis that is in neither in_axes nor out_axes.")
            split.cut(shape[split.axis])
        in_axes, out_axes = (axes[0] if len(axes) == 1 else axes for axes in (in_axes, out_axes))
        return dataclasses.replace(self, in_axes=in_axes, out_axes=out_axes, split=split)

    def on_last_axes(self) -> "MatrixRule":
        """The same matrices, once `axes` have been moved to the end."""
        moved, inputs = tuple(range(-len(self.axes), 0)), len(as_tuple(self.in_axes))
        split = self.split and dataclasses.replace(self.split, axis=moved[self.axes.index(self.split.axis)])
        return MatrixRule(moved[:inputs], moved[inputs:], split)


@dataclasses.dataclass(frozen=True)
class Muon(MatrixRule):
    """Orthogonalised momentum, on the matrices that `in_axes`, `out_axes` and `split` describe."""


@dataclasses.dataclass(frozen=True)
class AdamW(MatrixRule):
    """Adam with decoupled weight decay. Its axes matter only under `hyperball`, where a vector is one sphere."""

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        if not self.hyperball:
            return self
        if len(shape) < 2 and self.axes == (-2, -1):
            return dataclasses.replace(self, in_axes=(), out_axes=(-1,) * len(shape)).for_shape(shape)
        return super().for_shape(shape)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, numbers.Number) else tuple(value)
