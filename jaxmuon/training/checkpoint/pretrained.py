"""Fills the pipeline's stacks from a pretrained model."""

from jaxtyping import Array

from jaxmuon.models.hf import PretrainedWeights
from pipeline import Pipeline
from pipeline.checkpoint.parts import members_of
from pipeline.checkpoint.shards import assemble


def pretrained_stacks(pipe: Pipeline, weights: PretrainedWeights) -> list[dict[str, Array]]:
    """The parameters and the model's other variables. Each process reads only the layers that its devices hold."""
    members = members_of(pipe.places)
    return [
        {name: assemble(stack, members[name], weights.read) for name, stack in stacks.items()}
        for stacks in pipe.abstract_stacks()
    ]
