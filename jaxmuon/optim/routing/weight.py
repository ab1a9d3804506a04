"""What routing knows of a leaf, and what it says of one that it cannot read."""

import collections
import dataclasses
import fnmatch
import glob
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import cast

from jaxmuon.optim.boxes import AxisNames
from jaxmuon.optim.rules import Muon, Rule, as_tuple

Shape = tuple[int, ...]

STACK = "a stack of matrices"
# What people pass to `scan` as its `PARTITION_NAME`.
_SCANNED_AXIS = re.compile(r"(^|_)(layers?|blocks?|stack|scan|scanned)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Weight:
    """One layer's part of a leaf: `shape` and `axis_names` leave out the axes that it declares to be scanned."""

    path: str
    shapes: Mapping[str, Shape]
    declared: Mapping[str, AxisNames]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def layer(self) -> str:
        """The name of the module that holds it."""
        return posixpath.basename(posixpath.dirname(self.path))

    @property
    def shape(self) -> Shape:
        return tuple(self.shapes[self.path][axis] for axis in self._own_axes)

    @property
    def axis_names(self) -> AxisNames:
        return tuple(self._all_names[axis] for axis in self._own_axes)

    @property
    def is_scanned(self) -> bool:
        return len(self._own_axes) < len(self._all_names)

    @property
    def bias(self) -> Shape | None:
        return self.neighbour(posixpath.join(posixpath.dirname(self.path), "bias"))

    def neighbour(self, path: str) -> Shape | None:
        """Another leaf's shape, if it is in the tree and can be compared with this one's."""
        other = dataclasses.replace(self, path=path)
        return other.shape if path in self.shapes and other.is_scanned == self.is_scanned else None

    def on_leaf(self, rule: Muon) -> Muon:
        """Turns a rule for `shape` into one for the whole leaf."""
        if not self.is_scanned:
            return rule
        in_axes, out_axes = ([self._own_axes[i] for i in as_tuple(axes)] for axes in (rule.in_axes, rule.out_axes))
        return cast(Muon, Muon(in_axes, out_axes).for_shape(self.shapes[self.path]))

    @property
    def _all_names(self) -> AxisNames:
        """Like a `PartitionSpec`, names may stop short of the last axes."""
        rank, names = len(self.shapes[self.path]), self.declared.get(self.path, ())
        return (*names, *[None] * (rank - len(names))) if len(names) <= rank else (None,) * rank

    @property
    def _own_axes(self) -> list[int]:
        axes = [axis for axis, name in enumerate(self._all_names) if not _SCANNED_AXIS.search(name or "")]
        is_misread = self.name in ("kernel", "w") and len(axes) < 2  # Its features have a name such as "hidden_layer".
        return list(range(len(self._all_names))) if is_misread else axes


@dataclasses.dataclass(frozen=True)
class Unclear:
    """A leaf that can be read in several ways.

    Attributes:
        readings: Each is a rule and what the leaf then is, the likeliest first.
        is_assumed: Whether the first is taken, with a warning. Programs that rightly rely on it must keep working.
    """

    readings: tuple[tuple[Rule, str], ...]
    is_assumed: bool = False


def perhaps_a_stack(*others: tuple[Rule, str]) -> Unclear:
    return Unclear(((Muon(), STACK), *others), is_assumed=True)


def describe_unclear(unclear: Mapping[str, Unclear], shapes: Mapping[str, Shape]) -> str:
    """Names every unclear leaf, and writes out a `by_path` that covers them."""
    lines = []
    for pattern, paths in _globs(unclear, shapes).items():
        (rule, meaning), *others = unclear[paths[0]].readings
        otherwise = "".join(f"; {other} if it is {what}" for other, what in others)
        lines.append(f"    {pattern!r}: {rule},  # if {shapes[paths[0]]} is {meaning}{otherwise}\n")
    return (
        f"Cannot tell which axes of {', '.join(unclear)} form a matrix. Give it a rule, in each case, which may also "
        f"be AdamW():\nrules=by_path({{\n{''.join(lines)}}})"
    )


def _globs(unclear: Mapping[str, Unclear], all_paths: Collection[str]) -> dict[str, list[str]]:
    """Numbered layers share a glob, unless it would match a leaf that reads otherwise."""
    alike = collections.defaultdict(list)
    for path, readings in unclear.items():
        alike[re.sub(r"\d+", "*", glob.escape(path)), readings].append(path)
    globs = {}
    for (pattern, _), paths in alike.items():
        if len(paths) > 1 and sum(fnmatch.fnmatchcase(path, pattern) for path in all_paths) == len(paths):
            globs[pattern] = paths
        else:
            globs |= {glob.escape(path): [path] for path in paths}
    return globs
