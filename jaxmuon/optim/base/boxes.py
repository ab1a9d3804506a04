"""Flax's boxes around parameters, Linen's `Partitioned` and NNX's `Variable`, and the axis names that they declare.

They are known by their public methods, so that the optimizer need not import Flax.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxmuon.optim.base.paths import leaves_by_path, map_with_path

AxisNames = tuple[str | None, ...]
_Leaf = tuple[str, tuple[int, ...]]  # Its path and shape.

_NNX_KEYS = ("out_sharding", "optimizer_sharding")  # The metadata by which `nnx.Optimizer` shards its state.


class MaskedNode(optax.MaskedNode):
    """optax's placeholder for the inside of an NNX box. It is stored just as optax's is.

    Under a mesh, `nnx.eval_shape` takes any boxed value without a `sharding` for an array, and fails on optax's.
    """

    __slots__ = ()
    sharding = PartitionSpec()


class DeclaredAxes:
    """Remembers the axis names that a transformation's `init` has seen.

    `nnx.Optimizer` shows the boxes to `init` but not to `update`, and Linen programs often unbox after `init`. The
    rules must not change then, and the state cannot carry the names without changing what checkpoints hold.

    `optax.inject_hyperparams` builds a new transformation for each call. So one whose own `init` has not run goes by
    the last `init` in this process on a tree with the very same paths and shapes.
    """

    _last_by_tree: ClassVar[dict[frozenset[_Leaf], dict[_Leaf, AxisNames]]] = {}

    def __init__(self) -> None:
        self._seen: dict[_Leaf, AxisNames] | None = None

    def remember(self, params: PyTree) -> None:
        leaves = _leaves(params)
        declared = declared_axes(params)
        self._seen = (self._seen or {}) | {leaf: declared[leaf[0]] for leaf in leaves if leaf[0] in declared}
        if self._seen:
            self._last_by_tree[leaves] = self._seen
        else:
            self._last_by_tree.pop(leaves, None)

    def of(self, params: PyTree) -> dict[str, AxisNames]:
        leaves = _leaves(params)
        seen = self._last_by_tree.get(leaves, {}) if self._seen is None else self._seen
        return {path: names for (path, shape), names in seen.items() if (path, shape) in leaves} | declared_axes(params)


def _leaves(params: PyTree) -> frozenset[_Leaf]:
    return frozenset((path, jnp.shape(leaf)) for path, leaf in leaves_by_path(params).items())


def declared_axes(params: PyTree) -> dict[str, AxisNames]:
    """The axis names of each leaf that has any. An axis that is sharded over several mesh axes has no name."""
    declared = {}
    for path, box in leaves_by_path(params, is_leaf=_is_box).items():
        if _is_box(box):
            names = _entries(box.get_metadata().get("out_sharding") if _is_nnx(box) else box.names)
            declared[path] = tuple(name if isinstance(name, str) else None for name in names)
    return declared


def with_nnx_placeholders(state: PyTree) -> PyTree:
    """Puts `MaskedNode` in place of optax's, in NNX boxes only."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def in_box(node: Any) -> Any:
        if not _is_nnx(node):
            return node
        return jax.tree.map(lambda value: MaskedNode() if is_masked(value) else value, node, is_leaf=is_masked)

    return jax.tree.map(in_box, state, is_leaf=_is_nnx)


def without_axis_names(state: PyTree, axes: Mapping[str, Collection[int]]) -> PyTree:
    """Unnames these axes of the boxes at these paths, or Flax would shard axes that a moment has reduced to size 1."""

    def unnamed(path: str, box: Any) -> Any:
        if path not in axes or not _is_box(box):
            return box

        def blank(names: Any) -> Any:
            entries = [None if axis in axes[path] else name for axis, name in enumerate(_entries(names))]
            if isinstance(names, NamedSharding):
                return names.update(spec=PartitionSpec(*entries))
            return PartitionSpec(*entries) if isinstance(names, PartitionSpec) else tuple(entries)

        if not _is_nnx(box):
            return box.replace(names=blank(box.names))
        metadata = box.get_metadata()
        copy = jax.tree.map(lambda value: value, box)
        for key in _NNX_KEYS:
            if metadata.get(key):
                copy.set_metadata(key, blank(metadata[key]))
        return copy

    return map_with_path(unnamed, state, is_leaf=_is_box) if axes else state


def _entries(names: Any) -> tuple[Any, ...]:
    names = names.spec if isinstance(names, NamedSharding) else names
    return tuple(names) if isinstance(names, tuple | list | PartitionSpec) else ()


def _is_box(node: Any) -> bool:
    return _is_nnx(node) or (hasattr(type(node), "replace_boxed") and hasattr(node, "names"))


def _is_nnx(node: Any) -> bool:
    return hasattr(type(node), "get_metadata") and hasattr(type(node), "set_metadata")
