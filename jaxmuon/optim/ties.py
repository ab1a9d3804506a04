"""Weights that a tree holds more than once."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxmuon.optim.checks import is_traced
from jaxmuon.optim.paths import closest, leaves_by_path, map_with_path
from jaxmuon.optim.sharding import shard_like, varying_axes


@dataclasses.dataclass(frozen=True)
class Transposed:
    """A copy that holds its weight with the last two axes swapped."""

    path: str


@dataclasses.dataclass(frozen=True)
class Ties:
    """Names the leaves that are copies of one weight. A shared NNX `Param` is one leaf, and needs no tie.

    Attributes:
        groups: For each weight, the paths of its copies. The first owns it, and its options and name apply.
        synced: False if each copy's gradient is its share, as `jax.grad` gives it, so that they must be summed. True if
            each already holds the total, as in Paddle, so that the owner's alone counts.
        axis_name: Inside `shard_map`, a mesh axis along which every device has its own copy of these leaves. Without
            it, a leaf that differs between devices is taken to be sharded.
    """

    groups: Sequence[Sequence[str | Transposed]]
    _: dataclasses.KW_ONLY
    synced: bool = False
    axis_name: str | None = None

    def __post_init__(self) -> None:
        for group in self.groups:
            if not isinstance(group, list | tuple) or len(group) < (1 if self.axis_name else 2):
                raise ValueError(f"Ties needs a list of two or more paths for each weight, but has {group!r}.")
            if not isinstance(group[0], str):
                raise ValueError(f"Ties needs a plain path first, as the owner, but has {group[0]!r}.")
        object.__setattr__(self, "groups", tuple(map(tuple, self.groups)))
        paths = [_path(copy) for group in self.groups for copy in group]
        if repeated := [path for path in paths if paths.count(path) > 1]:
            raise ValueError(f"Ties names {repeated[0]} twice. List all copies of a weight in one group.")


def deduplicate(grads: optax.Updates, ties: Ties) -> optax.Updates:
    """Returns one leaf per weight: each owner holds the whole gradient, and the other copies are None."""
    totals: dict[str, Array | None] = dict.fromkeys(owner_of_copies(ties))
    for owner, copies in _copies(grads, ties).items():
        wide = [copy.astype(jnp.promote_types(copy.dtype, jnp.float32)) for copy in copies]
        total = wide[0] if ties.synced else sum(wide[1:], wide[0])
        totals[owner] = _across_devices(total, ties).astype(copies[0].dtype)
    return map_with_path(lambda path, leaf: totals.get(path, leaf), grads)


def tied(tx: optax.GradientTransformation, ties: Ties) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` once per weight, on the deduplicated tree, and gives every copy the same update.

    Copies that start equal therefore stay bit-identical. The state is that of `tx`.
    """
    inner = optax.with_extra_args_support(tx)

    def owners(params: optax.Params) -> optax.Params:
        return deduplicate(params, dataclasses.replace(ties, synced=True))  # Every copy of a weight holds all of it.

    def init(params: optax.Params) -> optax.OptState:
        if not jax.tree.leaves(params):
            return inner.init(params)  # `optax.tree_map_params` calls this on a placeholder.
        _warn_of_unequal_copies(params, ties)
        return inner.init(owners(params))

    def update(updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any) -> tuple[optax.Updates, Any]:
        results, state = inner.update(
            deduplicate(updates, ties), state, None if params is None else owners(params), **extra_args
        )
        by_path = leaves_by_path(results)
        by_path |= {_path(copy): _orient(by_path[_path(group[0])], copy) for group in ties.groups for copy in group}
        return map_with_path(lambda path, leaf: shard_like(by_path[path], leaf), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def owner_of_copies(ties: Ties) -> dict[str, str]:
    """Maps the path of each copy that is not an owner to its owner's."""
    return {_path(copy): _path(owner) for owner, *copies in ties.groups for copy in copies}


def _copies(tree: PyTree, ties: Ties) -> dict[str, list[Array]]:
    """Each weight's copies, under the owner's path and laid out as the owner is."""
    leaves, weights = leaves_by_path(tree), {}
    for group in ties.groups:
        for path in map(_path, group):
            if path not in leaves:
                raise ValueError(f"Ties names {path}, which is no leaf. The closest is {closest(path, leaves)}.")
        owner, *others = copies = [_orient(jnp.asarray(leaves[_path(copy)]), copy) for copy in group]
        for name, copy in zip(group[1:], others, strict=True):
            if (copy.shape, copy.dtype, varying_axes(copy)) != (owner.shape, owner.dtype, varying_axes(owner)):
                raise ValueError(f"Ties joins {group[0]}, {jax.typeof(owner)}, and {name}, {jax.typeof(copy)}.")
        weights[_path(group[0])] = [shard_like(copy, owner) for copy in copies]
    return weights


def _across_devices(x: Array, ties: Ties) -> Array:
    if ties.axis_name is None:
        return x
    index = jax.lax.axis_index(ties.axis_name)
    if varying_axes(index) and ties.axis_name not in varying_axes(x):
        return x  # JAX knows that all devices hold the same value, which is then the total.
    return jax.lax.psum(jnp.where(index == 0, x, 0) if ties.synced else x, ties.axis_name)


def _warn_of_unequal_copies(params: optax.Params, ties: Ties) -> None:
    for owner, copies in _copies(params, ties).items():
        equal = [jnp.array_equal(copies[0], copy) for copy in copies[1:]]
        if not all(is_traced(same) or same for same in equal):
            warnings.warn(f"The copies of {owner} differ, and equal updates will keep them apart.", stacklevel=3)


def _orient(x: Array, copy: str | Transposed) -> Array:
    if isinstance(copy, Transposed) and x.ndim < 2:
        raise ValueError(f"Ties has {copy}, but its shape is {x.shape}.")
    return x.mT if isinstance(copy, Transposed) else x


def _path(copy: str | Transposed) -> str:
    return copy.path if isinstance(copy, Transposed) else copy
