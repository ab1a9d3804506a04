"""Orthogonalises the matrices in a list of leaves, however those are sharded."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Float32, Inexact, Num

from jaxmuon.optim.base.arrays import Leaves, MatrixBatch, arithmetic_dtype, is_complex
from jaxmuon.optim.base.matrices import MatrixFn, ShapeFactor, map_matrices
from jaxmuon.optim.base.rules import MatrixRule
from jaxmuon.optim.base.sharding import known_sharding, non_manual_axes
from jaxmuon.optim.distributed.batching import map_leaves
from jaxmuon.optim.newton_schulz.methods import iterate
from jaxmuon.optim.newton_schulz.settings import DEFAULT_NEWTON_SCHULZ, NewtonSchulz
from jaxmuon.optim.options.from_config import ConfigMapping, call_with, is_mapping, plain

Orthogonalizer = NewtonSchulz | Callable[[Float32[Array, "batch n_in n_out"]], Float[Array, "batch n_in n_out"]]
"""The iteration's settings, or a function of the user's own from whole matrices to their orthogonalised forms."""
OrthogonalizerLike = Orthogonalizer | str | ConfigMapping
"""Or, from a config, the name of a preset or the arguments of `NewtonSchulz`."""

_LeavesFn = Callable[[Leaves], Leaves]


def orthogonalize(
    x: Num[Array | np.ndarray, "*batch rows cols"], newton_schulz: OrthogonalizerLike = DEFAULT_NEWTON_SCHULZ
) -> Inexact[Array, "*batch rows cols"]:
    """Moves the singular values of each matrix towards 1, keeping its singular vectors.

    The result is float32, or complex64. Inside `shard_map`, it treats what a device holds as whole matrices.

    Example:
        Singular values a factor of 10 apart both end near 1:

        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> x = jnp.diag(jnp.array([10.0, 1.0]))
        >>> print(jaxmuon.orthogonalize(x).diagonal().round(1))
        [0.7 0.7]
    """
    if jnp.ndim(x) < 2:
        raise ValueError(f"x must hold matrices, but is {jax.typeof(x)}.")
    orthogonalizer = checked_orthogonalizer(newton_schulz)
    matrices = jnp.asarray(x, arithmetic_dtype(x))
    (result,) = orthogonalize_leaves([matrices], (MatrixRule(),), (None,), orthogonalizer, None)
    return result


def checked_orthogonalizer(newton_schulz: object) -> Orthogonalizer:
    """The argument in a form that can key a compilation."""
    if isinstance(newton_schulz, NewtonSchulz):
        return newton_schulz
    if isinstance(newton_schulz, str):
        return NewtonSchulz(coefficients=newton_schulz)
    if is_mapping(newton_schulz):
        return call_with("newton_schulz", NewtonSchulz, plain(newton_schulz))
    if not callable(newton_schulz) or isinstance(newton_schulz, type):
        raise ValueError(
            f"newton_schulz must be a NewtonSchulz(...) or a function of a batch of matrices, but is {newton_schulz!r}."
        )
    fn = cast(MatrixFn, newton_schulz)
    try:
        hash(fn)
    except TypeError:
        return functools.partial(fn)  # Which hashes by identity.
    return fn


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def orthogonalize_leaves(
    leaves: Leaves,
    rules: tuple[MatrixRule, ...],
    shardings: tuple[NamedSharding | None, ...],
    orthogonalizer: Orthogonalizer,
    shape_factor: ShapeFactor | None,
) -> Leaves:
    """Orthogonalises every matrix of `leaves`, and multiplies it by `shape_factor(n_in, n_out)`.

    Leaves whose sharding is known are batched, and devices share out their matrices. The others go one by one, and
    the compiler shards their products: moving data from an unknown layout would cost more. So do complex ones.
    """

    def on_matrices(x: MatrixBatch, on_one_device: bool = True) -> MatrixBatch:
        factor = shape_factor(*x.shape[-2:]) if shape_factor else 1
        if isinstance(orthogonalizer, NewtonSchulz):
            return iterate(x, orthogonalizer, on_one_device) * factor
        return _call_on_batch(orthogonalizer, x) * factor

    def one_by_one(indices: Sequence[int], leaves: Leaves) -> Leaves:
        fn = functools.partial(on_matrices, on_one_device=False)
        return [map_matrices(fn, leaf, rules[index]) for index, leaf in zip(indices, leaves, strict=True)]

    layouts = {index: known_sharding(leaf, shardings[index]) for index, leaf in enumerate(leaves) if leaf.size}
    known = {index: sharding for index, sharding in layouts.items() if sharding and not is_complex(leaves[index])}
    unknown = [index for index in layouts if index not in known]

    batched = functools.partial(map_leaves, on_matrices, rules=[rules[i] for i in known], shardings=[*known.values()])
    if any(non_manual_axes(sharding.mesh) for sharding in known.values()):
        batched = _with_fallback(batched, functools.partial(one_by_one, list(known)))

    results = dict(zip(known, batched([leaves[i] for i in known]), strict=True))
    results.update(zip(unknown, one_by_one(unknown, [leaves[i] for i in unknown]), strict=True))
    return [results.get(index, leaf) for index, leaf in enumerate(leaves)]  # Empty leaves stay as they are.


def _call_on_batch(fn: MatrixFn, x: MatrixBatch) -> MatrixBatch:
    """A user's function always gets one batch axis, however a leaf is stacked, split or sharded."""
    batch = x.reshape(-1, *x.shape[-2:])
    result = fn(batch)
    shape = getattr(result, "shape", None)
    if shape != batch.shape:
        raise ValueError(f"newton_schulz was given matrices of shape {batch.shape}, but its result has shape {shape}.")
    return jnp.asarray(result, x.dtype).reshape(x.shape)


def _with_fallback(fast: _LeavesFn, fallback: _LeavesFn) -> _LeavesFn:
    """Returns `fast`, except that `vmap` and differentiation see `fallback`.

    `vmap` may shard its own axis over devices that `fast` takes for replicas, which would mix up their matrices.
    """

    def vmap_rule(size: int, is_batched: Sequence[list[bool]], leaves: Leaves) -> tuple[Leaves, list[bool]]:
        (leaf_is_batched,) = is_batched
        in_axes = [0 if flag else None for flag in leaf_is_batched]
        return jax.vmap(fallback, (in_axes,), axis_size=size)(leaves), [True] * len(leaves)

    batchable = jax.custom_batching.custom_vmap(lambda leaves: fast(leaves))
    batchable.def_vmap(vmap_rule)
    differentiable = jax.custom_jvp(lambda leaves: batchable(leaves))  # `custom_vmap` has no reverse mode.
    differentiable.defjvp(lambda primals, tangents: jax.jvp(fallback, primals, tangents))
    return differentiable
