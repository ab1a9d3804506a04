"""The optimizer's state: which moments each rule keeps, and whether a restored state has them."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Int, PyTree

from jaxmuon.optim import normuon
from jaxmuon.optim.base.arrays import ArrayOrShape, Leaf, is_complex
from jaxmuon.optim.base.boxes import with_nnx_placeholders, without_axis_names
from jaxmuon.optim.base.paths import leaves_by_path, map_with_path
from jaxmuon.optim.base.rules import AdamW, Frozen, Muon, Rule, as_tuple, is_normuon
from jaxmuon.optim.base.sharding import constrain, moment_zeros, zero_count
from jaxmuon.optim.options.leaf_options import LeafOptions

_Moment = PyTree  # An array, or `optax.MaskedNode` where the rule keeps none.
_Shape = tuple[int, ...]


class MuonState(NamedTuple):
    """The state of `muon`. Each tree is shaped like the parameters, with `optax.MaskedNode` where a rule keeps nothing.

    Attributes:
        count: The number of updates so far.
        mu: Muon's momentum M and AdamW's first moment m, in `mu_dtype`.
        nu: AdamW's second moment v, and NorMuon's, which has one entry for each output neuron. Both are float32.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon
        >>> params = {"a": jnp.zeros((4, 8)), "b": jnp.zeros((4, 8))}
        >>> state = jaxmuon.muon(0.1, rules={"a": jaxmuon.Muon(), "b": jaxmuon.Muon(normuon=True)}).init(params)
        >>> isinstance(state, jaxmuon.MuonState), state.nu["a"], state.nu["b"].shape
        (True, MaskedNode(), (1, 8))
    """

    count: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: optax.Updates
    nu: optax.Updates


def initial_state(params: PyTree, options: Mapping[str, LeafOptions], mu_dtype: DTypeLike) -> MuonState:
    def first_moment(path: str, weight: ArrayOrShape) -> _Moment:
        if isinstance(options[path].rule, Frozen):
            return optax.MaskedNode()
        return constrain(stored_moment(moment_zeros(weight), mu_dtype), options[path].sharding)

    def second_moment(path: str, weight: ArrayOrShape) -> _Moment:
        rule = options[path].rule
        sharding = options[path].sharding
        if is_normuon(rule):
            zeros = normuon.mean_squares(moment_zeros(weight), rule)  # Which have the sharding of later values.
            return constrain(zeros, normuon.moment_sharding(sharding, zeros.ndim, rule))
        return constrain(moment_zeros(weight).real, sharding) if isinstance(rule, AdamW) else optax.MaskedNode()

    mu = map_with_path(first_moment, params)
    nu = map_with_path(second_moment, params)
    reduced_axes = {
        path: [axis % jnp.ndim(weight) for axis in as_tuple(rule.in_axes)]
        for path, weight in leaves_by_path(params).items()
        if is_normuon(rule := options[path].rule)
    }
    return with_nnx_placeholders(MuonState(zero_count(mu), mu, without_axis_names(nu, reduced_axes)))


def stored_moment(moment: Leaf, mu_dtype: DTypeLike) -> Leaf:
    """A complex one has no narrower dtype."""
    return moment if is_complex(moment) else moment.astype(mu_dtype)


def check_state(state: PyTree, weights: Mapping[str, ArrayOrShape], options: Mapping[str, LeafOptions]) -> None:
    """Raises unless the state has the moments that each weight's rule keeps, and names the rules it was made for."""
    mu, nu = ({path: jnp.shape(x) for path, x in leaves_by_path(tree).items()} for tree in (state.mu, state.nu))
    unknown = mu.keys() - weights.keys()
    if unknown:
        raise ValueError(f"The state has moments for {min(unknown)}, which is no parameter.")
    made_for = {}
    for path, weight in weights.items():
        shape = jnp.shape(weight)
        stored = (mu.get(path), nu.get(path))
        if stored[0] not in (None, shape):
            raise ValueError(f"The state's moments of {path} have shape {stored[0]}, not {shape}.")
        if stored != _moment_shapes(shape, options[path].rule):
            made_for[path] = _rule_that_keeps(*stored)
    if made_for:
        changes = ", ".join(f"{path} is now {options[path].rule}" for path in made_for)
        globs = ", ".join(f"{path!r}: {rule}" for path, rule in made_for.items())
        raise ValueError(
            f"The state was made under other rules: {changes}. To continue as before, give each the rule it had, "
            f"with its axes and split if it had any: rules=by_path({{{globs}}}). To change rules, call init again."
        )


def _moment_shapes(shape: _Shape, rule: Rule) -> tuple[_Shape | None, _Shape | None]:
    if isinstance(rule, Muon):
        return shape, normuon.moment_shape(shape, rule) if rule.normuon else None
    return (shape, shape) if isinstance(rule, AdamW) else (None, None)


def _rule_that_keeps(mu: _Shape | None, nu: _Shape | None) -> Rule:
    if mu is None:
        return Frozen()
    return AdamW() if nu == mu else Muon(normuon=nu is not None)
