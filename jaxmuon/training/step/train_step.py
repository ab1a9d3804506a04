"""The compiled functions of a run: initialise, train one step, evaluate."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, Key, PyTree, Shaped

import jaxmuon
from jaxmuon.data import Packed, Rows, WeightedBatch
from jaxmuon.models import Batch
from jaxmuon.models.batch import with_mean_one
from jaxmuon.models.decoder.preference import SEQUENCE_LOG_PROBS
from jaxmuon.models.family import model_code
from jaxmuon.models.ops import (
    NVIDIA,
    Architecture,
    KernelCall,
    Kernels,
    architecture_of,
    record_kernel_calls,
    use_kernels,
)
from jaxmuon.models.weights import dtype_of
from jaxmuon.optim import leaves_by_path
from jaxmuon.training.cluster.hardware import has_float8, without_float8
from jaxmuon.training.cluster.layout import BATCH_AXES, Layout
from jaxmuon.training.config.specs import StepSpec
from jaxmuon.training.state import Stacks, StateSpec, TrainState, update_count
from jaxmuon.training.step.batches import Samples, abstract_batch, as_batch, on_devices, own_rows, without_copies
from jaxmuon.training.step.by_layer import ByLayer, sown_by_layer
from jaxmuon.training.step.compiler import Options, exchange_options, step_options
from jaxmuon.training.step.model import PipelinedModel
from jaxmuon.training.step.norms import Norms
from jaxmuon.training.step.optimizer import (
    Rates,
    build_optimizer,
    frozen_slots,
    held_weights,
    moving_average,
    uses_muon_kernel,
)
from jaxmuon.training.step.qk_clip import QkClip, largest_logit
from jaxmuon.training.step.schedules import build_schedule
from pipeline.checkpoint.parts import with_shardings

Metrics = dict[str, Shaped[Array, ""] | ByLayer]

_STEP_METRICS = {"loss", "grad_norm", "learning_rate", "skipped"}
_RUN_METRICS = {"step", "eval_loss", "eval_tokens", "initial_eval_loss", "tokens_per_second", "mfu"}
_SMALL_STEP = 10**9  # Parameters times tokens: about a third of a second on two cores.


class DryRun(NamedTuple):
    """What tracing the layers tells, with references in place of the kernels, which may not have been checked yet."""

    working_bytes: Any  # As `Pipeline.working_bytes` gives them.
    kernel_calls: list[KernelCall]


class CompiledStep(NamedTuple):
    """A program that serves any rates, and this run's."""

    program: jax.stages.Compiled
    rates: Rates

    def __call__(self, state: TrainState, batch: Samples | Batch) -> tuple[TrainState, Metrics]:
        return self.program(state, batch, self.rates)


def available_kernels(setting: str | Mapping[str, str], architecture: Architecture) -> Kernels:
    """Under that value of `kernels`."""
    if isinstance(setting, str):
        return Kernels(architecture if setting == "auto" else None)
    return Kernels(architecture, ops_off=frozenset(op for op, mode in setting.items() if mode == "xla"))


