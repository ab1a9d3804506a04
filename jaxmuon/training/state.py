"""All that a run holds on its devices, whatever its model and optimizer are."""

from typing import Any, NamedTuple

from jaxmuon.training.step.model import Stacks
from pipeline.checkpoint.parts import Parts, join_parts, split_into_parts

MODEL_PARTS = ("params", "model_state")


class TrainState(NamedTuple):
    """`params` are float32. `model_state` is the model's other variables, such as expert biases."""

    params: Stacks
    model_state: Stacks
    optimizer: Any


def to_parts(state: TrainState) -> Parts:
    return split_into_parts(state, state.params | state.model_state)


def from_parts(parts: Parts, like: TrainState) -> TrainState:
    return join_parts(parts, like, like.params | like.model_state)
