"""What the optimizer needs to know of how an array is sharded.

JAX has three types of mesh axis. An array's type tells how it is sharded over Explicit axes. Over Auto axes the
compiler decides, so only the caller can say. Manual axes are those that an enclosing `shard_map` maps over.
"""

import math
from collections.abc import Callable, Collection
from typing import TypeVar, cast

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Inexact, Int, PyTree

from jaxmuon.optim.base.arrays import ArrayOrShape, Leaf, arithmetic_dtype
from jaxmuon.optim.base.checks import is_traced

_Sharded = TypeVar("_Sharded", bound=ArrayLike)


def axis_names(spec_entry: str | tuple[str, ...] | None) -> list[str]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return jax.tree.leaves(spec_entry)


def varying_axes(x: ArrayOrShape) -> tuple[str, ...]:
    """The mesh axes along which `x` differs between devices, inside a `shard_map` that checks this."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def non_manual_axes(mesh: Mesh | AbstractMesh) -> frozenset[str]:
    """The mesh axes that no enclosing `shard_map` maps over."""
    return frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)


def shards_evenly(sharding: NamedSharding, shape: tuple[int, ...]) -> bool:
    spec = tuple(sharding.spec)
    if len(spec) > len(shape) or PartitionSpec.UNCONSTRAINED in spec:
        return False
    shard_counts = [math.prod(sharding.mesh.shape[name] for name in axis_names(entry)) for entry in spec]
    return all(size % count == 0 for size, count in zip(shape, shard_counts, strict=False))


def known_sharding(x: Leaf, given: NamedSharding | None) -> NamedSharding | None:
    """The sharding of `x`, from the caller or from its type, or None if only the compiler will know it.

    Without a mesh it is known: `x` is on one device.
    """
    from_type = jax.typeof(x).sharding
    if given is not None and given.mesh.auto_axes and not from_type.mesh.manual_axes:
        return given
    compiler_may_shard = any(from_type.mesh.shape[name] > 1 for name in from_type.mesh.auto_axes)
    return None if compiler_may_shard else from_type


def shard_like(x: _Sharded, other: ArrayLike) -> _Sharded:
    """Shards `x` as `other` is over Explicit mesh axes, where JAX never reshards by itself."""
    sharding = jax.typeof(other).sharding
    either_is_sharded = any(sharding.spec) or any(jax.typeof(x).sharding.spec)
    if not either_is_sharded or sharding.mesh.empty:
        return x
    if is_traced(x) or is_traced(other):
        return jax.sharding.reshard(x, sharding)
    return jax.device_put(x, cast(Array, other).sharding)  # It has a mesh, so it is JAX's.


def constrain(x: PyTree, sharding: NamedSharding | None) -> PyTree:
    """Shards an array over Auto mesh axes. Its type already says how it is sharded over Explicit ones."""
    if sharding is None or not sharding.mesh.auto_axes:
        return x
    if not is_traced(x) and isinstance(sharding.mesh, Mesh):
        return jax.device_put(x, sharding)
    auto_axes = sharding.mesh.auto_axes
    entries = [tuple(name for name in axis_names(entry) if name in auto_axes) for entry in sharding.spec]
    auto_spec = PartitionSpec(*(names or None for names in entries))
    return jax.lax.with_sharding_constraint(x, sharding.update(spec=auto_spec))


def moment_zeros(x: ArrayOrShape) -> Inexact[Array, "..."]:
    """Zeros with the shape and sharding of `x`, in float32, or complex64 if it is complex."""
    dtype = arithmetic_dtype(x)
    if isinstance(x, jax.core.Tracer):
        # `jit` drops an argument that nothing reads, and with it the devices that the zeros belong on.
        return jnp.where(False, x.astype(dtype), 0)
    return jnp.zeros_like(x, dtype)


def zero_count(beside: PyTree) -> Int[Array, ""]:
    """A count on the mesh of these arrays. Orbax would restore any other to one device, which `jit` then refuses."""
    count = jnp.zeros((), jnp.int32)
    shardings = (x.sharding for x in jax.tree.leaves(beside) if isinstance(x, jax.Array) and not is_traced(x))
    meshes = {x.mesh for x in shardings if isinstance(x, NamedSharding)}
    if len(meshes) != 1 or is_traced(count):
        return count
    return jax.device_put(count, NamedSharding(meshes.pop(), PartitionSpec()))


def without_axes(sharding: NamedSharding, ndim: int, axes: Collection[int]) -> NamedSharding:
    """`sharding`, but replicated along `axes`, which count from the end."""
    entries = [None if axis in axes else entry for axis, entry in enumerate(sharding.spec, start=-ndim)]
    return sharding.update(spec=PartitionSpec(*entries))


def gather_axes(x: Leaf, axes: Collection[int]) -> Leaf:
    """All-gathers `axes` if Explicit mesh axes shard them. They count from the end."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    if not is_traced(x):
        return jax.device_put(x, without_axes(cast(NamedSharding, x.sharding), x.ndim, axes))
    return jax.sharding.reshard(x, without_axes(sharding, x.ndim, axes))


def on_whole_axes(fn: Callable[[Array], Array], x: Leaf, axes: Collection[int]) -> Inexact[Array, "..."]:
    """Applies `fn` to `x` with `axes` gathered, and shards the result as `x` is."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return fn(x)
    spec = without_axes(sharding, x.ndim, axes).spec
    # On local shards, since an Explicit sharding cannot follow every reshape of the other axes.
    on_shards = jax.shard_map(fn, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
    return shard_like(jax.jit(on_shards)(gather_axes(x, axes)), x)
