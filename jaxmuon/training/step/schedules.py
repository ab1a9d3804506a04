"""The learning rate at each update: a linear warm-up to its peak, and then the decay that the config names."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmuon.training.config.settings import OptimizerConfig
from jaxmuon.training.config.specs import Schedule

Rate = Float[ArrayLike, ""]


class PeakLearningRates(NamedTuple):
    """Those at the end of the warm-up."""

    muon: Rate
    adam: Rate

    @classmethod
    def of(cls, settings: OptimizerConfig) -> Self:
        adam = settings.learning_rate if settings.adam_learning_rate is None else settings.adam_learning_rate
        return cls(np.float32(settings.learning_rate), np.float32(adam))


def build_schedule(settings: OptimizerConfig, schedule: Schedule, peak: Rate) -> optax.Schedule:
    """The rate by the count of earlier updates. Past its end it holds its last rate.

    The first step already moves, the warm-up's last is at the peak, and the run's last is at `final_lr_fraction` of it.
    """
    warmup = _warmup_steps(settings)
    decay = _decay(settings, schedule.total_steps or 1)
    last = (schedule.total_steps or warmup) - 1

    def rate_at(count: Int[ArrayLike, "*counts"]) -> Float[Array, "*counts"]:
        done = jnp.clip(jnp.asarray(count) - schedule.start, 0, last)
        return jnp.where(done + 1 < warmup, (done + 1) / warmup, decay(done + 1 - warmup)) * peak

    return rate_at


def updates_before_decay(settings: OptimizerConfig, total_steps: int) -> int | None:
    """How many updates the schedule has up to its last at the peak. None if it does not decay."""
    if settings.schedule == "constant" or settings.final_lr_fraction == 1:
        return None
    if settings.schedule == "wsd":
        return max(total_steps - _decaying_steps(settings, total_steps), _warmup_steps(settings))
    return _warmup_steps(settings)


def _decay(settings: OptimizerConfig, total_steps: int) -> optax.Schedule:
    """The share of the peak, by the steps since the warm-up ended."""
    steps = max(total_steps - _warmup_steps(settings), 1)
    final = settings.final_lr_fraction
    match settings.schedule:
        case "cosine":
            return optax.cosine_decay_schedule(1.0, steps, final)
        case "linear":
            return optax.linear_schedule(1.0, final, steps)
        case "constant":
            return optax.constant_schedule(1.0)
        case "wsd":  # Warm-up, stable, decay.
            decaying = _decaying_steps(settings, total_steps)
            return lambda since: 1 - (1 - final) * jnp.maximum(since - (steps - decaying), 0) / decaying


def _decaying_steps(settings: OptimizerConfig, total_steps: int) -> int:
    """Under `wsd`. A decay that would overlap the warm-up is shortened."""
    return max(min(round(settings.decay_fraction * total_steps), total_steps - _warmup_steps(settings)), 1)


def _warmup_steps(settings: OptimizerConfig) -> int:
    return max(settings.warmup_steps, 1)
