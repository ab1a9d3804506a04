"""Update rules: what a parameter gets, and which of its axes form a matrix."""

import dataclasses
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, TypeGuard

from jaxmuon.optim.base.checks import check_flag

MatrixAxes = int | Sequence[int]
"""The axes of a parameter that together form one side of a matrix."""


@dataclasses.dataclass(frozen=True)
class Split:
    """Cuts a fused matrix into slices, each of which is then a matrix of its own.

    Attributes:
        axis: The axis to cut, one of the rule's `in_axes` or `out_axes`.
        sizes: The size of each slice, or a count of equal slices.
        groups: A label for each slice; those with the same label are joined into one matrix. For a grouped-query
            projection that interleaves q, k and v: `Split(-1, [q, k, v] * kv_heads, groups="qkv" * kv_heads)`.

    Example:
        A fused query, key and value projection is three matrices:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> rule = jaxmuon.Muon(split=jaxmuon.Split(axis=-1, sizes=[8, 2, 2]))
        >>> print(jaxmuon.describe({"qkv": jnp.zeros((4, 12))}, rules=rule))
        path  shape    rule  matrices            lr_ratio  decay
        qkv   (4, 12)  Muon  1 of 4x8, 2 of 4x2  1         0.01
        Parameters: Muon 48
    """

    axis: int
    sizes: int | Sequence[int]
    groups: Sequence[Hashable] | None = None

    def __post_init__(self) -> None:
        sizes = as_tuple(self.sizes)
        if not sizes or not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
            raise ValueError(f"Split sizes must be positive integers, but are {self.sizes!r}.")
        # Plain, hashable values, so that a rule can key a compilation.
        is_count = isinstance(self.sizes, numbers.Integral)
        object.__setattr__(self, "sizes", int(sizes[0]) if is_count else tuple(map(int, sizes)))
        if self.groups is not None:
            object.__setattr__(self, "groups", tuple(self.groups))
            slices = sizes[0] if is_count else len(sizes)
            if len(self.groups) != slices:
                raise ValueError(f"Split groups must label each of the {slices} slices, but has {len(self.groups)}.")

    def cut(self, width: int) -> tuple[int, ...]:
        """The sizes of the slices of an axis."""
        sizes = (width // self.sizes,) * self.sizes if isinstance(self.sizes, int) else tuple(self.sizes)
        if sum(sizes) != width:
            raise ValueError(f"{self} does not cut a width of {width} exactly.")
        return sizes


class Rule:
    """How a parameter is updated."""

    def for_shape(self, shape: tuple[int, ...]) -> "Rule":
        """Checks the rule against a parameter, and counts its axes from the end, so that it also suits a stack."""
        return self


@dataclasses.dataclass(frozen=True)
class Frozen(Rule):
    """No update and no optimizer state.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"embed": jnp.zeros((10, 4)), "kernel": jnp.zeros((4, 4))}
        >>> tx = jaxmuon.muon(0.1, rules=jaxmuon.by_path({"embed": jaxmuon.Frozen()}))
        >>> tx.init(params).mu["embed"]
        MaskedNode()
    """


@dataclasses.dataclass(frozen=True)
class MatrixRule(Rule):
    """A rule that can read its parameter as matrices.

    Attributes:
        in_axes: The axes that together form a matrix's input dimension.
        out_axes: Those that form its output dimension. All other axes index independent matrices.
        split: How to cut a fused matrix.
        hyperball: Keep each matrix at its norm, and make the learning rate relative to that norm. There is no decay.
    """

    in_axes: MatrixAxes = -2
    out_axes: MatrixAxes = -1
    split: Split | None = None
    hyperball: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.split, Split | None):
            raise ValueError(f"split must be a Split(axis, sizes), but is {self.split!r}.")
        check_flag("hyperball", self.hyperball)

    def __str__(self) -> str:
        """As a user would write it, without the defaults."""
        given = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in given)})"

    @property
    def axes(self) -> tuple[int, ...]:
        """The input axes, then the output axes."""
        return as_tuple(self.in_axes) + as_tuple(self.out_axes)

    def for_shape(self, shape: tuple[int, ...]) -> "MatrixRule":
        in_axes = tuple(self._from_end(axis, shape) for axis in as_tuple(self.in_axes))
        out_axes = tuple(self._from_end(axis, shape) for axis in as_tuple(self.out_axes))
        axes = in_axes + out_axes
        if len(set(axes)) < len(axes):
            raise ValueError(f"{self} names an axis twice.")
        split = None
        if self.split:
            split = dataclasses.replace(self.split, axis=self._from_end(self.split.axis, shape))
            if split.axis not in axes:
                raise ValueError(f"{self} splits an axis that is in neither in_axes nor out_axes.")
            split.cut(shape[split.axis])  # Raises unless the sizes add up.
        return dataclasses.replace(self, in_axes=_unwrap(in_axes), out_axes=_unwrap(out_axes), split=split)

    def _from_end(self, axis: int, shape: tuple[int, ...]) -> int:
        if axis not in range(-len(shape), len(shape)):
            raise ValueError(f"{self} names axis {axis}, but the shape is {shape}.")
        return int(axis) % len(shape) - len(shape)

    def on_last_axes(self) -> "MatrixRule":
        """The rule for the same matrices, once `axes` have been moved to the end."""
        last_axes = tuple(range(-len(self.axes), 0))
        in_count = len(as_tuple(self.in_axes))
        split = None
        if self.split:
            split = dataclasses.replace(self.split, axis=last_axes[self.axes.index(self.split.axis)])
        return MatrixRule(last_axes[:in_count], last_axes[in_count:], split)


