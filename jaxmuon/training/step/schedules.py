"""The learning rate at each update: a linear warm-up to its peak, and then the decay that the config names."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmuon.training.config.settings import Config


class Peak(NamedTuple):
    """A schedule's highest rate, and how far below that its first is.

    The host takes that difference in float64. In the step's float32, it would change the last bit of a stored run's
    rates.
    """

    rate: Float[ArrayLike, ""]
    rise: Float[ArrayLike, ""]

    @classmethod
    def of(cls, rate: float, config: Config) -> Self:
        return cls(np.float32(rate), np.float32(rate - rate / _warmup_steps(config)))


class Peaks(NamedTuple):
    """An argument of the compiled step, so that one program serves a whole sweep of rates."""

    muon: Peak
    adam: Peak

    @classmethod
    def of(cls, config: Config) -> Self:
        rate, adam_rate = config.optimizer.learning_rate, config.optimizer.adam_learning_rate
        return cls(Peak.of(rate, config), Peak.of(rate if adam_rate is None else adam_rate, config))


def build_schedule(config: Config, peak: Peak | None = None, start: int = 0) -> optax.Schedule:
    """The rate by the count of earlier updates. It begins at the count `start`, and past its end holds its last rate.

    The first step already moves, the warm-up's last is at the peak, and the run's last is at `final_lr_fraction` of it.
    """
    rate, rise = peak or Peaks.of(config).muon
    rising_steps, decay = _warmup_steps(config) - 1, _decay(config)
    last = (config.total_steps or _warmup_steps(config)) - 1

    def schedule(count: Int[ArrayLike, "*counts"]) -> Float[Array, "*counts"]:
        done = jnp.clip(jnp.asarray(count) - start, 0, last)
        warming_up = rate - rise * (1 - done / max(rising_steps, 1))
        return jnp.where(done < rising_steps, warming_up, rate * decay(done - rising_steps))

    return schedule


def updates_before_decay(config: Config) -> int | None:
    """How many updates the schedule has up to its last at the peak. None if it does not decay."""
    settings = config.optimizer
    if settings.schedule == "constant" or settings.final_lr_fraction == 1:
        return None
    if settings.schedule == "wsd":
        return max((config.total_steps or 1) - _decaying_steps(config), _warmup_steps(config))
    return _warmup_steps(config)


def _decaying_steps(config: Config) -> int:
    """Under `wsd`. A decay that would overlap the warm-up is shortened."""
    total = config.total_steps or 1
    return max(min(round(config.optimizer.decay_fraction * total), total - _warmup_steps(config)), 1)


def _decay(config: Config) -> optax.Schedule:
    """The share of the peak, by the steps since the warm-up ended."""
    settings, total = config.optimizer, config.total_steps or 1
    steps, final = max(total - _warmup_steps(config), 1), settings.final_lr_fraction
    match settings.schedule:
        case "cosine":
            return optax.cosine_decay_schedule(1.0, steps, final)
        case "linear":
            return optax.linear_schedule(1.0, final, steps)
        case "constant":
            return optax.constant_schedule(1.0)
        case "wsd":  # Warm-up, stable, decay.
            decaying = _decaying_steps(config)
            return lambda since: 1 - (1 - final) * jnp.maximum(since - (steps - decaying), 0) / decaying


def _warmup_steps(config: Config) -> int:
    return max(config.optimizer.warmup_steps, 1)
