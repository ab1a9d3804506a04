"""All that a run holds on its devices, whatever its model and optimizer are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array, Int

from pipeline import Place
from pipeline.checkpoint.parts import Parts, join_parts, split_into_parts

MODEL_PARTS = ("params", "model_state")
AVERAGE = "average"

Stacks = dict[str, Any]
"""Variables as the pipeline holds them: like layers' in one `[stage, slot, ...]` array, and a tied one alone."""


class TrainState(NamedTuple):
    """`params` are float32. `model_state` is the model's other variables, such as expert biases.

    The `average` is that of the `params` under `optimizer.ema`. Under LoRA the `params` are the adapters, and the
    `base` is the frozen weights, in the dtype that layers see. No checkpoint holds those.
    """

    params: Stacks
    model_state: Stacks
    optimizer: Any
    average: Stacks | None = None
    base: Stacks | None = None


class StateSpec(NamedTuple):
    """What a checkpoint needs to know of a state.

    Attributes:
        abstract: Its shapes and shardings.
        places: Where each variable lies in the stacks.
        moments_since: For each weight that is not frozen, the updates before its moments began.
    """

    abstract: TrainState
    places: Mapping[str, Place]
    moments_since: dict[str, int]


class KernelChoice(NamedTuple):
    """What a run chose on one kind of device.

    Attributes:
        device_kind: As JAX reports it.
        ops: For each op that had a kernel to choose, the names of those that it runs. No name means its reference.
    """

    device_kind: str
    ops: dict[str, list[str]]


def update_count(optimizer_state: Mapping[str, Any]) -> Int[Array, ""]:
    """The steps that were not skipped."""
    return optimizer_state["muon"].count


def to_parts(state: TrainState) -> Parts:
    return split_into_parts(state._replace(base=None), state.params | state.model_state)


def from_parts(parts: Parts, like: TrainState) -> TrainState:
    return join_parts(parts, like._replace(base=None), like.params | like.model_state)._replace(base=like.base)
