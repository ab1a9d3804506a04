"""What each parameter gets, once the per-parameter options are resolved and checked."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxmuon.optim.checks import is_traced
from jaxmuon.optim.lr_ratio import resolve_ratios
from jaxmuon.optim.options import PerParameter, resolve_argument, resolve_factors
from jaxmuon.optim.paths import map_with_path
from jaxmuon.optim.routing import AUTO_RULES
from jaxmuon.optim.rules import AdamW, Frozen, Muon, Rule
from jaxmuon.optim.sharding import cuts_evenly, varying_axes


@dataclasses.dataclass(frozen=True)
class Plan:
    """`ratio` and `decays` broadcast against the parameter."""

    rule: Rule
    ratio: ArrayLike
    decays: ArrayLike

    @property
    def never_moves(self) -> bool:
        return isinstance(self.rule, Frozen) or not (is_traced(self.ratio) or np.any(self.ratio))


def make_plans(
    params: PyTree, rules: PerParameter, lr_ratio: PerParameter, weight_decay_mask: PerParameter, step: Int[Array, ""]
) -> PyTree:
    def plan(path: str, rule: Rule, ratio: ArrayLike, decays: ArrayLike) -> Plan:
        if not is_traced(decays) and not np.isin(decays, (0, 1)).all():
            raise ValueError(f"weight_decay_mask of {path} must be true or false, but is {np.squeeze(decays)}.")
        return Plan(rule, ratio, decays)

    return map_with_path(
        plan,
        resolve_rules(rules, params, AUTO_RULES),
        resolve_ratios(lr_ratio, params, step),
        resolve_factors("weight_decay_mask", weight_decay_mask, params),
    )


def resolve_rules(rules: PerParameter, params: PyTree, default: Any) -> PyTree:
    """A rule for each leaf, checked against the leaf's type."""
    resolved = resolve_argument("rules", rules, params, default)
    map_with_path(check_leaf, resolved, params)
    return resolved


def resolve_shardings(shardings: PerParameter, params: PyTree) -> PyTree:
    """A `NamedSharding` or None for each leaf."""

    def named(path: str, param: Array, sharding: Any) -> NamedSharding | None:
        if sharding is None or isinstance(sharding, SingleDeviceSharding):
            return None
        if not isinstance(sharding, NamedSharding):
            raise ValueError(f"shardings of {path} must be a NamedSharding(mesh, spec), but is {sharding!r}.")
        if not cuts_evenly(sharding, jnp.shape(param)):
            raise ValueError(f"shardings of {path} is {sharding.spec}, which does not cut {jnp.shape(param)} evenly.")
        return sharding

    return map_with_path(named, params, resolve_argument("shardings", shardings, params, default=None))


def check_leaf(path: str, rule: Any, leaf: Array) -> None:
    """Raises unless `rule` can update this parameter, or use this gradient."""
    if not isinstance(rule, Muon | AdamW | Frozen):
        raise ValueError(f"rules of {path} must be Muon(...), AdamW(...) or Frozen(), but is {rule!r}.")
    if isinstance(rule, Frozen):
        return
    if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.floating):
        raise ValueError(
            f"{path} is {dtype}, but only real floating-point parameters can be trained. Give it another "
            f"optimizer with optax.partition, or freeze it: rules=by_path({{{path!r}: Frozen()}})."
        )
    if (isinstance(rule, Muon) or rule.hyperball) and varying_axes(leaf):
        raise ValueError(
            f"{path} differs along {varying_axes(leaf)} inside shard_map, so it may be a shard and not a whole "
            "matrix. Run the optimizer outside shard_map, or sum the gradients over that axis first."
        )
