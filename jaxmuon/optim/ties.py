"""Weights that a tree holds more than once."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PyTree, Shaped

from jaxmuon.optim.base.checks import is_traced
from jaxmuon.optim.base.gradients import paths_of_none
from jaxmuon.optim.base.paths import closest, leaves_by_path, map_with_path
from jaxmuon.optim.base.sharding import shard_like, varying_axes
from jaxmuon.optim.options.from_config import plain
from jaxmuon.optim.routing.copies import Copy, hiding


@dataclasses.dataclass(frozen=True)
class Transposed:
    """A copy that holds its weight with the last two axes swapped.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> grads = {"embed": jnp.array([[1.0, 2.0]]), "head": jnp.array([[10.0], [20.0]])}
        >>> ties = jaxmuon.Ties([["embed", jaxmuon.Transposed("head")]])
        >>> jaxmuon.deduplicate(grads, ties)["embed"].tolist()
        [[11.0, 22.0]]
    """

    path: str


@dataclasses.dataclass(frozen=True)
class Ties:
    """Names the leaves that are copies of one weight. A shared NNX `Param` is one leaf, and needs no tie.

    Attributes:
        groups: For each weight, the paths of its copies. The first owns it, and its options apply. A config writes
            `Transposed(path)` as `{"transposed": path}`.
        synced: False if each copy's gradient is its share, as `jax.grad` gives it, so that they must be summed. True if
            each already holds the total, as in Paddle, so that the owner's alone counts.
        axis_name: Inside `shard_map`, a mesh axis along which every device has its own copy of these leaves. Without
            it, a leaf that differs between devices is taken to be sharded.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> grads = {"embed": jnp.array([3.0, 4.0]), "head": jnp.array([3.0, 4.0])}
        >>> round(float(jaxmuon.global_norm(grads, jaxmuon.Ties([["embed", "head"]]))))
        10
        >>> round(float(jaxmuon.global_norm(grads, jaxmuon.Ties([["embed", "head"]], synced=True))))
        5
    """

    groups: Sequence[Sequence[Any]]
    _: dataclasses.KW_ONLY
    synced: bool = False
    axis_name: str | None = None

    def __post_init__(self) -> None:
        fewest_paths = 1 if self.axis_name else 2  # Along a mesh axis, one path already names several copies.
        groups = plain(self.groups)
        for group in groups:
            if not isinstance(group, list) or len(group) < fewest_paths:
                raise ValueError(f"Ties needs a list of two or more paths for each weight, but has {group!r}.")
            if not isinstance(group[0], str):
                raise ValueError(f"Ties needs a plain path first, as the owner, but has {group[0]!r}.")
        object.__setattr__(self, "groups", tuple(tuple(map(_as_copy, group)) for group in groups))
        paths = [_path(copy) for group in self.groups for copy in group]
        repeated = [path for path in paths if paths.count(path) > 1]
        if repeated:
            raise ValueError(f"Ties names {repeated[0]} twice. List all copies of a weight in one group.")


def deduplicate(grads: PyTree, ties: Ties) -> PyTree:
    """Returns one leaf per weight: each owner holds the whole gradient, and the other copies are None.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> grads = {"embed": jnp.array([3.0, 0.0]), "head": jnp.array([1.0, 3.0])}
        >>> totals = jaxmuon.deduplicate(grads, jaxmuon.Ties([["embed", "head"]]))
        >>> totals["embed"].tolist(), totals["head"]
        ([4.0, 3.0], None)
    """
    totals: dict[str, Array | None] = dict.fromkeys(copies_of(ties))
    for owner, copies in _copies_by_owner(grads, ties).items():
        wide = [copy.astype(jnp.promote_types(copy.dtype, jnp.float32)) for copy in copies]
        total = wide[0] if ties.synced else functools.reduce(operator.add, wide)
        totals[owner] = _total_across_devices(total, ties).astype(copies[0].dtype)
    return map_with_path(lambda path, leaf: totals.get(path, leaf), grads)


def tied(tx: optax.GradientTransformation, ties: Ties) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` once per weight, on the deduplicated tree, and gives every copy the same update.

    Copies therefore stay bit-identical. `init` refuses copies that differ. The state is that of `tx`.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxmuon
        >>> params = {"embed": jnp.zeros(2), "head": jnp.zeros(2)}
        >>> grads = {"embed": jnp.array([3.0, 0.0]), "head": jnp.array([1.0, 3.0])}
        >>> tx = jaxmuon.tied(optax.sgd(1.0), jaxmuon.Ties([["embed", "head"]]))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> updates["embed"].tolist(), updates["head"].tolist()
        ([-4.0, -3.0], [-4.0, -3.0])
    """
    inner = optax.with_extra_args_support(tx)

    def owners(params: PyTree) -> PyTree:
        return deduplicate(params, dataclasses.replace(ties, synced=True))  # Every copy of a weight holds all of it.

    def init(params: PyTree) -> PyTree:
        if not jax.tree.leaves(params):
            return inner.init(params)  # `optax.tree_map_params` calls this on a placeholder.
        _check_equal_copies(params, ties)
        with hiding(copies_of(ties)):
            return inner.init(owners(params))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> tuple[PyTree, PyTree]:
        grads = deduplicate(updates, ties)
        weights = None if params is None else owners(params)
        with hiding(copies_of(ties)):
            owner_steps, state = inner.update(grads, state, weights, **extra_args)
        steps = leaves_by_path(owner_steps)
        for owner, *copies in ties.groups:
            if owner in steps:  # Otherwise its gradient is None.
                steps |= {_path(copy): _orient(steps[owner], copy) for copy in copies}
        return map_with_path(lambda path, grad: shard_like(steps[path], grad), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def copies_of(ties: Ties) -> dict[str, Copy]:
    """Those that are not owners, by path."""
    return {_path(x): Copy(owner, isinstance(x, Transposed)) for owner, *copies in ties.groups for x in copies}


def _copies_by_owner(tree: PyTree, ties: Ties) -> dict[str, list[Array]]:
    """Each weight's copies, the owner first, all oriented and sharded as the owner is. None has no copies."""
    leaves = leaves_by_path(tree)
    copies_by_owner = {}
    absent = paths_of_none(tree, [_path(copy) for group in ties.groups for copy in group])
    for group in ties.groups:
        if absent.issuperset(map(_path, group)):
            continue
        for path in map(_path, group):
            if path in absent:
                raise ValueError(f"Ties names {path}, which is no leaf but None, though not all of its copies are.")
            if path not in leaves:
                raise ValueError(f"Ties names {path}, which is no leaf. The closest is {closest(path, leaves)}.")
        copies = [_orient(jnp.asarray(leaves[_path(name)]), name) for name in group]
        owner_name = _path(group[0])
        owner = copies[0]
        for name, copy in zip(group, copies, strict=True):
            if (copy.shape, copy.dtype, varying_axes(copy)) != (owner.shape, owner.dtype, varying_axes(owner)):
                raise ValueError(f"Ties joins {owner_name}, {jax.typeof(owner)}, and {name}, {jax.typeof(copy)}.")
        copies_by_owner[owner_name] = [shard_like(copy, owner) for copy in copies]
    return copies_by_owner


def _total_across_devices(x: Shaped[Array, "*shape"], ties: Ties) -> Shaped[Array, "*shape"]:
    if ties.axis_name is None:
        return x
    index = jax.lax.axis_index(ties.axis_name)
    jax_tracks_variation = bool(varying_axes(index))  # It does not under `check_vma=False`.
    if jax_tracks_variation and ties.axis_name not in varying_axes(x):
        return x  # All devices hold the same value, which is then the total.
    share = jnp.where(index == 0, x, 0) if ties.synced else x
    return jax.lax.psum(share, ties.axis_name)


def _check_equal_copies(params: PyTree, ties: Ties) -> None:
    for owner, copies in _copies_by_owner(params, ties).items():
        for copy in copies[1:]:
            is_equal = jnp.array_equal(copies[0], copy, equal_nan=True)
            if is_traced(is_equal):
                jax.debug.callback(functools.partial(_refuse_unless, owner), is_equal)
            else:
                _refuse_unless(owner, is_equal)


def _refuse_unless(owner: str, is_equal: Bool[Array, ""]) -> None:
    if not is_equal:
        raise ValueError(f"The copies of {owner} differ, so they are not one weight. Set them to its value first.")


def _as_copy(entry: Any) -> str | Transposed:
    if isinstance(entry, dict) and entry.keys() == {"transposed"}:
        return Transposed(entry["transposed"])
    if not isinstance(entry, str | Transposed):
        raise ValueError(f"Ties needs a path, Transposed(path) or {{'transposed': path}}, but has {entry!r}.")
    return entry


def _orient(x: Shaped[Array, "*shape"], copy: str | Transposed) -> Shaped[Array, "*oriented"]:
    """Turns a copy's orientation into its owner's, or the reverse."""
    if not isinstance(copy, Transposed):
        return x
    if x.ndim < 2:
        raise ValueError(f"Ties has {copy}, but its shape is {x.shape}.")
    return x.mT


def _path(copy: str | Transposed) -> str:
    return copy.path if isinstance(copy, Transposed) else copy
