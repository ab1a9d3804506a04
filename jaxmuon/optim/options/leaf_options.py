"""What each parameter gets, once the per-parameter options are resolved and checked against it."""

import dataclasses
import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxmuon.optim.base.arrays import ArrayOrShape, Factor, Step, is_complex
from jaxmuon.optim.base.boxes import DeclaredAxes
from jaxmuon.optim.base.checks import check_number, is_traced
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path
from jaxmuon.optim.base.rules import AdamW, Frozen, Muon, Rule
from jaxmuon.optim.base.sharding import shard_like, shards_evenly, varying_axes
from jaxmuon.optim.lr_ratio import resolve_ratios
from jaxmuon.optim.options.arguments import PerParameter, is_function, is_schedule, resolve_argument, resolve_factors
from jaxmuon.optim.options.deferred import Scheduled
from jaxmuon.optim.options.from_config import as_option
from jaxmuon.optim.options.stacks import STACK_ADVICE, stack_names
from jaxmuon.optim.routing.auto import AUTO_RULES, AutoRules

DEFAULT_WEIGHT_DECAY = 0.01


@dataclasses.dataclass(frozen=True)
class LeafOptions:
    """The options of one parameter, at one step.

    Attributes:
        rule: How it is updated.
        lr_ratio: The factor on its learning rate.
        weight_decay: Its decoupled decay.
        decay_mask: 1 where it decays, and 0 elsewhere.
        adam_start: The number of updates before its moments began.
        sharding: Its sharding, if the caller gave one.
    """

    rule: Rule
    lr_ratio: Factor
    weight_decay: Factor
    decay_mask: Factor
    adam_start: Factor
    sharding: NamedSharding | None

    @property
    def never_moves(self) -> bool:
        """Whether it is known while tracing that the update is zero, so that no direction need be computed."""
        ratio_is_zero = not is_traced(self.lr_ratio) and not np.any(self.lr_ratio)
        return isinstance(self.rule, Frozen) or ratio_is_zero


class PerParameterOptions:
    """The arguments of `muon` that may differ between parameters.

    `is_symmetric` says whether the optimizer scales a matrix and its transpose alike.
    """

    def __init__(
        self,
        rules: PerParameter,
        lr_ratio: PerParameter,
        weight_decay: PerParameter,
        weight_decay_mask: PerParameter,
        adam_start: PerParameter,
        shardings: PerParameter,
        is_symmetric: bool,
    ) -> None:
        self.rules = as_option("rules", rules)
        self.lr_ratio = as_option("lr_ratio", lr_ratio)
        self.weight_decay = as_option("weight_decay", weight_decay)
        self.weight_decay_mask = weight_decay_mask
        self.adam_start = adam_start
        self.shardings = shardings
        self.declared = DeclaredAxes()
        self._is_symmetric = is_symmetric
        if self.weight_decay is None or isinstance(self.weight_decay, numbers.Number | str):
            check_number("weight_decay", self.weight_decay)  # Other forms wait for the parameters.

    def resolve(self, params: PyTree, step: Step) -> dict[str, LeafOptions]:
        """The options of each leaf at `step`, by path."""
        options = map_with_path(
            _leaf_options,
            resolve_rules(self.rules, params, AUTO_RULES, self.declared, self._is_symmetric),
            resolve_ratios(self.lr_ratio, params, step),
            _resolve_decays(self.weight_decay, params, step),
            resolve_factors("weight_decay_mask", self.weight_decay_mask, params),
            resolve_factors("adam_start", self.adam_start, params, default=0),
            resolve_shardings(self.shardings, params),
        )
        return leaves_by_path(options)


def resolve_rules(
    rules: PerParameter, params: PyTree, default: Rule | AutoRules, declared: DeclaredAxes, is_symmetric: bool
) -> PyTree:
    """A rule for each leaf, checked against the leaf's type."""
    resolved = resolve_argument("rules", rules, params, default, declared.of(params), is_symmetric)
    map_with_path(_check_rule, resolved, params)
    names = tuple(stack_names(params))
    if names:
        map_with_path(functools.partial(_check_stack_rule, names), resolved, params)
    return resolved


def resolve_shardings(shardings: PerParameter, params: PyTree) -> PyTree:
    """A `NamedSharding` or None for each leaf."""
    return map_with_path(_named_sharding, params, resolve_argument("shardings", shardings, params, default=None))


