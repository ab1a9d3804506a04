"""A tree that holds stacks, such as weights and an optimizer's state, as `{part: {stack: array}}`."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from pipeline.stacks.storage import Place

__all__ = [
    "UNSTACKED",
    "Parts",
    "Slot",
    "join_parts",
    "leading_axes",
    "members_of",
    "slot_of",
    "split_into_parts",
    "with_shardings",
]

Parts = dict[str, dict[str, Any]]
"""A part is the path of a dict of stacks, such as `params` or `optimizer/muon/mu`."""
Slot = tuple[int, ...]
"""A weight's index in its stack: `(stage, slot)`, or `()` if it is tied."""

UNSTACKED = "unstacked"
"""The part that has, by path, the leaves that belong to no weight, such as a count of steps."""
_ROOT = "stacks"  # The part of a tree that is itself a dict of stacks.


def split_into_parts(tree: PyTree, stacks: Collection[str]) -> Parts:
    parts: Parts = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        part, name = _locate(keys, stacks)
        parts.setdefault(part, {})[name] = leaf
    return parts


def join_parts(parts: Parts, like: PyTree, stacks: Collection[str]) -> PyTree:
    def leaf(keys: tuple[Any, ...], _: Any) -> Any:
        part, name = _locate(keys, stacks)
        return parts[part][name]

    return jax.tree.map_with_path(leaf, like)


def with_shardings(
    tree: PyTree, stacks: Mapping[str, Any], places: Mapping[str, Place], mesh: Mesh | AbstractMesh
) -> PyTree:
    """Shards each abstract leaf as its stack is, along the axes that have the stack's size."""
    leading = {place.stack: leading_axes(place) for place in places.values()}

    def shard(keys: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        part, name = _locate(keys, stacks)
        spec = []
        if part != UNSTACKED and not _is_placeholder(leaf.shape, stacks[name].shape):
            stack = stacks[name]
            count = leading[name]
            if leaf.shape[:count] != stack.shape[:count]:  # Its values would then depend on the layout.
                raise ValueError(f"{part} of {name} has shape {leaf.shape}, and so no entry for each of its layers.")
            sizes = zip(stack.sharding.spec, stack.shape, leaf.shape, strict=False)
            spec = [axes if size == own_size else None for axes, size, own_size in sizes]
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map_with_path(shard, tree)


def _is_placeholder(shape: tuple[int, ...], stack_shape: tuple[int, ...]) -> bool:
    """optax's Adafactor keeps one zero for each moment that it does not use."""
    return shape == (1,) != stack_shape


def leading_axes(place: Place) -> int:
    """A stack has `[stage, slot]` before a variable's own axes, unless the variable is tied."""
    return len(slot_of(place))


def slot_of(place: Place) -> Slot:
    return () if place.stage is None or place.slot is None else (place.stage, place.slot)


def members_of(places: Mapping[str, Place]) -> dict[str, dict[str, Place]]:
    """For each stack, its variables' places by path."""
    members: dict[str, dict[str, Place]] = {}
    for path, place in places.items():
        members.setdefault(place.stack, {})[path] = place
    return members


def _locate(keys: tuple[Any, ...], stacks: Collection[str]) -> tuple[str, str]:
    """A leaf's part, and its name in that part."""
    names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    for stack in (name for name in names if name in stacks):
        return "/".join(name for name in names if name != stack) or _ROOT, stack
    return UNSTACKED, "/".join(names)
