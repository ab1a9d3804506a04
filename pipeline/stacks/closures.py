"""Finds the weights that a function holds by closing over them. They are constants there, and get no gradient."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jaxtyping import PyTree

ADVICE = (
    "To train them, write that use as pipeline.Shared(module, fn). To hold them fixed, list the module in "
    "Pipeline(constants=[...])."
)


def arrays_of(tree: PyTree) -> list[Any]:
    """The floating-point arrays in modules or pytrees."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
    leaves = jax.tree.leaves([nnx.state(node) if isinstance(node, nnx.Module) else node for node in nodes])
    return [x for x in leaves if isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)]


def is_among(array: Any, others: Sequence[Any]) -> bool:
    """A trace holds a JAX array itself, and of NumPy's a view, or a copy in single precision."""
    if not isinstance(array, np.ndarray):
        return any(array is other for other in others)
    return any(
        np.may_share_memory(array, other) or (other.itemsize == 8 and np.array_equal(array, other.astype(array.dtype)))
        for other in others
        if isinstance(other, np.ndarray)
    )


def weights_among(arrays: Sequence[Any]) -> list[Any]:
    """Those that an `nnx.Param`, a layer of Equinox or a dict of a Linen layer's parameters holds.

    A function may reach its module by any route, so this looks at all that exist.
    """
    arrays = [x for x in arrays if x.ndim or isinstance(x, jax.Array)]  # The others are the trace's own literals.
    if not arrays:
        return []
    everything = gc.get_objects()
    holders = {kind for kind in set(map(type, everything)) if _holds_weights(kind)}
    weights = arrays_of([x for x in everything if type(x) in holders])
    # Under `jit` or after a cast, a Linen module is not applied with the arrays themselves.
    linen_layers = [x for x in everything if type(x) is dict and ("kernel" in x or "embedding" in x)]
    weights += [x for layer in linen_layers for x in layer.values() if isinstance(x, jax.Array)]
    return [array for array in arrays if is_among(array, weights)]


def _holds_weights(kind: type) -> bool:
    return issubclass(kind, nnx.Param) or str(kind.__module__).startswith("equinox.nn")


@contextlib.contextmanager
def recording_linen_weights() -> Iterator[list[Any]]:
    """Collects the parameters with which Linen modules are applied."""
    weights: list[Any] = []

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is not None and module.scope.parent is None:
            weights.extend(arrays_of(module.variables.get("params")))
        return call(*args, **kwargs)

    with linen.intercept_methods(record):
        yield weights
