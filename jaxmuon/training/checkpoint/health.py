"""Whether a state is worth going on from, and so which checkpoints a save may push out."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmuon.training.state import TrainState

MOST_RISE = 1.0
"""In nats. A batch's noise is far less, and a model that has collapsed loses far more."""


class GoodStep(NamedTuple):
    """A checkpoint, and the lowest loss on a batch that it or an earlier one gave."""

    step: int
    lowest_loss: float


def latest_good(before: GoodStep | None, step: int, loss: float) -> GoodStep | None:
    """A run can collapse with every number finite, and must then still have somewhere to go back to."""
    lowest = before.lowest_loss if before else math.inf
    return GoodStep(step, min(loss, lowest)) if loss < lowest + MOST_RISE else before


def loss_spike_warning(good: GoodStep | None, step: int, loss: float | None) -> str:
    """A warning, if this step has been judged, and not found good."""
    if loss is None or good is None or good.step == step:
        return ""
    return (
        f"The loss had risen from {good.lowest_loss:.3f} to {loss:.3f} at step {step}, so checkpoint {good.step} is "
        "kept as the last good one."
    )


def has_overflowed(state: TrainState) -> bool:
    """The loss may hide it: a norm turns huge activations into zeros. All processes must call it together."""
    return not _is_finite(state)


def diverged(when: str) -> FloatingPointError:
    return FloatingPointError(
        f"The loss, a gradient or a weight was not finite {when}. Earlier checkpoints are kept: to go back to one, "
        "move the later ones away. A lower optimizer.learning_rate may help."
    )


def non_finite(step: int) -> FloatingPointError:
    return diverged(f"at step {step}, so checkpoint {step} may be ruined")


@jax.jit
def _is_finite(state: TrainState) -> Bool[Array, ""]:
    squares = [jnp.square(weights) for weights in state.params.values()]
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((squares, state.optimizer))]).all()