def checked_gradient(
    path: str, options: LeafOptions, grad: ArrayLike, weight: Shaped[ArrayLike, "*shape"]
) -> Shaped[Array, "*shape"]:
    """Raises unless `grad` suits the weight and its rule. Returns it sharded as the weight is."""
    if jnp.shape(grad) != jnp.shape(weight):
        raise ValueError(f"The gradient of {path} has shape {jnp.shape(grad)}, not {jnp.shape(weight)}.")
    if not jnp.issubdtype(jax.typeof(weight).dtype, jnp.inexact):
        # The weight is frozen, and stands in for its gradient: a float0, on which arithmetic would raise.
        return jnp.asarray(weight)
    _check_rule(path, options.rule, grad)
    if is_complex(grad) and not is_complex(weight):
        raise ValueError(f"The gradient of {path} is complex, but the weight is real.")
    if is_complex(weight):
        grad = jnp.asarray(grad, jnp.result_type(grad, weight))
    return shard_like(jnp.asarray(grad), weight)


def _resolve_decays(weight_decay: PerParameter, params: PyTree, step: Step) -> PyTree:
    """A schedule needs no `Scheduled` here, as in optax. It may be the whole option, or any value in it."""

    def at_step(option: PerParameter) -> PerParameter:
        if isinstance(option, Scheduled):
            return option.fn(step)
        return option(step) if is_function(option) and is_schedule(option, params) else option

    per_leaf = resolve_argument("weight_decay", at_step(weight_decay), params, DEFAULT_WEIGHT_DECAY)
    return resolve_factors("weight_decay", jax.tree.map(at_step, per_leaf), params)


def _leaf_options(
    path: str,
    rule: Rule,
    lr_ratio: Factor,
    weight_decay: Factor,
    decay_mask: Factor,
    adam_start: Factor,
    sharding: NamedSharding | None,
) -> LeafOptions:
    if not is_traced(decay_mask) and not np.isin(decay_mask, (0, 1)).all():
        raise ValueError(f"weight_decay_mask of {path} must be true or false, but is {np.squeeze(decay_mask)}.")
    return LeafOptions(rule, lr_ratio, weight_decay, decay_mask, adam_start, sharding)


def _named_sharding(path: str, param: ArrayOrShape, sharding: object) -> NamedSharding | None:
    if not isinstance(sharding, NamedSharding):
        if sharding is None or (isinstance(sharding, Sharding) and sharding.num_devices == 1):
            return None
        raise ValueError(f"shardings of {path} must be a NamedSharding(mesh, spec), but is {sharding!r}.")
    if not shards_evenly(sharding, jnp.shape(param)):
        raise ValueError(f"shardings of {path} is {sharding.spec}, which does not cut {jnp.shape(param)} evenly.")
    return sharding


def _check_stack_rule(stacks: tuple[str, ...], path: str, rule: Rule, leaf: ArrayOrShape) -> None:
    """A matrix that spanned stages or slots would mix layers."""
    if not isinstance(rule, Muon) and not (isinstance(rule, AdamW) and rule.hyperball):
        return
    own_rank = len(jnp.shape(leaf)) - 2
    if path.endswith(stacks) and min(rule.axes, default=0) < -own_rank:
        raise ValueError(f"rules of {path} is {rule}, whose matrices would span several layers. {STACK_ADVICE}")


def _check_rule(path: str, rule: object, leaf: ArrayOrShape) -> None:
    """Raises unless `rule` can update this parameter, or use this gradient."""
    if not isinstance(rule, Muon | AdamW | Frozen):
        raise ValueError(
            f"rules of {path} must be Muon(...), AdamW(...) or Frozen(), or as text muon, normuon, adamw, frozen or "
            f"auto, but is {rule!r}."
        )
    if isinstance(rule, Frozen):
        return
    dtype = jax.typeof(leaf).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(
            f"{path or 'The parameter'} is {dtype}, but only floating-point parameters can be trained. Give it "
            f"another optimizer with optax.partition, or freeze it: rules=by_path({{{path!r}: Frozen()}})."
        )
    needs_whole_matrices = isinstance(rule, Muon) or rule.hyperball
    if needs_whole_matrices and varying_axes(leaf):
        raise ValueError(
            f"{path} differs along {varying_axes(leaf)} inside shard_map, so it may be a shard and not a whole "
            "matrix. Run the optimizer outside shard_map, or sum the gradients over that axis first."
        )
