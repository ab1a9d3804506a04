"""Converts between the plain model's trees and the stacks, also where an optimizer's state holds them.

A variable's entry in such a tree is itself a pytree: an array, several, or none, as `optax.MaskedNode` is.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from pipeline.stacks.layers import Role, path_of
from pipeline.stacks.storage import STAGE, Storage

_Shape = tuple[int, ...]
_PLACEHOLDER = (1,)  # The shape of the moments that optax's Adafactor does not use, whatever the weight's.


def stack(storage: Storage, tree: PyTree) -> PyTree:
    """Stacks `tree` if it is a plain tree, and else every plain tree in it."""
    tree = nnx.as_pure(tree)

    def is_plain(node: Any) -> bool:
        return not storage.variables.keys().isdisjoint(_flatten(storage, node))

    def convert(node: Any) -> Any:
        if is_plain(node):
            return stack_entries(storage, _entries(storage, node))
        return _onto_mesh(storage, node, PartitionSpec())

    if isinstance(tree, Mapping) and not tree:
        return {}
    if is_plain(tree):
        entries = _entries(storage, tree)
        _check_complete(storage, entries)
        _check_shapes(storage, entries)
        return stack_entries(storage, entries)
    _check_holds_any(tree, is_plain, "a variable of the pipeline's layers")
    return jax.tree.map(convert, tree, is_leaf=is_plain)


def unstack(storage: Storage, tree: PyTree) -> PyTree:
    """Unstacks `tree` if it is a dict of stacks, and else every such dict in it."""

    def is_stacked(node: Any) -> bool:
        return isinstance(node, Mapping) and not storage.members.keys().isdisjoint(node)

    if isinstance(tree, Mapping) and not tree:
        return storage.plain_tree({})
    check_layout(storage, tree)
    _check_holds_any(tree, is_stacked, "a stack of this pipeline")
    return jax.tree.map(lambda node: _unstack(storage, node) if is_stacked(node) else node, tree, is_leaf=is_stacked)


def check_layout(storage: Storage, tree: PyTree) -> None:
    """Refuses a tree that holds stacks of another layout, anywhere in it."""
    storage.check_names({getattr(key, "key", None) for keys, _ in jax.tree.leaves_with_path(tree) for key in keys})


def renamed(tree: PyTree, names: Mapping[str, str]) -> PyTree:
    """With these new keys in every dict of stacks."""

    def has_any(node: Any) -> bool:
        return isinstance(node, Mapping) and not names.keys().isdisjoint(node)

    def rename(node: Any) -> Any:
        return {names.get(key, key): value for key, value in node.items()} if has_any(node) else node

    return jax.tree.map(rename, tree, is_leaf=has_any)


def stack_entries(storage: Storage, entries: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Builds the stacks of entries that are given by plain path."""
    entries = {path: _ready_to_stack(storage, path, entry) for path, entry in entries.items()}
    stacks = list(storage.shardings(entries))
    for name in stacks:
        _check_alike(storage.members[name], entries)
        _check_placeholders(storage, name, entries)

    def stack_all(entries: Mapping[str, PyTree]) -> dict[str, PyTree]:
        return {
            name: jax.tree.map(functools.partial(_join, storage, name), *map(entries.get, storage.members[name]))
            for name in stacks
        }

    shardings = {
        name: jax.tree.map(functools.partial(_stack_sharding, storage, name), entries[storage.members[name][0]])
        for name in stacks
    }
    return jax.jit(stack_all, out_shardings=shardings)(entries)


def leaves_by_path(storage: Storage, tree: PyTree) -> dict[str, Any]:
    """Flattens a plain tree, boxed or not, with a leaf for all the parameters, all the state, or both."""
    leaves = {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(nnx.as_pure(tree))}
    if "" in leaves:
        raise ValueError(f"Expected a tree with a leaf for each variable, as jaxmuon.resolve gives, not {tree!r}.")
    _check_known(storage, leaves)
    _check_complete(storage, leaves)
    return leaves


