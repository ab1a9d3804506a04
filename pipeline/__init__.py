"""Pipeline stages under `shard_map` for Flax NNX layers, in which a shared weight is one leaf."""

from pipeline.api import Pipeline
from pipeline.execution.initialize import abstract_layers
from pipeline.stacks.in_stack import InStack
from pipeline.stacks.layers import Shared
from pipeline.stacks.layout import balanced_layout, layer_costs
from pipeline.stacks.storage import Place

__all__ = ["InStack", "Pipeline", "Place", "Shared", "abstract_layers", "balanced_layout", "layer_costs"]
