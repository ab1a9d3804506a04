"""What routing knows of a model: each leaf's names and shape, and its neighbours."""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import cast

from jaxmuon.optim.base.boxes import AxisNames
from jaxmuon.optim.base.rules import Muon, as_tuple

Shape = tuple[int, ...]
Keys = tuple[str, ...]

MATRIX_NAMES = "kernel", "weight", "w"
_VECTOR = re.compile(r"(.*_)?(scale|bias|gain|gamma|beta)(es|s)?|sinks|cls|(cls|class|mask|reg|register|dist)_tokens?")
_NUMBERED_BIAS = re.compile(r"b\d|b_(in|out|[QKVOU])")
_POSITION_BIAS = re.compile(r".*(attention|position|pos)_bias(_table)?")
_NORM = re.compile(r"norm(_?\d+)?$|^(norm_|ln(_|\d|$))", re.IGNORECASE)
_ADAPTER = re.compile(r"lora(_?[ab])?|default", re.IGNORECASE)  # PEFT calls its first adapter `default`.
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
# What people pass to `scan` as its `PARTITION_NAME`.
_SCANNED_AXIS = re.compile(r"(^|_)(layers?|blocks?|stack|scan|scanned)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Weight:
    """One layer's part of a leaf: `shape` and `axis_names` leave out the axes along which layers are scanned.

    Attributes:
        declared: The axis names in Flax's metadata.
        equinox_class: That of the module that holds it, if it is one of `equinox.nn`.
    """

    path: str
    leaf_shape: Shape
    declared: AxisNames = ()
    equinox_class: str = ""

    @functools.cached_property
    def keys(self) -> Keys:
        return tuple(re.split(r"[/.]", self.path))  # PyTorch joins them with dots.

    @property
    def name(self) -> str:
        return self.keys[-1]

    @functools.cached_property
    def module(self) -> Keys:
        """The path of the layer that it belongs to. A leaf with a name of its own, such as `wq`, is a layer itself."""
        keys = self.keys[:-1] if self.name in MATRIX_NAMES or self.is_bias else self.keys
        while self.is_adapter and keys and _ADAPTER.fullmatch(keys[-1]):
            keys = keys[:-1]
        return keys

    @property
    def layer(self) -> str:
        return self.module[-1] if self.module else ""

    @property
    def parent(self) -> Keys:
        return self.module[:-1]

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(self.leaf_shape[axis] for axis in self._own_axes)

    @property
    def axis_names(self) -> AxisNames:
        return tuple(self._all_names[axis] for axis in self._own_axes)

    @property
    def is_scanned(self) -> bool:
        return len(self.shape) < len(self.leaf_shape)

    @property
    def is_bias(self) -> bool:
        return self.name == "bias" or (self.name == "b" and len(self.leaf_shape) == 1)

    @property
    def is_adapter(self) -> bool:
        return "lora" in self.path.lower()

    @property
    def is_in_attention(self) -> bool:
        return any(_ATTENTION.search(key) for key in self.parent)

    @property
    def is_gain(self) -> bool:
        is_in_a_norm = self.name != "kernel" and _NORM.search(self.equinox_class or self.layer)
        return self.name == "scale" or bool(is_in_a_norm)

    @functools.cached_property
    def is_vector(self) -> bool:
        """By its rank or its name. A stack of them looks like a matrix."""
        is_named = _VECTOR.fullmatch(self.name) or _NUMBERED_BIAS.fullmatch(self.name)
        return len(self.shape) < 2 or self.is_gain or bool(is_named or _POSITION_BIAS.fullmatch(self.layer))

    def on_leaf(self, rule: Muon) -> Muon:
        """Turns a rule for `shape` into one for the whole leaf."""
        if not self.is_scanned:
            return rule
        in_axes, out_axes = ([self._own_axes[i] for i in as_tuple(axes)] for axes in (rule.in_axes, rule.out_axes))
        return cast(Muon, Muon(in_axes, out_axes).for_shape(self.leaf_shape))

    def scanned_along(self, axis: int) -> "Weight":
        names = list(self._all_names)
        names[axis] = "layers"
        return dataclasses.replace(self, declared=tuple(names))

    @functools.cached_property
    def _all_names(self) -> AxisNames:
        """Like a `PartitionSpec`, names may stop short of the last axes."""
        missing = len(self.leaf_shape) - len(self.declared)
        return (*self.declared, *[None] * missing) if missing >= 0 else (None,) * len(self.leaf_shape)

    @functools.cached_property
    def _own_axes(self) -> list[int]:
        axes = [axis for axis, name in enumerate(self._all_names) if not _SCANNED_AXIS.search(name or "")]
        is_misread = self.name == "kernel" and len(axes) < 2  # Its features have a name such as "hidden_layer".
        return list(range(len(self._all_names))) if is_misread else axes


class Model:
    """All leaves of a tree, by the modules that hold them.

    Attributes:
        weights: By path.
        matrices: Those that are no vectors.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = {weight.path: weight for weight in _with_scanned_axes(weights)}
        self.matrices = [weight for weight in self.weights.values() if not weight.is_vector]
        self._within = _by_ancestor(self.matrices)
        self._biases = {x.module: x for x in self.weights.values() if x.is_bias and not x.is_adapter}
        self._children = collections.defaultdict(list)
        for weight in self.matrices:
            self._children[weight.parent].append(weight)

    def bias(self, weight: Weight) -> Shape | None:
        """The shape of its layer's bias, if that is in the tree and can be compared with its own."""
        bias = self._biases.get(weight.module) if weight.name in MATRIX_NAMES and not weight.is_adapter else None
        return bias.shape if bias and bias.is_scanned == weight.is_scanned else None

    def within(self, module: Keys) -> list[Weight]:
        """The matrices in a module, at any depth."""
        return self._within.get(module, [])

    def siblings(self, weight: Weight) -> list[Weight]:
        """The matrices of the other layers in its layer's parent, without adapters."""
        return [x for x in self._children[weight.parent] if x.module != weight.module and not x.is_adapter]


def _by_ancestor(weights: Sequence[Weight]) -> Mapping[Keys, list[Weight]]:
    within = collections.defaultdict(list)
    for weight in weights:
        for depth in range(len(weight.module)):
            within[weight.module[:depth]].append(weight)
    return within


def _with_scanned_axes(weights: Sequence[Weight]) -> list[Weight]:
    """Finds the scanned modules that declare no axis for it. The outermost counts."""
    found = {}
    for module, members in sorted(_by_ancestor(weights).items(), key=lambda item: len(item[0])):
        if not module or members[0].path in found:  # The few leaves of a partial tree may agree by chance.
            continue
        axis = _scanned_axis(members)
        if axis is not None:
            found |= {weight.path: weight.scanned_along(axis) for weight in members}
    return [found.get(weight.path, weight) for weight in weights]


def _scanned_axis(members: Sequence[Weight]) -> int | None:
    """All leaves of a scanned module have one size along that axis, and its vectors have a second axis."""
    if any(x.is_scanned or len(x.shape) < 2 for x in members) or len({x.module for x in members}) < 2:
        return None
    flat = [x for x in members if len(x.shape) == 2]
    if not flat or len(flat) == len(members) or any(x.name == "kernel" for x in flat):
        return None
    shares_first, shares_second = (len({x.shape[axis] for x in members}) == 1 for axis in (0, 1))
    has_gains = any(x.is_gain for x in flat)
    has_few_layers = all(1 < layers < features for layers, features in (x.shape for x in flat))
    if shares_first and (has_few_layers or (has_gains and not shares_second)):
        return 0
    return 1 if shares_second and has_gains and not shares_first else None  # As MaxText scans.
