"""The update rule: Muon for hidden matrices, AdamW for the rest, one learning rate and one decay.

For a weight W with gradient G, each rule gives a direction U:

    Muon    M = momentum M + (1 - momentum) G       momentum
            D = momentum M + (1 - momentum) G       Nesterov, or else D = M
            X = NewtonSchulz(D)                     orthogonalise: singular values move towards 1
            U = scale s(n_in, n_out) X              scale by the matrix's shape

    AdamW   m = b1 m + (1 - b1) G
            v = b2 v + (1 - b2) G²
            U = m̂ / (√v̂ + eps)                      with m and v corrected for their bias

    Both    W = W - rate (U + weight_decay W)       decoupled decay

`directions.py` has the first two and `step.py` the last. NorMuon (`normuon.py`) changes X, cautious decay (`step.py`)
the last W, and hyperball (`hyperball.py`) the whole last line.

Sources:
    Keller Jordan, "Muon: An optimizer for hidden layers in neural networks", https://kellerjordan.github.io/posts/muon/
        Orthogonalised momentum for hidden matrices, with AdamW for vectors, embeddings and heads.
    Liu et al., "Muon is Scalable for LLM Training" (Moonlight), arXiv 2502.16982.
        Weight decay for Muon, and the scale 0.2 √max(n_in, n_out), which matches the RMS of AdamW's updates.
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (AdamW), arXiv 1711.05101.
    PaddlePaddle, python/paddle/optimizer/muon.py.
        The exact form above, the three scalings, the defaults, `lr_ratio`, splits and hyperball.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PyTree, Shaped

from jaxmuon.optim import normuon
from jaxmuon.optim.base.arrays import GivenByPath, Leaf, LeavesByPath, Scalar, Step
from jaxmuon.optim.base.checks import check_flag, check_number, checked_decay_rate, checked_moment_dtype
from jaxmuon.optim.base.gradients import seen_by_init
from jaxmuon.optim.base.paths import leaves_by_path, replace_leaves
from jaxmuon.optim.base.rounding import is_half, round_at_random
from jaxmuon.optim.base.rules import AdamW, Muon, is_normuon
from jaxmuon.optim.base.sharding import constrain
from jaxmuon.optim.newton_schulz.settings import DEFAULT_NEWTON_SCHULZ
from jaxmuon.optim.options.arguments import PerParameter
from jaxmuon.optim.options.from_config import Number, NumberOrSchedule, as_scalar, plain
from jaxmuon.optim.options.leaf_options import DEFAULT_WEIGHT_DECAY, LeafOptions, PerParameterOptions, checked_gradient
from jaxmuon.optim.routing.auto import AUTO_RULES
from jaxmuon.optim.update.directions import AdamDirection, MuonDirection, Scaling
from jaxmuon.optim.update.orthogonalize import OrthogonalizerLike
from jaxmuon.optim.update.state import MuonState, check_state, initial_state, stored_moment
from jaxmuon.optim.update.step import weight_update

_Options = Mapping[str, LeafOptions]
_Gradients = Mapping[str, Shaped[Array, "..."]]  # Floating, unless the weight is frozen.

# Not a Python float, which `optax.inject_hyperparams` would add to its state: those already stored lack that entry.
_NORMUON_BETA = np.float32(0.95)


def muon(
    learning_rate: NumberOrSchedule,
    *,
    adam_learning_rate: NumberOrSchedule | None = None,
    lr_ratio: PerParameter = 1.0,
    rules: PerParameter = AUTO_RULES,
    weight_decay: PerParameter = DEFAULT_WEIGHT_DECAY,
    weight_decay_mask: PerParameter = True,
    cautious_decay: bool = False,
    momentum: NumberOrSchedule = 0.95,
    nesterov: bool = True,
    scaling: Scaling = "aspect",
    scale: Number = 0.2,
    newton_schulz: OrthogonalizerLike = DEFAULT_NEWTON_SCHULZ,
    normuon_beta: Number = _NORMUON_BETA,
    adam_b1: Number = 0.9,
    adam_b2: Number = 0.95,
    adam_eps: Number = 1e-9,
    adam_start: PerParameter = 0,
    mu_dtype: DTypeLike | None = None,
    shardings: PerParameter = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon as Paddle defines it, with Paddle's defaults.

    A weight W moves by `-learning_rate * lr_ratio * (U + weight_decay * W)`, where U is its rule's direction.
    A weight in half precision is rounded at random, so that it loses no step on average. Every option may also be
    written as plain text, numbers and mappings, as a config has them.

    Args:
        learning_rate: A number or an optax schedule.
        adam_learning_rate: The same, for the weights under `AdamW` and their decay. None is `learning_rate`.
        lr_ratio: Per parameter, a factor on the step and the decay. At 0 the weight stays and its moments advance.
        rules: Per parameter, `Muon(...)`, `AdamW(...)` or `Frozen()`.
        weight_decay: The decoupled decay of both rules: a number, a schedule, or either per parameter.
        weight_decay_mask: Per parameter, whether it decays.
        cautious_decay: Decay only the entries where U and W do not differ in sign (arXiv 2510.12402).
        momentum: Muon's momentum, a number or a schedule. It has no bias correction.
        nesterov: Whether Muon blends the gradient into the momentum once more. AdamW never does.
        scaling: The factor on an orthogonalised matrix: `aspect` is √max(1, n_out / n_in), `spectral` is
            √(n_out / n_in), and `rms` is √max(n_in, n_out), which suits a learning rate tuned for AdamW.
        scale: A further factor on Muon's direction.
        newton_schulz: How to orthogonalise: `NewtonSchulz(...)`, or any function from float32 matrices
            `[batch, n_in, n_out]`, which are not normalised, to an array of that shape.
        normuon_beta: The decay of the second moment of the rule `Muon(normuon=True)`.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of AdamW's second moment.
        adam_eps: Added to the root of the second moment.
        adam_start: Per parameter, the number of updates before its moments began, for a weight unfrozen during a run.
            AdamW's bias correction counts from there.
        mu_dtype: The dtype in which both rules store their first moment. None is float32, as all arithmetic is.
            That of a complex weight is always complex64.
        shardings: The parameters' shardings, for meshes with Auto axes. The state then has them too, and devices
            share out the matrices.

    Returns:
        A transformation whose `update` needs the parameters, and ignores further keywords.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import jaxmuon
        >>> params = {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
        >>> grads = {"kernel": jnp.eye(2), "bias": jnp.array([5.0, -0.5])}
        >>> tx = jaxmuon.muon(0.1)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> print(params["kernel"].diagonal().round(3))  # Muon
        [-0.022 -0.022]
        >>> print(params["bias"].round(3))  # AdamW
        [-0.1  0.1]
    """
    check_flag("cautious_decay", cautious_decay)
    direction = MuonDirection.checked(momentum, nesterov, scaling, scale, newton_schulz)
    optimizer = _Optimizer(
        per_parameter=PerParameterOptions(
            rules, lr_ratio, weight_decay, weight_decay_mask, adam_start, shardings, direction.is_symmetric
        ),
        muon=direction,
        adam=AdamDirection.checked(adam_b1, adam_b2, adam_eps),
        learning_rate=_checked_rate("learning_rate", learning_rate),
        adam_learning_rate=None
        if adam_learning_rate is None
        else _checked_rate("adam_learning_rate", adam_learning_rate),
        cautious_decay=bool(cautious_decay),
        normuon_beta=checked_decay_rate("normuon_beta", plain(normuon_beta)),
        mu_dtype=checked_moment_dtype(mu_dtype),
    )
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


