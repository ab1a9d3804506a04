"""The compiled steps of a run whose batch grows."""

import jax

from jaxmuon.models import Batch
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.batches import Samples
from jaxmuon.training.step.train_step import CompiledStep, Metrics, TrainStep


class RampedStep:
    """Takes a batch of any size. `full` is compiled already, and a smaller size is compiled when it comes."""

    def __init__(self, train_step: TrainStep, full: CompiledStep) -> None:
        self._train_step = train_step
        self._programs = {train_step.spec.batch.size: full}

    def __call__(self, state: TrainState, batch: Samples | Batch) -> tuple[TrainState, Metrics]:
        size = len(jax.tree.leaves(batch)[0]) // self._train_step.layout.context
        if size not in self._programs:
            log.info(f"Compiling for batches of {size:,}...")
            self._programs[size] = self._train_step.with_batch_size(size).compile_step()
        return self._programs[size](state, batch)
