"""Pipeline stages under `shard_map` for Flax NNX layers, in which a shared weight is one leaf."""

from pipeline.api import Pipeline
from pipeline.initialize import abstract_layers
from pipeline.layers import Shared
from pipeline.layout import layer_costs

__all__ = ["Pipeline", "Shared", "abstract_layers", "layer_costs"]
