"""Cuts the list of layers into chunks."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float, PyTree

from pipeline.jaxprs import flops
from pipeline.layers import Layer, Layers, Role, take_apart

Layout = Sequence[int] | Literal["balanced"] | None
Costs = Float[np.ndarray, " layers"]


def layer_costs(layers: Layers, inputs: PyTree) -> list[int]:
    """Counts each layer's FLOPs on an example of the first one's input, for `Pipeline(costs=...)`.

    It only traces, so the layers and `inputs` may be abstract. It does so outside any mesh, so they cannot use
    collectives.
    """
    costs = []
    for layer in take_apart(layers):
        values = {name: variable.value for name, variable in layer.variables.items() if variable.role is not Role.RNG}
        jaxpr, (inputs, _) = jax.make_jaxpr(layer.apply, return_shape=True)(values, inputs, jax.random.key(0))
        costs.append(flops(jaxpr.jaxpr))
    return costs


def resolve_costs(costs: Sequence[float] | None, layers: Sequence[Layer]) -> Costs:
    """By default a layer costs as much as it has parameters, and at least 1."""
    if costs is None:
        costs = [
            max(sum(v.value.size for v in layer.variables.values() if v.role is Role.PARAM), 1) for layer in layers
        ]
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
        return _balance(costs, chunks)
    counts = np.asarray(layout)
    if counts.shape != (chunks,) or counts.dtype.kind not in "iu" or counts.sum() != layers or counts.min() < 0:
        raise ValueError(
            f"layout must be 'balanced', or {chunks} counts, one per chunk, that add up to {layers} layers, "
            f"not {layout!r}."
        )
    return counts.tolist()


def _balance(costs: Costs, chunks: int) -> list[int]:
    """The dearest chunk sets the pace, so it is as cheap as can be. Given that, the others are as even as can be."""
    totals = np.concatenate([[0], np.cumsum(costs)])
    spans = totals - totals[:, None]  # The cost of the layers from a row up to a column.
    spans[np.tril_indices(len(totals), -1)] = np.inf
    dearest = spans[0]
    for _ in range(chunks - 1):
        dearest = np.maximum(dearest[:, None], spans).min(0)
    squares = np.where(spans <= dearest[-1], spans**2, np.inf)
    least, best_starts = squares[0], []
    for _ in range(chunks - 1):
        options = least[:, None] + squares
        least = options.min(0)
        best_starts.append(options.argmin(0))
    edges = [len(costs)]
    for starts in reversed(best_starts):
        edges.insert(0, starts[edges[0]])
    return np.diff(edges, prepend=0).tolist()