class TrainStep:
    """Holds no arrays, and compiles nothing until it is used.

    A resumed run has had `updates`, and `moments_since` counts those before each trained weight's moments began.
    `kernels` are by default all that the mesh's devices have, unchecked: see `kernels/choice.py`. `devices_per_host` is
    as in `PipelinedModel`.
    """

    def __init__(
        self,
        spec: StepSpec,
        layout: Layout,
        mesh: Mesh | AbstractMesh,
        updates: int = 0,
        moments_since: Mapping[str, int] = {},
        kernels: Kernels | None = None,
        devices_per_host: int | None = None,
    ) -> None:
        self.spec = spec
        self.layout = layout
        self.mesh: Any = mesh
        self._devices_per_host = devices_per_host
        if kernels is None:
            device = self.mesh.devices.flat[0]
            if spec.dtype == "float8" and not has_float8(device):
                raise without_float8(device.device_kind)
            kernels = available_kernels(spec.kernels, architecture_of(device))
        self.kernels = kernels
        self._dry_runs: dict[Kernels, DryRun] = {}
        self.model = PipelinedModel(
            spec.model, spec.loss, spec.batch.seq_len, layout, mesh, devices_per_host, spec.dtype == "float8", spec.lora
        )
        self.pipe = self.model.pipe
        self._microbatches = layout.microbatches * math.prod(mesh.shape[axis] for axis in BATCH_AXES)
        places = self.pipe.places
        self._frozen = frozen_slots(spec.optimizer, self.model)
        self.frozen_stacks = [*self.model.base_stacks, *(stack for stack, slots in self._frozen.items() if slots.all())]
        self.moments_since = {
            path: moments_since.get(path, updates)
            for path, (stack, stage, slot) in places.items()
            if stack in self._frozen and not self._frozen[stack][() if stage is None else (stage, slot)]
        }
        self._stacks_with_frozen = {place.stack for path, place in places.items() if path not in self.moments_since}
        self.compute_dtypes = {
            place.stack: dtype_of(self.model.variables[path], spec.compute_dtype) for path, place in places.items()
        }
        self.rates = Rates.of(spec.optimizer, self.model)
        self._tx = self._optimizer(self.rates)
        limit = spec.optimizer.qk_clip
        self._qk_clip = (
            QkClip(limit, self.model.layers, places, held_weights(spec.optimizer, self.model)) if limit else None
        )

        params, model_state = self.pipe.abstract_stacks()
        shapes = jax.eval_shape(self._with_base_apart, params, model_state)
        self.abstract_state = with_shardings(shapes, params | model_state, places, mesh)
        self.abstract_batch = abstract_batch(spec.batch, layout, mesh)
        saved_places = {path: place for path, place in places.items() if path not in self.model.base}
        self.state_spec = StateSpec(self.abstract_state._replace(base=None), saved_places, self.moments_since)

        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        replicated = NamedSharding(mesh, PartitionSpec())
        self.init = jax.jit(self._init, out_shardings=shardings)
        self.start = jax.jit(self._start, donate_argnums=(0, 1), out_shardings=shardings._replace(base=None))
        options = exchange_options(mesh)
        self._jitted_step = jax.jit(
            self._step, donate_argnums=0, out_shardings=(shardings, replicated), compiler_options=options
        )
        self.evaluate = jax.jit(self._held_out_metrics, compiler_options=options)

    def step(self, state: TrainState, batch: Samples | Batch) -> tuple[TrainState, Metrics]:
        """Consumes the state. The first call compiles, without those `compiler_options` that only save time."""
        return self._jitted_step(state, batch, self.rates)

    @property
    def compiler_options(self) -> Options:
        layout = self.layout
        return step_options(self.mesh, has_fsdp=layout.fsdp, has_exchange=layout.expert > 1, is_small=self._is_small)

    @property
    def _is_small(self) -> bool:
        return self.model.parameter_count * self.spec.batch.tokens < _SMALL_STEP

    def compile_init(self) -> jax.stages.Compiled:
        options = self.compiler_options
        if options and self._is_small:
            options["xla_backend_optimization_level"] = 0  # It runs once, in less time than optimising it would take.
        return self.init.lower().compile(options)

    def trace_step(self) -> jax.stages.Traced:
        return self._jitted_step.trace(self.abstract_state, self.abstract_batch, self.rates)

    def lower_step(self) -> jax.stages.Lowered:
        return self.trace_step().lower()

    def compile_step(self, options: Options | None = None) -> CompiledStep:
        return CompiledStep(self.lower_step().compile(self.compiler_options | (options or {})), self.rates)

    @functools.cached_property
    def norms(self) -> Norms:
        return Norms(self.spec.optimizer, self.model)

    @property
    def dry_run(self) -> DryRun:
        return self.dry_run_with(self.kernels)

    def dry_run_with(self, kernels: Kernels) -> DryRun:
        """Other kernels may get other calls, since a layer may shape its arrays to suit the one that will run."""
        if kernels not in self._dry_runs:
            arguments = jax.eval_shape(self.pipeline_arguments, self.abstract_state, self.abstract_batch)
            with self.tracing(), use_kernels(kernels), record_kernel_calls() as calls:
                working_bytes = self.pipe.working_bytes(**arguments, frozen=self.frozen_stacks)
            self._dry_runs[kernels] = DryRun(working_bytes, calls)
        return self._dry_runs[kernels]

    def with_kernels(self, kernels: Kernels) -> "TrainStep":
        if kernels == self.kernels:
            return self
        return TrainStep(self.spec, self.layout, self.mesh, 0, self.moments_since, kernels, self._devices_per_host)

    def with_batch_size(self, size: int) -> "TrainStep":
        """For a smaller batch. It has the fewest microbatches that are no larger, and the same state."""
        layout = self.layout
        rows = size // layout.data
        most_rows = self.spec.batch.size // (layout.data * layout.microbatches)
        count = next(count for count in range(1, rows + 1) if rows % count == 0 and rows // count <= most_rows)
        arguments = self.mesh, 0, self.moments_since, self.kernels, self._devices_per_host
        return TrainStep(self.spec.with_batch_size(size), layout._replace(microbatches=count), *arguments)

    @functools.cached_property
    def profile(self) -> Any:
        """As `Pipeline.profile` gives it. References replace the kernels that are not written in plain JAX."""
        arguments = jax.eval_shape(self.pipeline_arguments, self.abstract_state, self.abstract_batch)
        is_gpu = self.kernels.architecture in (*NVIDIA, "other")
        plain = dataclasses.replace(self.kernels, architecture="other" if is_gpu else None)
        with self.tracing(), use_kernels(plain):
            return self.pipe.profile(**arguments, frozen=self.frozen_stacks)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The settings under which the model is traced."""
        # Accelerators round the operands of a float32 product unless told not to.
        precision = "highest" if self.spec.dtype == "float32" else "default"
        with jax.default_matmul_precision(precision), use_kernels(self.kernels):
            yield

    def pipeline_arguments(self, state: TrainState, batch: Samples | Batch) -> dict[str, Any]:
        """What the pipeline's methods take: weights in the compute dtype, the batch, and a key for any dropout."""
        batch = as_batch(batch)
        batch = batch._replace(weights=with_mean_one(batch.weights))
        with model_code():
            inputs = batch.tokens, self.spec.model.pipeline_batch(batch, self.spec.loss)
        params = self._in_compute_dtypes(state.params) | (state.base or {})
        updates = 0 if state.optimizer is None else update_count(state.optimizer)
        key = jax.random.fold_in(self._key(), updates) if self.model.is_random else None
        return {"params": params, "inputs": inputs, "targets": None, "state": state.model_state, "key": key}

    def own_rows(self, size: int | None = None) -> Int[np.ndarray, " rows"]:
        """What this process must read of a batch, which is by default of the full `size`."""
        return own_rows(size or self.spec.batch.size, self.layout, self.mesh)

    def shard_batch(self, rows: Rows) -> Samples | Batch:
        """From this process's rows to the whole batch, on the devices."""
        return on_devices(rows, self.mesh)

    def weighted_loss(self, state: TrainState, batches: Iterable[WeightedBatch]) -> float:
        return self.weighted_metrics(state, batches)["loss"]

    def weighted_metrics(self, state: TrainState, batches: Iterable[WeightedBatch]) -> dict[str, float]:
        """The sums of each batch's `loss`, and for pairs of its rewards, times its share."""
        totals = collections.defaultdict(float)
        started = ((share, self.evaluate(state, self.shard_batch(rows))) for rows, share, _ in batches)
        # The devices start on a batch before the host waits for the one before.
        for (share, metrics), _ in itertools.pairwise(itertools.chain(started, [(0, {})])):
            for name in sorted(metrics.keys() - {SEQUENCE_LOG_PROBS}):
                totals[name] += share * float(metrics[name])
        return dict(totals)

    def log_probs(self, state: TrainState, pairs: Packed) -> Float[np.ndarray, "batch seq"]:
        """For a whole batch of `pairs`, what would be their `reference`."""
        own = jax.tree.map(lambda x: x[self.own_rows()], pairs._replace(reference=np.zeros_like(pairs.weights)))
        return without_copies(np.asarray(self.evaluate(state, self.shard_batch(own))[SEQUENCE_LOG_PROBS]), self.layout)

    def _held_out_metrics(self, state: TrainState, batch: Samples | Batch) -> dict[str, Array]:
        with self.tracing():
            loss, stats = self.model.evaluation_pipe.evaluate(**self.pipeline_arguments(state, batch))
        metrics = self._model_metrics(loss, stats)
        if not self.spec.batch.is_preference:
            return {"loss": metrics["lm_loss"]}
        (log_probs,) = (value for path, value in stats.items() if path.endswith(f"/{SEQUENCE_LOG_PROBS}"))
        rewards = {name: value for name, value in metrics.items() if "reward" in name}
        return {"loss": metrics["dpo_loss"], SEQUENCE_LOG_PROBS: log_probs, **rewards}

    def _key(self) -> Key[Array, ""]:
        return jax.random.key(self.spec.seed)

    def _optimizer(self, rates: Rates) -> Any:
        has_kernel = uses_muon_kernel(self.kernels)
        return build_optimizer(self.spec, self.model, self.moments_since, has_kernel, rates)

    def _init(self) -> TrainState:
        return self._with_base_apart(*self.model.init(self._key()))

    def _with_base_apart(self, params: Stacks, model_state: Stacks) -> TrainState:
        base = self._in_compute_dtypes({stack: params[stack] for stack in self.model.base_stacks})
        trained = {stack: weights for stack, weights in params.items() if stack not in base}
        return self._start(trained, model_state)._replace(base=base or None)

    def _in_compute_dtypes(self, params: Stacks) -> Stacks:
        return {stack: weights.astype(self.compute_dtypes[stack]) for stack, weights in params.items()}

    def _start(self, params: Stacks, model_state: Stacks) -> TrainState:
        return TrainState(params, model_state, self._tx.init(params), params if self.spec.optimizer.ema else None)

    def _step(self, state: TrainState, batch: Samples | Batch, rates: Rates) -> tuple[TrainState, Metrics]:
        with self.tracing():
            arguments = self.pipeline_arguments(state, batch)
            (loss, stats), grads = self.pipe.value_and_grad(**arguments, frozen=self.frozen_stacks)
        grads = {stack: self._without_frozen(stack, grads[stack]) for stack in state.params}
        updates, optimizer = self._optimizer(rates).update(grads, state.optimizer, state.params)
        params: Any = optax.apply_updates(state.params, updates)
        if self._qk_clip:
            params = self._qk_clip.clip(params, stats)
        average = None
        if state.average and self.spec.optimizer.ema:
            average = moving_average(state.average, params, self.spec.optimizer.ema, update_count(optimizer))
        stepped = TrainState(params, self._after_step(state.model_state, stats), optimizer, average)

        norm = jaxmuon.global_norm(grads)
        is_finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        rate = build_schedule(self.spec.optimizer, self.spec.schedule, rates.peaks.muon)(update_count(state.optimizer))
        metrics = self.norms.measure(state.params, grads, updates) | self._batch_metrics(batch, stats)
        metrics |= self._model_metrics(loss, stats)  # A model that has a metric of such a name keeps its own.
        metrics |= {"loss": loss, "grad_norm": norm, "learning_rate": jnp.float32(rate), "skipped": ~is_finite}
        kept = jax.tree.map(lambda new, old: jnp.where(is_finite, new, old), stepped, state._replace(base=None))
        return kept._replace(base=state.base), metrics

    def _batch_metrics(self, batch: Samples | Batch, stats: Mapping[str, PyTree]) -> Metrics:
        metrics: Metrics = {**sown_by_layer(stats, list(self.model.layers), self._microbatches)}
        if self.model.sows_logits:
            metrics["max_attention_logit"] = largest_logit(stats)
        if self.spec.batch.is_chat:
            metrics["trained_tokens"] = jnp.count_nonzero(as_batch(batch).weights) // self.layout.context
        return metrics

    def _without_frozen(self, stack: str, grad: Array) -> Array:
        """A stack that is only partly frozen has had all its gradients computed."""
        if stack not in self._stacks_with_frozen:
            return grad
        frozen = self._frozen[stack]
        return jnp.where(frozen.reshape(frozen.shape + (1,) * (grad.ndim - frozen.ndim)), 0, grad)

    def _model_metrics(self, loss: Float[Array, ""], stats: Mapping[str, PyTree]) -> dict[str, Any]:
        with model_code():
            metrics = self.spec.model.metrics(stats, self._microbatches)
        taken = metrics.keys() & (_STEP_METRICS | _RUN_METRICS)
        if taken:
            raise ValueError(f"The model sows or logs {min(taken)}, as the trainer does. Give it another name.")
        return {"lm_loss": loss} | metrics

    def _after_step(self, model_state: Stacks, stats: Mapping[str, PyTree]) -> Stacks:
        if not model_state:
            return model_state
        before = leaves_by_path(self.pipe.unstack(model_state))
        with model_code():
            after = self.spec.model.after_step(before, stats, self._microbatches, self.spec.loss)
        held = held_weights(self.spec.optimizer, self.model)
        kept = {path: before[path] for path, weights in self.model.router_states.items() if weights <= held}
        return self.pipe.stack(before | after | kept)
