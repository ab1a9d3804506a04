"""Fills the pipeline's stacks from a pretrained model."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxmuon.models.hf import PretrainedWeights
from pipeline import Pipeline
from pipeline.checkpoint.parts import members_of
from pipeline.checkpoint.shards import Slices, assemble


def pretrained_stacks(pipe: Pipeline, weights: PretrainedWeights) -> list[dict[str, Array]]:
    """The parameters and the model's other variables."""
    return [filled_stacks(pipe, stacks, weights.read) for stacks in pipe.abstract_stacks()]


def filled_stacks(
    pipe: Pipeline, stacks: Mapping[str, jax.ShapeDtypeStruct], read: Callable[[str, Slices], Any]
) -> dict[str, Array]:
    """Each process reads only the layers that its devices hold."""
    members = members_of(pipe.places)
    return {name: assemble(stack, members[name], read) for name, stack in stacks.items()}