def _checked_rate(name: str, rate: NumberOrSchedule) -> optax.ScalarOrSchedule:
    value = as_scalar(name, rate)
    if not callable(value):
        check_number(name, value)
    return cast(optax.ScalarOrSchedule, value)


@dataclasses.dataclass(frozen=True, eq=False)  # `jit` hashes a bound method, and some fields have no hash.
class _Optimizer:
    """The checked arguments of `muon`. Within an update, each tree is a dictionary from path to leaf."""

    per_parameter: PerParameterOptions
    muon: MuonDirection
    adam: AdamDirection
    learning_rate: optax.ScalarOrSchedule
    adam_learning_rate: optax.ScalarOrSchedule | None
    cautious_decay: bool
    normuon_beta: Scalar
    mu_dtype: np.dtype

    def init(self, params: PyTree) -> MuonState:
        step = jnp.zeros((), jnp.int32)
        self.muon.at_step(step)  # So that a bad schedule fails here, and not at the first update.
        self.per_parameter.declared.remember(params)
        return initial_state(params, self.per_parameter.resolve(params, step), self.mu_dtype)

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, MuonState]:
        if params is None:
            raise ValueError("muon needs the parameters for weight decay: call update(grads, state, params).")
        params = seen_by_init(params, updates, state.mu)
        options = self.per_parameter.resolve(params, state.count)
        weights = leaves_by_path(params)
        check_state(state, weights, options)
        given = leaves_by_path(updates)
        grads = {path: checked_gradient(path, options[path], grad, weights[path]) for path, grad in given.items()}
        muon = self.muon.at_step(state.count)
        count = jnp.asarray(optax.safe_increment(state.count))

        # 1. The moments. They advance even where a ratio of 0 holds the weight.
        mu, nu = self._moments(muon, options, grads, leaves_by_path(state.mu), leaves_by_path(state.nu))

        # 2. The directions: Muon's for all leaves at once, and AdamW's.
        directions, neuron_nu = self._muon_directions(muon, options, grads, mu, leaves_by_path(state.nu))
        directions |= self._adam_directions(options, mu, nu, count)

        # 3. The decay and the step.
        rates = self._learning_rates(state.count)
        steps = {
            path: self._step(path, options[path], weights[path], grad, directions.get(path), rates, count)
            for path, grad in grads.items()
        }
        mu = {path: stored_moment(x, self.mu_dtype) for path, x in mu.items()}  # Rounded only after it is used.
        state = MuonState(count, replace_leaves(state.mu, mu), replace_leaves(state.nu, nu | neuron_nu))
        return replace_leaves(updates, steps), state

    def _moments(
        self, muon: MuonDirection, options: _Options, grads: _Gradients, mu: GivenByPath, nu: GivenByPath
    ) -> tuple[LeavesByPath, LeavesByPath]:
        new_mu = {}
        new_nu = {}
        for path, grad in grads.items():
            rule = options[path].rule
            sharding = options[path].sharding
            if isinstance(rule, Muon):
                new_mu[path] = constrain(muon.first_moment(mu[path], grad), sharding)
            elif isinstance(rule, AdamW):
                new_mu[path] = constrain(self.adam.first_moment(mu[path], grad), sharding)
                new_nu[path] = constrain(self.adam.second_moment(nu[path], grad), sharding)
        return new_mu, new_nu

    def _muon_directions(
        self, muon: MuonDirection, options: _Options, grads: _Gradients, mu: LeavesByPath, nu: GivenByPath
    ) -> tuple[LeavesByPath, LeavesByPath]:
        """The directions, and NorMuon's second moments, which need a direction even where the weight is held."""
        rules = {
            path: rule
            for path in grads
            if isinstance(rule := options[path].rule, Muon) and (rule.normuon or not options[path].never_moves)
        }
        directions = muon.orthogonalized(mu, grads, rules, {path: options[path].sharding for path in rules})
        new_nu = {}
        for path, rule in rules.items():
            if is_normuon(rule):
                x, moment = normuon.normalize_neurons(
                    directions[path], jnp.asarray(nu[path]), self.normuon_beta, rule, muon.shape_factor
                )
                sharding = normuon.moment_sharding(options[path].sharding, x.ndim, rule)
                directions[path] = x
                new_nu[path] = constrain(moment, sharding)
        return {path: x * muon.scale for path, x in directions.items()}, new_nu

    def _adam_directions(self, options: _Options, mu: LeavesByPath, nu: LeavesByPath, count: Step) -> LeavesByPath:
        return {
            path: self.adam.for_leaf(mu[path], nu[path], jnp.maximum(count - options[path].adam_start, 1), rule)
            for path in mu
            if isinstance(rule := options[path].rule, AdamW) and not options[path].never_moves
        }

    def _learning_rates(self, step: Step) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Muon's and AdamW's."""
        rate = jnp.float32(value_at(self.learning_rate, step))
        return rate, rate if self.adam_learning_rate is None else jnp.float32(value_at(self.adam_learning_rate, step))

    def _step(
        self,
        path: str,
        options: LeafOptions,
        weight: Shaped[ArrayLike, "*shape"],
        grad: Shaped[Array, "*shape"],
        direction: Leaf | None,
        rates: tuple[Float[Array, ""], Float[Array, ""]],
        count: Step,
    ) -> Shaped[Array, "*shape"]:
        dtype = jnp.result_type(grad, weight)  # `optax.apply_if_finite` needs the gradients' dtype, not float32.
        if direction is None:
            return constrain(-jnp.zeros_like(weight, dtype), options.sharding)  # +0.0 would flip a weight of -0.0.
        muon_rate, adam_rate = rates
        rate = adam_rate if isinstance(options.rule, AdamW) else muon_rate
        step = weight_update(options, weight, direction, rate, self.cautious_decay)
        if is_half(weight):
            step = round_at_random(step, weight, count, path)
        return constrain(step.astype(dtype), options.sharding)


def value_at(value: optax.ScalarOrSchedule, step: Step) -> ArrayLike:
    """A number as it is, or a schedule at `step`."""
    return value(step) if callable(value) else value
