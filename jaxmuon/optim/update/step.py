"""From a weight's direction to its update: the rate, and decoupled or cautious weight decay."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Inexact

from jaxmuon.optim.base.arrays import Leaf
from jaxmuon.optim.base.rules import MatrixRule
from jaxmuon.optim.lr_ratio import hold_where_zero
from jaxmuon.optim.options.leaf_options import LeafOptions
from jaxmuon.optim.update.hyperball import hyperball_update


def weight_update(
    options: LeafOptions,
    weight: Inexact[ArrayLike, "*shape"],
    direction: Leaf,
    learning_rate: Float[Array, ""],
    cautious_decay: bool,
) -> Leaf:
    """The change in one weight: `-rate (U + weight_decay W)`, or hyperball's."""
    weight = jnp.asarray(weight, jnp.result_type(weight, jnp.float32))
    rate = learning_rate * options.lr_ratio
    if isinstance(options.rule, MatrixRule) and options.rule.hyperball:
        step = hyperball_update(weight, direction, rate, options.rule)
    else:
        decayed = _where_shrinking(weight, direction) if cautious_decay else weight
        step = -rate * jnp.where(options.decay_mask, direction + options.weight_decay * decayed, direction)
    return hold_where_zero(options.lr_ratio, step)


def _where_shrinking(weight: Leaf, direction: Leaf) -> Leaf:
    """The entries that the step does not push away from zero, so that decay never works against it.

    Chen et al., "Cautious Weight Decay", arXiv 2510.12402.
    """
    return jnp.where((direction.conj() * weight).real >= 0, weight, 0)
