"""Flax's boxes around parameters, Linen's `Partitioned` and NNX's `Variable`, and the axis names that they declare.

They are known by their public methods, so that the optimizer need not import Flax.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxmuon.optim.paths import leaves_by_path, map_with_path

AxisNames = tuple[str | None, ...]

_NNX_KEYS = ("out_sharding", "optimizer_sharding")  # The metadata by which `nnx.Optimizer` shards its state.


class MaskedNode(optax.MaskedNode):
    """optax's placeholder for the inside of an NNX box. It is stored just as optax's is.

    Under a mesh, `nnx.eval_shape` takes any boxed value without a `sharding` for an array, and fails on optax's.
    """

    __slots__ = ()
    sharding = PartitionSpec()


class DeclaredAxes:
    """Remembers the axis names that a transformation has seen.

    `nnx.Optimizer` shows the boxes to `init` but not to `update`, and Linen programs often unbox after `init`. The
    rules must not change then, and the state cannot carry the names without changing what checkpoints hold.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[str, tuple[int, ...]], AxisNames] = {}

    def of(self, params: PyTree) -> dict[str, AxisNames]:
        keys = {path: (path, jnp.shape(leaf)) for path, leaf in leaves_by_path(params).items()}
        self._seen |= {keys[path]: names for path, names in declared_axes(params).items() if path in keys}
        return {path: self._seen[key] for path, key in keys.items() if key in self._seen}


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
        metadata, copy = box.get_metadata(), jax.tree.map(lambda value: value, box)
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