def _unstack(storage: Storage, stacked: Mapping[str, PyTree]) -> nnx.State:
    unknown = stacked.keys() - storage.members.keys()
    if unknown:
        raise ValueError(f"{min(unknown)} is not a stack of this pipeline.")

    def split(name: str, entry: PyTree) -> dict[str, PyTree]:
        leaves, structure = jax.tree.flatten(entry)
        parts = [_split(storage, name, leaf) for leaf in leaves]
        return {path: structure.unflatten(part[path] for part in parts) for path in storage.members[name]}

    parts = jax.jit(lambda stacked: [split(name, entry) for name, entry in stacked.items()])(dict(stacked))
    return storage.plain_tree({path: entry for part in parts for path, entry in part.items()})


def _split(storage: Storage, name: str, array: Array) -> dict[str, Array]:
    """Each variable's part of an array of the stack `name`."""
    paths = storage.members[name]
    leading = storage.leading_shape(name)
    if not leading or array.shape == _PLACEHOLDER:
        return dict.fromkeys(paths, array)
    if array.shape[:2] != leading:
        raise ValueError(
            f"{name} has shape {array.shape}, which does not lead with this pipeline's {leading} stages and slots. "
            "It is from another layout, or it is an optimizer's statistic of the whole stack, which no layer owns."
        )
    spec = _fit(storage, paths[0], storage.specs[paths[0]], array.shape[2:])
    on_every_stage = jax.device_put(array, NamedSharding(storage.mesh, PartitionSpec(None, None, *spec)))
    return {path: on_every_stage[storage.position(path)] for path in paths}


def _join(storage: Storage, name: str, *arrays: Array) -> Array:
    paths = storage.members[name]
    if _is_placeholder(storage, paths[0], arrays[0].shape):
        return arrays[0]
    return storage.arrange(name, dict(zip(paths, arrays, strict=True)), jnp)


def _stack_sharding(storage: Storage, name: str, member: Any) -> NamedSharding:
    path = storage.members[name][0]
    shape = jnp.shape(member)
    if _is_placeholder(storage, path, shape):
        return NamedSharding(storage.mesh, PartitionSpec())
    leading = (STAGE, None) if storage.leading_shape(name) else ()
    return NamedSharding(storage.mesh, PartitionSpec(*leading, *_fit(storage, path, storage.held_spec(path), shape)))


def _is_placeholder(storage: Storage, path: str, shape: _Shape) -> bool:
    return shape == _PLACEHOLDER != storage.variables[path].shape


def _fit(storage: Storage, path: str, spec: PartitionSpec, shape: _Shape) -> PartitionSpec:
    """A variable's spec, for a moment of this shape: it is sharded along the axes that have the variable's size."""
    own = storage.variables[path].shape
    if len(shape) != len(own):
        return PartitionSpec()
    return PartitionSpec(*(axes if shape[axis] == own[axis] else None for axis, axes in enumerate(spec)))


def _ready_to_stack(storage: Storage, path: str, entry: PyTree) -> PyTree:
    def ready(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise ValueError(f"{path} is abstract, so it has no value to stack.")
        return _onto_mesh(storage, leaf, _fit(storage, path, storage.specs[path], jnp.shape(leaf)))

    return jax.tree.map(ready, entry)


def _onto_mesh(storage: Storage, leaf: Any, spec: PartitionSpec) -> Any:
    """Moves an array that is committed elsewhere, as one from another pipeline is. `jit` would refuse it."""
    is_committed = isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.committed
    if is_committed and isinstance(storage.mesh, Mesh) and getattr(leaf.sharding, "mesh", None) != storage.mesh:
        return jax.device_put(leaf, NamedSharding(storage.mesh, spec))
    return leaf


def _flatten(storage: Storage, tree: PyTree) -> dict[str, PyTree]:
    """By path: the entries of variables, the nodes that are empty, and any other leaves."""

    def stops_at(keys: tuple[Any, ...], node: Any) -> bool:
        return _is_empty(node) or path_of(keys) in storage.variables

    return {path_of(keys): node for keys, node in jax.tree.leaves_with_path(tree, stops_at, is_leaf_takes_path=True)}


def _entries(storage: Storage, tree: PyTree) -> dict[str, PyTree]:
    """The entries of a plain tree by path. An empty node may stand for a whole module, as `optax.masked` allows."""
    nodes = _flatten(storage, tree)
    filled = [path for path, node in nodes.items() if not _is_empty(node)]
    _check_known(storage, filled)
    roles = {storage.variables[path].role for path in filled} or {Role.PARAM}
    entries = {}
    for path, variable in storage.variables.items():
        prefixes = (path_of(variable.keys[:length]) for length in range(len(variable.keys), 0, -1))
        nearest = next((prefix for prefix in prefixes if prefix in nodes), None)
        if nearest is not None and variable.role in roles:
            entries[path] = nodes[nearest]
    return entries


def _is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, tuple) and not node)


