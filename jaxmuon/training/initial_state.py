"""The state that a run's first step takes: a checkpoint's, a pretrained model's, or random weights."""

import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmuon.models import ModelConfig
from jaxmuon.models.hf import Base, PretrainedWeights, pretrained_config
from jaxmuon.models.weights import declaration_of
from jaxmuon.optim import map_with_path
from jaxmuon.training.checkpoint.adapters import OpenBase, find_base, merged_weights
from jaxmuon.training.checkpoint.export import write_merged
from jaxmuon.training.checkpoint.health import has_overflowed, non_finite
from jaxmuon.training.checkpoint.pretrained import filled_stacks, pretrained_stacks
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.cluster.mesh import is_main_process
from jaxmuon.training.cluster.sync import main_process_first, raise_on_all_hosts
from jaxmuon.training.config.files import stored_config
from jaxmuon.training.config.specs import StepSpec
from jaxmuon.training.resume import ResumePoint
from jaxmuon.training.run_folder import RunFolder, is_saved_config
from jaxmuon.training.state import AVERAGE, MODEL_PARTS, Stacks, TrainState, from_parts, to_parts
from jaxmuon.training.step.train_step import CompiledStep, TrainStep
from pipeline.checkpoint.parts import UNSTACKED
from pipeline.checkpoint.shards import Slices


class InitialState:
    """Making one opens and checks the files that the weights come from. All processes must do so together.

    Attributes:
        base: Under LoRA, the frozen model. One that is made from the checkpoint of `init_from` waits for `prepare`.
    """

    def __init__(self, start: ResumePoint, spec: StepSpec, folder: RunFolder) -> None:
        self._start = start
        self._spec = spec
        self._folder = folder
        self.base: OpenBase | None = None
        self._weights: PretrainedWeights | None = None
        saved = start.checkpoint
        self._keeps_adapters = bool(saved) and stored_config(saved.manifest.config).lora.is_like(spec.lora)
        self._makes_base = bool(saved and spec.lora.rank and not self._keeps_adapters)
        with main_process_first(folder.path):  # Where hosts share the hub's cache, it downloads for all.
            opened = self._open()
        if opened:
            with raise_on_all_hosts():
                opened = opened.checked(together=True)
                if spec.lora.rank:
                    self.base = opened
                elif saved:
                    self._weights = merged_weights(saved, opened)

    @property
    def is_trained(self) -> bool:
        """Whether the weights come from elsewhere, and this run has not yet changed them."""
        return not self._start.own_checkpoint and bool(self._start.checkpoint or self._spec.model.pretrained)

    def identity(self) -> str:
        """For a new run, that of the `StoredModel` whose weights it starts from, or "" if they are random."""
        saved = self._start.checkpoint
        if saved and not self._makes_base:
            return saved.identity
        if self.base:
            return self.base.source.digest or ""
        return self._weights.digest() if self._weights else ""

    def prepare(self) -> None:
        """A checkpoint may be dropped, so adapters on its weights get a copy of them in the run's own folder."""
        saved = self._start.checkpoint
        if not (self._makes_base and saved and self._start.data_state):
            return
        with main_process_first(self._folder.path):
            if is_main_process():
                log.info(f"Writing the weights of init_from to {self._folder.base}, as the base of the adapters...")
                write_merged(saved, self._start.data_state.folder, self._folder.base, self._spec.compute_dtype)
            base = OpenBase.of(Base(str(self._folder.base)), self._spec.model)
        self.base = base.checked(together=True)

    def load(self, train_step: TrainStep) -> TrainState | None:
        """None if the weights are to be random."""
        saved = self._start.checkpoint
        if saved and self._start.keeps_optimizer:
            return self.restore(saved, train_step)
        if saved and self._keeps_adapters:
            params, model_state, *_ = saved.restore_model(train_step.state_spec)
            return with_base(train_step.start(params, model_state), self.base, train_step)
        if self.base:
            model_state = filled_stacks(train_step.pipe, train_step.abstract_state.model_state, self.base.weights.read)
            return with_base(train_step.start(_new_adapters(train_step), model_state), self.base, train_step)
        return train_step.start(*pretrained_stacks(train_step.pipe, self._weights)) if self._weights else None

    def restore(self, saved: CheckpointReader, train_step: TrainStep) -> TrainState:
        return with_base(restore_finite(saved, train_step), self.base, train_step)

    def _open(self) -> OpenBase | None:
        """The base that this run or its parent has, unchecked."""
        model = self._spec.model
        saved = self._start.checkpoint
        if self._makes_base:
            _check_has_room_for_base(self._folder)
            return None
        if saved and self._start.data_state:
            return find_base(saved, self._start.data_state.folder) if saved.manifest.base else None
        if self._spec.lora.rank:
            _check_can_adapt(model)
            return OpenBase.of(Base(model.pretrained or "", model.revision), model)
        if model.pretrained:
            self._weights = PretrainedWeights(model.pretrained, model)
        return None


def with_base(state: TrainState, base: OpenBase | None, train_step: TrainStep) -> TrainState:
    stacks = train_step.abstract_state.base
    return state._replace(base=filled_stacks(train_step.pipe, stacks, base.weights.read)) if base else state


def compile_and_initialize(train_step: TrainStep) -> tuple[CompiledStep, TrainState]:
    with ThreadPoolExecutor(1) as pool:  # For the first third of its work, the compiler uses only one core.
        compiling = pool.submit(train_step.lower_step().compile, train_step.compiler_options)
        init = train_step.compile_init()
        return CompiledStep(compiling.result(), train_step.rates), init()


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
    is_trained = train_step.model.stack_options(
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

    shardings = jax.tree.map(lambda leaf: leaf.sharding, train_step.state_spec.abstract)
    return jax.jit(fill, donate_argnums=0, out_shardings=shardings)(state)


def _new_adapters(train_step: TrainStep) -> Stacks:
    """Each is drawn by its path, so that every layout gets the same."""
    key = jax.random.key(train_step.spec.seed)

    def draw(path: str, index: Slices) -> np.ndarray:
        variable = train_step.model.variables[path]
        initializer: Any = declaration_of(variable).initializer
        return np.asarray(initializer(jax.random.fold_in(key, zlib.crc32(path.encode())), variable.shape))[index]

    return filled_stacks(train_step.pipe, train_step.abstract_state.params, draw)


def _check_can_adapt(model: ModelConfig) -> None:
    if not model.pretrained:
        raise ValueError(
            "lora.rank is set, but there are no trained weights to adapt. Set model.pretrained or init_from."
        )
    stored = pretrained_config(model.pretrained, model.revision).vocab_size
    if model.vocab_size > stored:
        raise ValueError(f"model.vocab_size adds tokens, which lora.rank would leave untrained. Set it to {stored}.")


def _check_has_room_for_base(folder: RunFolder) -> None:
    """What an earlier start of the run has left there may go."""
    if folder.base.is_symlink() or (folder.base.exists() and not is_saved_config(folder.config)):
        raise ValueError(
            f"output_dir holds {folder.base}, which the run would overwrite. Move it, or change output_dir."
        )
