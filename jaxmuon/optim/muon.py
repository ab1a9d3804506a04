"""The whole optimizer: Muon for matrices, AdamW for the rest, one learning rate and one decay."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from jaxmuon.optim.checks import check_range
from jaxmuon.optim.lr_ratio import apply_ratio, resolve_factors
from jaxmuon.optim.momentum import Scaling, scale_by_muon
from jaxmuon.optim.newton_schulz import DEFAULT_NEWTON_SCHULZ, NewtonSchulz
from jaxmuon.optim.options import PerParameter, resolve_argument
from jaxmuon.optim.paths import leaves_by_path, map_with_path
from jaxmuon.optim.routing import auto_rules
from jaxmuon.optim.rules import AdamW, Frozen, Muon, Rule

_AUTO_RULES = auto_rules()
_LABELS = {Muon: "muon", AdamW: "adamw", Frozen: "frozen"}


class MuonState(NamedTuple):
    """The number of updates so far, and the moments of each rule's parameters."""

    count: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    moments: optax.OptState


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    lr_ratio: PerParameter = 1.0,
    rules: PerParameter = _AUTO_RULES,
    weight_decay: float = 0.01,
    weight_decay_mask: PerParameter = True,
    momentum: float = 0.95,
    nesterov: bool = True,
    scaling: Scaling = "aspect",
    scale: float = 0.2,
    newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ,
    adam_b1: float = 0.9,
    adam_b2: float = 0.95,
    adam_eps: float = 1e-9,
) -> optax.GradientTransformation:
    """Muon as Paddle defines it, with Paddle's defaults.

    A weight W moves by `-learning_rate * lr_ratio * (U + weight_decay * W)`, where U is its rule's direction.
    Moments and updates are float32.

    Args:
        learning_rate: A number or an optax schedule.
        lr_ratio: Per parameter, a factor on the step and the decay. At 0 the weight stays and its moments advance.
        rules: Per parameter, `Muon(...)`, `AdamW()` or `Frozen()`.
        weight_decay: The decoupled decay of both rules.
        weight_decay_mask: Per parameter, whether it decays.
        momentum: Muon's momentum, which has no bias correction.
        nesterov: Whether Muon blends the gradient into the momentum once more. AdamW never does.
        scaling: The factor on an orthogonalised matrix: `aspect` is √max(1, n_out / n_in), `spectral` is
            √(n_out / n_in), and `rms` is √max(n_in, n_out), which suits a learning rate tuned for AdamW.
        scale: A further factor on Muon's direction.
        newton_schulz: How to orthogonalise.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of AdamW's second moment.
        adam_eps: Added to the root of the second moment.

    Returns:
        A transformation whose `update` needs the parameters.
    """
    if not callable(learning_rate):
        check_range("learning_rate", learning_rate)
    check_range("weight_decay", weight_decay)
    check_range("adam_b1", adam_b1, below=1)
    check_range("adam_b2", adam_b2, below=1)
    check_range("adam_eps", adam_eps, allow_zero=False)
    muon_direction = functools.partial(
        scale_by_muon, momentum=momentum, nesterov=nesterov, scaling=scaling, scale=scale, newton_schulz=newton_schulz
    )
    muon_direction()  # Checks its arguments now, not at `init`.

    def directions(leaf_rules: PyTree) -> optax.GradientTransformation:
        rule_at = leaves_by_path(leaf_rules)  # `partition` shows each direction only its own leaves.
        by_label: dict[Any, optax.GradientTransformation] = {
            "muon": muon_direction(rules=lambda own: map_with_path(lambda path, _: rule_at[path], own)),
            "adamw": optax.scale_by_adam(adam_b1, adam_b2, adam_eps),
            "frozen": optax.identity(),
        }
        return optax.partition(by_label, lambda _: map_with_path(_label, leaf_rules))

    def options(params: optax.Params) -> tuple[PyTree, PyTree, PyTree]:
        return (
            resolve_argument("rules", rules, params, _AUTO_RULES),
            resolve_factors("lr_ratio", lr_ratio, params),
            resolve_factors("weight_decay_mask", weight_decay_mask, params),
        )

    def init(params: optax.Params) -> MuonState:
        leaf_rules, _, _ = options(params)
        return MuonState(jnp.zeros((), jnp.int32), directions(leaf_rules).init(_float32(params)))

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, MuonState]:
        if params is None:
            raise ValueError("muon needs the parameters for weight decay: call update(grads, state, params).")
        rate = jnp.asarray(learning_rate(state.count) if callable(learning_rate) else learning_rate, jnp.float32)

        def step(direction: Array, weight: Array, rule: Rule, ratio: Array, decays: Array) -> Array:
            decayed = jnp.where(decays, direction + weight_decay * weight, direction)
            return apply_ratio(-rate * decayed, 0 if rule == Frozen() else ratio)

        leaf_rules, ratios, decay_mask = options(params)
        updates, moments = directions(leaf_rules).update(_float32(updates), state.moments)
        updates = jax.tree.map(step, updates, _float32(params), leaf_rules, ratios, decay_mask)
        return updates, MuonState(optax.safe_increment(state.count), moments)

    return optax.GradientTransformation(init, update)


def _label(path: str, rule: Any) -> str:
    if type(rule) not in _LABELS:
        raise ValueError(f"rules of {path} must be Muon(...), AdamW() or Frozen(), but is {rule!r}.")
    return _LABELS[type(rule)]


def _float32(tree: optax.Params) -> optax.Params:
    def cast(path: str, leaf: Any) -> jax.Array:
        if jnp.iscomplexobj(leaf):
            raise ValueError(f"muon takes real parameters, but {path} is complex.")
        return jnp.asarray(leaf, jnp.float32)

    return map_with_path(cast, tree)
