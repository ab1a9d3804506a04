"""Gradients of None, which Equinox and adapter libraries give for whatever is not trained.

As in optax, such a leaf gets an update of None. Its moments, if it has any, stay as they are.
"""

from collections.abc import Collection

import optax
from jaxtyping import PyTree

from jaxmuon.optim.base.paths import leaves_by_path, map_with_path, prefixes


def seen_by_init(params: PyTree, grads: PyTree, moments: PyTree) -> PyTree:
    """`params`, with None for the leaves that have neither a gradient nor a place in the state.

    Equinox gives `init` a model's arrays alone, and `update` the whole model, activation functions included.
    """
    weights = leaves_by_path(params)
    with_gradient = leaves_by_path(grads)
    unknown = with_gradient.keys() - weights.keys()
    if unknown:
        raise ValueError(f"There is a gradient for {min(unknown)}, which is no parameter.")
    if len(with_gradient) == len(weights):
        return params
    missing = weights.keys() - with_gradient.keys() - paths_of_none(grads, weights)
    if missing:
        raise ValueError(f"There is no gradient for {min(missing)}. To leave a weight as it is, give None for it.")
    in_state = leaves_by_path(moments, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    return map_with_path(lambda path, leaf: leaf if path in with_gradient or path in in_state else None, params)


def paths_of_none(grads: PyTree, paths: Collection[str]) -> set[str]:
    """Those of `paths` for which `grads` has None, at the leaf or for a whole subtree."""
    empty = {path for path, node in leaves_by_path(grads, is_leaf=_is_none).items() if node is None}
    return {path for path in paths if not empty.isdisjoint(prefixes(path))}


def none_as_masked(grads: PyTree, except_at: Collection[str] = ()) -> PyTree:
    """Options may name a leaf that `optax.masked` hides, and so they may name one whose gradient is None."""

    def masked(path: str, grad: PyTree) -> PyTree:
        return optax.MaskedNode() if grad is None and path not in except_at else grad

    return map_with_path(masked, grads, is_leaf=_is_none)


def _is_none(node: object) -> bool:
    return node is None
