"""The state that a run's first step takes: a checkpoint's, a pretrained model's, or random weights."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxmuon.models.hf import PretrainedWeights
from jaxmuon.optim import map_with_path
from jaxmuon.training.checkpoint.health import has_overflowed, non_finite
from jaxmuon.training.checkpoint.pretrained import pretrained_stacks
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.state import AVERAGE, MODEL_PARTS, TrainState, from_parts, to_parts
from jaxmuon.training.step.train_step import CompiledStep, TrainStep
from pipeline.checkpoint.parts import UNSTACKED


def compile_and_initialize(train_step: TrainStep) -> tuple[CompiledStep, TrainState]:
    with ThreadPoolExecutor(1) as pool:  # For the first third of its work, the compiler uses only one core.
        compiling = pool.submit(train_step.lower_step().compile, train_step.compiler_options)
        init = train_step.compile_init()
        return CompiledStep(compiling.result(), train_step.rates), init()


def load_pretrained_state(weights: PretrainedWeights, train_step: TrainStep) -> TrainState:
    return train_step.start(*pretrained_stacks(train_step.pipe, weights))


def restore_state(saved: CheckpointReader, train_step: TrainStep) -> TrainState:
    """A weight that was frozen starts as under a fresh optimizer."""
    return _fresh_except(saved.manifest.moments_since, saved.restore(train_step.state_spec), train_step)


def restore_finite(saved: CheckpointReader, train_step: TrainStep) -> TrainState:
    state = restore_state(saved, train_step)
    if has_overflowed(state):
        raise non_finite(saved.step)
    return state


def _fresh_except(trained: Collection[str], state: TrainState, train_step: TrainStep) -> TrainState:
    """Starts the optimizer's state afresh in every slot, padding too, but those of the `trained` weights."""
    is_trained = train_step.pipe.stack_options(
        map_with_path(lambda path, _: path in trained, train_step.model.abstract_params)
    )
    if all(slots.all() for slots in is_trained.values()):
        return state

    def fill(state: TrainState) -> TrainState:
        parts = to_parts(state)
        fresh = to_parts(train_step.start(state.params, state.model_state))
        for part in parts.keys() - {*MODEL_PARTS, AVERAGE, UNSTACKED}:
            for stack, stored in parts[part].items():
                mask = np.expand_dims(is_trained[stack], tuple(range(is_trained[stack].ndim, stored.ndim)))
                parts[part][stack] = jnp.where(mask, stored, fresh[part][stack])
        return from_parts(parts, state)

    shardings = jax.tree.map(lambda leaf: leaf.sharding, train_step.abstract_state)
    return jax.jit(fill, donate_argnums=0, out_shardings=shardings)(state)