def _check_holds_any(tree: PyTree, is_wanted: Callable[[Any], bool], wanted: str) -> None:
    """Refuses arrays among which there is nothing to convert. A state of counts alone has nothing either."""
    nodes = jax.tree.leaves_with_path(tree, is_wanted)
    if not any(is_wanted(node) for _, node in nodes):
        for keys, leaf in nodes:
            if jnp.shape(leaf):
                raise ValueError(f"{path_of(keys) or 'An array'} is not {wanted}.")


def _check_known(storage: Storage, paths: Collection[str]) -> None:
    unknown = set(paths) - storage.variables.keys()
    if unknown:
        raise ValueError(f"{min(unknown)} is not a variable of the pipeline's layers.")


def _check_complete(storage: Storage, paths: Collection[str]) -> None:
    roles = {storage.variables[path].role for path in paths}
    missing = [path for role in roles for path in storage.with_role(role) if path not in paths]
    if missing:
        raise ValueError(f"The tree has no entry for {missing[0]}.")


def _check_shapes(storage: Storage, entries: Mapping[str, PyTree]) -> None:
    """A tree by itself most likely holds weights. It may also be a moment that is averaged along some of their axes."""
    for path, entry in entries.items():
        own = storage.variables[path].shape
        for shape in map(jnp.shape, jax.tree.leaves(entry)):
            if len(shape) != len(own) or any(size not in (1, full) for size, full in zip(shape, own, strict=True)):
                raise ValueError(
                    f"{path} has shape {shape}, but the layer's has {own}. If it is a moment, pass the whole state."
                )


def _check_alike(paths: list[str], entries: Mapping[str, PyTree]) -> None:
    """The members of a stack need the same moments."""
    missing = [path for path in paths if path not in entries]
    if missing:
        raise ValueError(f"The tree has no entry for {missing[0]}.")

    def form(path: str) -> tuple[Any, list[_Shape]]:
        leaves, structure = jax.tree.flatten(entries[path])
        return structure, [jnp.shape(leaf) for leaf in leaves]

    first, *others = paths
    for path in others:
        if form(path) != form(first):
            shapes = [jax.tree.map(jnp.shape, entries[each]) for each in (first, path)]
            raise ValueError(
                f"{first} and {path} share a stack, so their entries must be alike, but they are {shapes[0]} and "
                f"{shapes[1]}. An optimizer must give both the same rule."
            )


def _check_placeholders(storage: Storage, name: str, entries: Mapping[str, PyTree]) -> None:
    """A stack keeps one placeholder for all its members, so one that holds a value of its own would lose it."""
    paths = storage.members[name] if storage.leading_shape(name) else []
    for path in paths:
        for leaf in jax.tree.leaves(entries[path]):
            if _is_placeholder(storage, path, jnp.shape(leaf)) and not isinstance(leaf, Tracer) and np.any(leaf):
                raise ValueError(f"{path} has a moment of one number for the whole weight, which a stack cannot keep.")
