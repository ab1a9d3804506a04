"""Replaces `auto_rules()` with a rule for each leaf of a tree, and holds tied copies to one rule."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from jaxmuon.optim.base.boxes import AxisNames
from jaxmuon.optim.base.paths import leaves_by_path, prefixes
from jaxmuon.optim.base.rules import AdamW, MatrixRule, Rule, is_normuon
from jaxmuon.optim.options.stacks import STACK_ADVICE, are_stacks
from jaxmuon.optim.routing.auto import AutoRules, Router
from jaxmuon.optim.routing.copies import hidden_copies
from jaxmuon.optim.routing.unclear import Unclear, describe_unclear
from jaxmuon.optim.routing.weight import Model, Weight

_EQUINOX_LAYERS = (
    "Linear",
    "Embedding",
    "Conv",
    "ConvTranspose",
    "LayerNorm",
    "RMSNorm",
    "GroupNorm",
    "GRUCell",
    "LSTMCell",
)


def route(
    values: Mapping[str, Any], params: PyTree, declared: Mapping[str, AxisNames], is_symmetric: bool
) -> dict[str, Any]:
    """`values` has the option of each leaf by path, and of each hidden copy for which the user wrote one."""
    automatic = {path: value for path, value in values.items() if isinstance(value, AutoRules)}
    rules = dict(values)
    if automatic:
        rules |= _automatic_rules(automatic, params, declared, is_symmetric)
    for path, (owner, _) in hidden_copies().items():
        if path not in automatic and isinstance(rules.get(path), Rule) and owner in rules:
            _check_same_kind(path, rules[path], owner, rules[owner])
    return rules


def _automatic_rules(
    automatic: Mapping[str, AutoRules], params: PyTree, declared: Mapping[str, AxisNames], is_symmetric: bool
) -> dict[str, Any]:
    if are_stacks(params):
        raise ValueError(f"auto_rules cannot tell a stack of vectors from one of matrices. {STACK_ADVICE}")
    weights = _weights(params, declared)
    routers = {
        settings: _router(settings, tuple(weights.values()), is_symmetric) for settings in set(automatic.values())
    }
    copies = hidden_copies()
    rules = {path: routers[settings].rule(path) for path, settings in automatic.items() if path not in copies}
    for path, (owner, _) in copies.items():
        if owner in rules and routers[automatic[owner]].is_excluded(path):
            rules[owner] = AdamW()
    unclear = {path: rule for path, rule in rules.items() if isinstance(rule, Unclear)}
    if unclear:
        raise ValueError(describe_unclear(unclear, {path: weight.leaf_shape for path, weight in weights.items()}))
    return rules


@functools.lru_cache(8)  # Every update asks again.
def _router(settings: AutoRules, weights: tuple[Weight, ...], is_symmetric: bool) -> Router:
    return Router(settings, Model(weights), is_symmetric)


def _weights(params: PyTree, declared: Mapping[str, AxisNames]) -> dict[str, Weight]:
    """The leaves, and their hidden copies."""
    shapes = {path: jnp.shape(leaf) for path, leaf in leaves_by_path(params).items()}
    for path, (owner, is_transposed) in hidden_copies().items():
        if owner in shapes:
            shape = shapes[owner]
            shapes[path] = (*shape[:-2], *shape[:-3:-1]) if is_transposed else shape
    layers = leaves_by_path(params, is_leaf=lambda node: bool(_equinox_class(type(node))))

    def weight(path: str) -> Weight:
        _, module, *_ = *prefixes(path), ""
        return Weight(path, shapes[path], declared.get(path, ()), _equinox_class(type(layers.get(module))))

    return {path: weight(path) for path in shapes}


def _equinox_class(kind: type) -> str:
    """An Equinox model is its own tree of parameters, so its layers' classes say what they are."""
    names = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("equinox.nn"))
    return next((name for name in names if name in _EQUINOX_LAYERS), "")


def _check_same_kind(copy: str, given: Rule, owner: str, rule: Any) -> None:
    if isinstance(rule, Rule) and _kind(given) != _kind(rule):
        raise ValueError(f"{copy} has the rule {given}, but is tied to {owner}, which has {rule}. Give both the same.")


def _kind(rule: Rule) -> tuple[object, ...]:
    """All but the axes, in which a transposed copy rightly differs."""
    if not isinstance(rule, MatrixRule):
        return (type(rule),)
    return type(rule), rule.hyperball, is_normuon(rule), rule.split and (rule.split.sizes, rule.split.groups)
