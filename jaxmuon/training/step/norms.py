"""The sizes of a step's gradients, weights and updates, which are the same on any mesh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmuon.training.config.settings import OptimizerConfig
from jaxmuon.training.state import Stacks
from jaxmuon.training.step.by_layer import ByLayer
from jaxmuon.training.step.model import PipelinedModel
from jaxmuon.training.step.optimizer import held_weights
from jaxmuon.training.step.per_weight import rule_names
from pipeline.checkpoint.parts import members_of


class Norms:
    """A tied weight belongs to the first layer that uses it."""

    def __init__(self, settings: OptimizerConfig, model: PipelinedModel) -> None:
        held = held_weights(settings, model)
        rules = rule_names(settings, model)
        owners = {path: model.owners[path] for path in rules}
        moving = {path: rule for path, rule in rules.items() if path not in held}
        self._by_layer = _Groups(model, owners)
        self._by_rule = _Groups(model, moving)

    def measure(self, params: Stacks, grads: Stacks, updates: Stacks) -> dict[str, Any]:
        layers = tuple(self._by_layer.names)
        metrics: dict[str, Any] = {
            "grad_norm/by_layer": ByLayer(jnp.sqrt(self._by_layer.sums_of_squares(grads)), layers),
            "weight_norm/by_layer": ByLayer(jnp.sqrt(self._by_layer.sums_of_squares(params)), layers),
        }
        rules = self._by_rule.names
        if rules:  # Every weight may be at a ratio of 0.
            rms = jnp.sqrt(self._by_rule.sums_of_squares(updates) / self._by_rule.sizes)
            metrics |= {f"update_rms/{rule}": value for rule, value in zip(rules, rms, strict=True)}
        return metrics


class _Groups:
    """Named groups of weights, given as a name for each path. Other weights, and padding slots, are in none.

    Attributes:
        names: The groups, in the order of the layers in which they first appear.
        sizes: How many numbers each has.
    """

    def __init__(self, model: PipelinedModel, groups: Mapping[str, str]) -> None:
        position = {layer: n for n, layer in enumerate(model.layers)}
        in_order = sorted(groups, key=lambda path: position[model.owners[path]])
        self.names = list(dict.fromkeys(groups[path] for path in in_order))
        self.sizes = np.zeros(len(self.names))
        numbers = {name: n for n, name in enumerate(self.names)}
        (stacks, _) = model.pipe.abstract_stacks()
        # For each stack, its weights' groups as `[stage, slot]`, or for a tied weight as a scalar. -1 is none.
        self._numbers: dict[str, np.ndarray] = {}
        for stack, members in members_of({path: model.pipe.places[path] for path in groups}).items():
            is_tied = next(iter(members.values())).stage is None
            self._numbers[stack] = np.full(() if is_tied else stacks[stack].shape[:2], -1, np.int32)
            for path, place in members.items():
                self._numbers[stack][() if is_tied else (place.stage, place.slot)] = numbers[groups[path]]
                self.sizes[numbers[groups[path]]] += math.prod(model.variables[path].shape)

    def sums_of_squares(self, stacks: Stacks) -> Float[Array, " groups"]:
        """Each weight is summed where it lies, so that only one number for it leaves its device."""
        squares = {
            stack: jnp.square(stacks[stack]).sum(tuple(range(numbers.ndim, stacks[stack].ndim)))
            for stack, numbers in self._numbers.items()
        }
        return jax.ops.segment_sum(_joined(squares), _joined(self._numbers), len(self.names))


def _joined(by_stack: Mapping[str, Array | np.ndarray]) -> Array:
    """As one vector. The stacks are joined along their slots first, so that the stages exchange them all at once."""
    tied = [jnp.reshape(x, 1) for x in by_stack.values() if x.ndim == 0]
    stacked = [x for x in by_stack.values() if x.ndim]
    return jnp.concatenate([*tied, jnp.concatenate(stacked, axis=1).ravel()] if stacked else tied)