@dataclasses.dataclass(frozen=True)
class Muon(MatrixRule):
    """Orthogonalised momentum, on the matrices that `in_axes`, `out_axes` and `split` describe.

    Attributes:
        normuon: Also even out the sizes of the output neurons' updates (NorMuon, arXiv 2510.05491). It keeps one more
            number for each neuron, which decays by `normuon_beta`.

    Example:
        A convolution's height, width and input channels together are the matrix's input:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> print(jaxmuon.describe({"conv": jnp.zeros((3, 3, 2, 8))}, rules=jaxmuon.Muon(in_axes=(0, 1, 2))))
        path  shape         rule  matrices   lr_ratio  decay
        conv  (3, 3, 2, 8)  Muon  1 of 18x8  1         0.01
        Parameters: Muon 144
    """

    normuon: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("normuon", self.normuon)


@dataclasses.dataclass(frozen=True)
class AdamW(MatrixRule):
    """Adam with decoupled weight decay. Its axes matter only under `hyperball`, where a vector is one sphere.

    Example:
        A router with a name that `auto_rules` does not know:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"gate": jnp.zeros((4, 2)), "up": jnp.zeros((4, 8))}
        >>> print(jaxmuon.describe(params, rules=jaxmuon.by_path({"gate": jaxmuon.AdamW()})))
        path  shape   rule   matrices  lr_ratio  decay
        gate  (4, 2)  AdamW            1         0.01
        up    (4, 8)  Muon   1 of 4x8  1         0.01
        Parameters: AdamW 8, Muon 32
    """

    def for_shape(self, shape: tuple[int, ...]) -> MatrixRule:
        if not self.hyperball:
            return self
        if len(shape) < 2 and self.axes == (-2, -1):
            as_one_row = dataclasses.replace(self, in_axes=(), out_axes=(-1,) if shape else ())
            return as_one_row.for_shape(shape)
        return super().for_shape(shape)


def is_normuon(rule: Rule) -> TypeGuard[Muon]:
    return isinstance(rule, Muon) and rule.normuon


def as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, numbers.Number) else tuple(value)


def _unwrap(axes: tuple[int, ...]) -> MatrixAxes:
    """One axis is written bare, so that a checked `Muon()` still equals `Muon()`."""
    return axes[0] if len(axes) == 1 else axes
