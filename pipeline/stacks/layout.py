"""Cuts the list of layers into chunks."""

import functools
from collections.abc import Sequence
from typing import Literal, SupportsFloat

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree, Real

from pipeline.stacks.broadcast import Broadcast
from pipeline.stacks.jaxprs import flops
from pipeline.stacks.layers import Layer, Layers, Role, take_apart
from pipeline.stacks.stats import Reducer

Layout = Sequence[int] | Int[np.ndarray, " chunks"] | Literal["balanced"] | None
Costs = Float[np.ndarray, " layers"]
CostsLike = Sequence[SupportsFloat] | Real[np.ndarray, " layers"]


def layer_costs(layers: Layers, inputs: PyTree, *, broadcast: Broadcast | None = None) -> list[int]:
    """Counts each layer's FLOPs on an example of the first one's input, for `Pipeline(costs=...)`.

    It only traces, so the layers and `inputs` may be abstract. It does so outside any mesh, so they cannot use
    collectives. `broadcast` is as in `Pipeline.value_and_grad`.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import pipeline
        >>> layers = [nnx.Linear(4, 8, use_bias=False, rngs=nnx.Rngs(0)), jnp.tanh]
        >>> pipeline.layer_costs(layers, jnp.ones((2, 4)))
        [128, 16]
    """
    costs = []
    x = inputs
    for layer in take_apart(layers):
        values = {name: variable.value for name, variable in layer.stored_variables.items()}
        apply = functools.partial(layer.apply, reducer=Reducer())
        jaxpr, (x, _) = jax.make_jaxpr(apply, return_shape=True)(values, x, jax.random.key(0), dict(broadcast or {}))
        costs.append(flops(jaxpr.jaxpr))
    return costs


def resolve_costs(costs: CostsLike | None, layers: Sequence[Layer]) -> Costs:
    """By default a layer costs as much as it has parameters, and at least 1."""
    if costs is None:
        costs = [max(_count_parameters(layer), 1) for layer in layers]
    array = np.asarray(costs, float)
    if array.shape != (len(layers),) or not (np.all(array >= 0) and 0 < array.sum() < np.inf):
        raise ValueError(f"costs must be {len(layers)} finite numbers, none negative and not all 0, but is {costs}.")
    return array


def resolve_layout(layout: Layout, costs: Costs, chunks: int) -> list[int]:
    """The number of layers in each chunk. Without a layout, earlier chunks take the layers that do not divide."""
    layers = len(costs)
    if layout is None:
        return [layers // chunks + (chunk < layers % chunks) for chunk in range(chunks)]
    if isinstance(layout, str) and layout == "balanced":
        return balanced_layout(costs, chunks)
    counts = np.asarray(layout)
    if counts.shape != (chunks,) or counts.dtype.kind not in "iu" or counts.sum() != layers or counts.min() < 0:
        raise ValueError(
            f"layout must be 'balanced', or {chunks} counts, one per chunk, that add up to {layers} layers, "
            f"not {layout!r}."
        )
    return counts.tolist()


def balanced_layout(costs: CostsLike, chunks: int) -> list[int]:
    """Cuts layers into consecutive chunks of similar cost, as `Pipeline(layout="balanced")` does.

    The most expensive chunk sets the pace, so it is as cheap as it can be. Among such layouts, this is the one with
    the least sum of squared chunk costs.

    Args:
        costs: What each layer costs, in any unit.
        chunks: The number of stages times the chunks per stage.

    Returns:
        The number of layers in each chunk.

    Example:
        >>> import pipeline
        >>> pipeline.balanced_layout([1, 1, 1, 1, 4], chunks=2)
        [4, 1]
    """
    if chunks < 1:
        raise ValueError(f"chunks must be a positive integer, but is {chunks!r}.")
    array = np.asarray(costs, float)
    if not np.all(np.isfinite(array) & (array >= 0)):
        raise ValueError(f"costs must be finite numbers, none negative, but is {costs}.")
    totals = np.concatenate([[0], np.cumsum(array)])
    spans = totals - totals[:, None]  # spans[i, j] is the cost of a chunk of layers[i:j].
    spans[np.tril_indices(len(totals), -1)] = np.inf

    # bottleneck[j] is the least that the most expensive chunk can cost, when the chunks so far cover layers[:j].
    bottleneck = spans[0]
    for _ in range(chunks - 1):
        bottleneck = np.maximum(bottleneck[:, None], spans).min(0)

    # Likewise for the sum of squares, among the chunks that cost no more than that.
    squares = np.where(spans <= bottleneck[-1], spans**2, np.inf)
    least = squares[0]
    best_starts = []
    for _ in range(chunks - 1):
        options = least[:, None] + squares
        least = options.min(0)
        best_starts.append(options.argmin(0))

    ends = [len(costs)]
    for starts in reversed(best_starts):
        ends.insert(0, starts[ends[0]])
    return np.diff(ends, prepend=0).tolist()


def _count_parameters(layer: Layer) -> int:
    return sum(variable.size for variable in layer.variables.values() if variable.role is Role.PARAM)
