"""Pipeline stages under `shard_map` for Flax NNX layers, in which a shared weight is one leaf."""

from pipeline.api import Pipeline
from pipeline.layers import Shared

__all__ = ["Pipeline", "Shared"]
