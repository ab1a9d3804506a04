"""What the optimizer needs to know of how an array is spread over devices."""

import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxmuon.optim.checks import is_traced


def varying_axes(x: Array) -> tuple[str, ...]:
    """The mesh axes along which `x` differs between devices, inside a `shard_map` that checks this."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def free_axes(mesh: Mesh | AbstractMesh) -> frozenset[str]:
    """The mesh axes that no enclosing `shard_map` has taken."""
    return frozenset(mesh.axis_names) - {*mesh.manual_axes}


def cuts_evenly(sharding: NamedSharding, shape: tuple[int, ...]) -> bool:
    spec = tuple(sharding.spec)
    if len(spec) > len(shape) or PartitionSpec.UNCONSTRAINED in spec:
        return False
    parts = (math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names)) for names in spec)
    return not any(size % count for size, count in zip(shape, parts, strict=False))


def known_sharding(x: Array, given: NamedSharding | None) -> NamedSharding | None:
    """How `x` lies on its devices, if its type or the caller says so. Without a mesh, it is on one device."""
    typed = jax.typeof(x).sharding
    if given is not None and given.mesh.auto_axes and not typed.mesh.manual_axes:
        return given
    return None if any(typed.mesh.shape[name] > 1 for name in typed.mesh.auto_axes) else typed


def shard_like(x: Array, other: Array) -> Array:
    """Matches `other` on Explicit mesh axes, where JAX never reshards unasked."""
    sharding = jax.typeof(other).sharding
    needed = any(sharding.spec) or any(jax.typeof(x).sharding.spec)
    if not needed or sharding.mesh.empty:
        return x
    return jax.sharding.reshard(x, sharding) if is_traced(x) or is_traced(other) else jax.device_put(x, other.sharding)


def constrain_tree(tree: PyTree, shardings: PyTree) -> PyTree:
    """Shards each leaf along Auto mesh axes. Its type already says how it lies along Explicit ones."""

    def constrain(sharding: NamedSharding | None, x: Array) -> Array:
        if sharding is None or not (auto := sharding.mesh.auto_axes):
            return x
        if not is_traced(x) and isinstance(sharding.mesh, Mesh):
            return jax.device_put(x, sharding)
        spec = (tuple(name for name in jax.tree.leaves(names) if name in auto) or None for names in sharding.spec)
        return jax.lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec(*spec)))

    return jax.tree.map(constrain, shardings, tree, is_leaf=lambda node: node is None)


def float32_zeros_like(x: Array) -> Array:
    # `jit` drops an argument that nothing reads, and with it the devices that the zeros belong on.
    return jnp.where(False, x.astype(jnp.float32), 0) if is_traced(x) else jnp.zeros_like(x, jnp.float32)


def on_whole_axes(fn: Callable[[Array], Array], x: Array, axes: Collection[int]) -> Array:
    """Applies `fn`, which keeps the shape, with the negative `axes` gathered if Explicit mesh axes split them."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return fn(x)
    spec = PartitionSpec(*(None if axis - x.ndim in axes else names for axis, names in enumerate(sharding.spec)))
    # On local blocks, since an Explicit sharding cannot follow every reshape of the other axes.
    local_fn = jax.shard_map(fn, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
    return shard_like(jax.jit(local_fn)(jax.sharding.reshard(x, sharding.update(spec=spec))), x)
