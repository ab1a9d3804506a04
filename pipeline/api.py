"""The `Pipeline` class."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from pipeline import reports
from pipeline.executor import Executor, PipelinePlan, StepResults, WorkingBytes
from pipeline.initialize import Initializer, MakeLayers, initialize
from pipeline.layers import Layers, Role, hold_as_jax_arrays, take_apart
from pipeline.layout import CostsLike, Layout, resolve_costs, resolve_layout
from pipeline.profiles import Profile, profile
from pipeline.programs import LossFn, Policy, vary
from pipeline.schedule import make_schedule
from pipeline.scheduled import ScheduledExecutor
from pipeline.stats import make_reducer
from pipeline.storage import STAGE, Place, Stacked, StackedLike, Storage, axes_of
from pipeline.unrolled import UnrolledExecutor, suits_unrolling
from pipeline.unrolled_fsdp import UnrolledFsdpExecutor

LossAndStats = tuple[Float[Array, ""], dict[str, PyTree]]
StackShapes = Mapping[str, Array | np.ndarray | jax.ShapeDtypeStruct]


class Pipeline:
    """Computes `x = layer(x)` down a list of layers, then a loss and its gradient, across the stages of a mesh.

    Layers that share a module or a `Param` are tied. Such a weight is one leaf of the parameters and of the gradients,
    so no norm can count it twice.

    Args:
        layers: NNX modules or plain functions of one pytree, as a list or as an ordered mapping from path to layer.
            They may be abstract, from `abstract_layers`.
        loss_fn: Maps the last layer's output and the targets of a microbatch to a scalar.
        mesh: Has an axis `"stage"`.
        microbatches: How many parts each device's share of the batch is cut into. Their gradients are accumulated.
        schedule: `"1f1b"` or `"gpipe"`.
        chunks_per_stage: Above 1, the schedule is interleaved: chunk k lives on stage k mod the number of stages.
        layout: The number of layers in each chunk. By default they are divided evenly, and `"balanced"` makes the
            most expensive chunk as cheap as it can be.
        costs: What each layer costs, in any unit, such as `layer_costs` gives. By default, its number of parameters.
        policy: A `jax.checkpoint` policy, for what the forward pass saves besides each layer's input. By default the
            backward pass recomputes the whole layer.
        count_fn: Counts a microbatch's targets. With it, `loss_fn` returns a sum, and the loss is the total over the
            total count. Without it, the loss is the mean over microbatches.
        max_stats: The names of the statistics to reduce by their elementwise maximum. All others are summed.
        batch_axes: The mesh axes that split the batch. By default `"data"`, if the mesh has it.
        specs: Globs over paths, the first match winning, to a `PartitionSpec` over the other axes. Layers see the
            local shards of such variables.
        shard_weights: Whether parameters and gradients are also sharded over the batch axes. With `True`, a call
            all-gathers all the parameters once, and reduce-scatters all the gradients once. `"layer"` is FSDP: a
            layer's weights are gathered each time that it runs, and its gradient is reduce-scattered at once.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import pipeline
        >>> mesh = jax.make_mesh((1,), ("stage",), (jax.sharding.AxisType.Auto,))
        >>> rngs = nnx.Rngs(0)
        >>> layers = [nnx.Linear(4, 4, rngs=rngs), jax.nn.relu, nnx.Linear(4, 4, rngs=rngs)]
        >>> pipe = pipeline.Pipeline(layers, lambda y, targets: jnp.mean((y - targets) ** 2), mesh, microbatches=2)
        >>> (loss, stats), grads = pipe.value_and_grad(pipe.params(), jnp.zeros((8, 4)), jnp.ones((8, 4)))
        >>> float(loss)
        1.0
        >>> grads["stack0/kernel"].shape  # One stage, with a slot for each of the two like layers.
        (1, 2, 4, 4)
    """

    def __init__(
        self,
        layers: Layers,
        loss_fn: LossFn,
        mesh: Mesh | AbstractMesh,
        *,
        microbatches: int,
        schedule: Literal["1f1b", "gpipe"] = "1f1b",
        chunks_per_stage: int = 1,
        layout: Layout = None,
        costs: CostsLike | None = None,
        policy: Policy | None = None,
        count_fn: Callable[[Any], ArrayLike] | None = None,
        max_stats: str | Collection[str] = (),
        batch_axes: str | Sequence[str] | None = None,
        specs: Mapping[str, PartitionSpec] | None = None,
        shard_weights: bool | Literal["layer"] = False,
    ) -> None:
        for name, count in {"microbatches": microbatches, "chunks_per_stage": chunks_per_stage}.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a positive integer, but is {count!r}.")
        if STAGE not in mesh.axis_names:
            raise ValueError(f"mesh needs an axis named {STAGE!r}, but has {mesh.axis_names}.")
        batch_axes = _resolve_batch_axes(batch_axes, mesh)
        if policy is not None and not callable(policy):
            raise ValueError(f"policy must be a function, such as one of jax.checkpoint_policies, but is {policy!r}.")
        if isinstance(shard_weights, str) and shard_weights != "layer":
            raise ValueError(f"shard_weights must be False, True or 'layer', but is {shard_weights!r}.")
        stages = mesh.shape[STAGE]
        split_layers = take_apart(layers)
        hold_as_jax_arrays(split_layers)

        self._costs = resolve_costs(costs, split_layers)
        self._layout = resolve_layout(layout, self._costs, stages * chunks_per_stage)
        chunk_of_layer = [chunk for chunk, count in enumerate(self._layout) for _ in range(count)]
        stage_of_layer = [chunk % stages for chunk in chunk_of_layer]
        self._chunk_costs = np.bincount(chunk_of_layer, weights=self._costs, minlength=len(self._layout))

        fsdp_over = batch_axes if shard_weights else ()
        self._storage = Storage(split_layers, stage_of_layer, mesh, specs or {}, fsdp_over)
        self._gathered_once = {} if shard_weights == "layer" else self._storage.fsdp_axes
        self._plan = PipelinePlan(
            layers=split_layers,
            chunks=chunk_of_layer,
            storage=self._storage,
            schedule=make_schedule(schedule, stages, chunks_per_stage, microbatches),
            loss_fn=loss_fn,
            reducer=make_reducer(max_stats),
            batch_axes=batch_axes,
            policy=policy,
            is_unrolled=suits_unrolling(mesh, policy),
            gathered_by_layer=self._storage.fsdp_axes if shard_weights == "layer" else {},
        )
        self._microbatches = microbatches
        self._batch_parts = microbatches * math.prod(mesh.shape[axis] for axis in batch_axes)
        self._count_fn = count_fn
        self._jitted = jax.jit(self._sharded_run, static_argnames=("backward", "frozen"))

    @property
    def shardings(self) -> dict[str, NamedSharding]:
        """The shardings of `params()` and of its gradients."""
        return self._shardings(Role.PARAM)

    @property
    def places(self) -> dict[str, Place]:
        """A new dict with the `Place` of each plain path in `params()` and `state()`."""
        return dict(self._storage.places)

    @property
    def layout(self) -> list[int]:
        """The number of layers in each chunk."""
        return list(self._layout)

    @property
    def idle_fraction(self) -> float:
        """The pipeline bubble as a fraction of a step, by `costs`, with full recomputation and free communication."""
        return self._plan.schedule.idle_fraction(self._chunk_costs)

    def summary(self) -> str:
        """A table of each stage's layers, weights and cost, with the bytes on a device and the pipeline bubble."""
        return reports.summary(self._plan, self._costs, self.idle_fraction)

    def schedule_svg(self) -> str:
        """A picture of what each stage does when, as the text of an SVG file."""
        return reports.schedule_svg(self._plan.schedule, self._chunk_costs)

    def init(
        self, make_layers: MakeLayers, key: PRNGKeyArray, *, initializers: Mapping[str, Initializer] | None = None
    ) -> Stacked:
        """The `params()` of `make_layers(key)`, drawn on the stages that hold them. Every layout gets the same values.

        Args:
            make_layers: Builds the layers that this pipeline was made from, which may have been abstract.
            key: The source of all random numbers.
            initializers: Functions `(key, shape, dtype) -> array` by plain path, which must be equal within a stack.
                Those variables are drawn a stack at a time, so that compile time does not grow with depth. The n-th
                of the N leaves of `abstract_params()`, from 1, gets `jax.random.split(key, N + 1)[n]`. If they cover
                all parameters, `make_layers` is not called. Entries for state are left to `init_state`.
        """
        return initialize(self._plan, Role.PARAM, make_layers, key, initializers or {})

    def init_state(
        self, make_layers: MakeLayers, key: PRNGKeyArray, *, initializers: Mapping[str, Initializer] | None = None
    ) -> Stacked:
        """Like `init`, for `state()`. Its initializers get keys that are independent of the parameters'."""
        return initialize(self._plan, Role.STATE, make_layers, key, initializers or {})

    def params(self) -> Stacked:
        """The layers' parameters: `[stage, slot, ...]` stacks of like layers, padded with zeros, and tied weights."""
        return self._stack_current(Role.PARAM)

    def state(self) -> Stacked:
        """The variables that are neither parameters nor random streams, stacked like `params()`."""
        return self._stack_current(Role.STATE)

    def abstract_params(self) -> nnx.State:
        """The plain model's tree of parameter shapes, to write per-parameter options against."""
        params = self._storage.with_role(Role.PARAM)
        shapes = {path: jax.ShapeDtypeStruct(param.shape, param.dtype) for path, param in params.items()}
        return self._storage.plain_tree(shapes)

    def abstract_stacks(self) -> tuple[dict[str, jax.ShapeDtypeStruct], dict[str, jax.ShapeDtypeStruct]]:
        """The shapes, dtypes and shardings of `params()` and of `state()`, to compile against or to restore into."""
        return self._storage.abstract(Role.PARAM), self._storage.abstract(Role.STATE)

    def stack(self, tree: PyTree) -> Stacked:
        """Stacks a plain tree of parameters or state. It inverts `unstack`."""
        return self._storage.stack(self._storage.by_path(tree))

    def unstack(self, stacked: StackedLike) -> nnx.State:
        """Returns the plain tree of stacked parameters, gradients or state. Every stage gets all of it."""
        return self._storage.unstack(stacked)

    def stack_options(self, tree: PyTree) -> dict[str, Any]:
        """Carries per-parameter options over from the plain tree.

        Numbers and masks become `[stage, slot]` arrays, with 0 for padding. Anything else, such as an optimizer rule,
        must agree within a stack.
        """
        return self._storage.stack_options(self._storage.by_path(tree))

    def value_and_grad(
        self,
        params: StackedLike,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackedLike | None = None,
        key: PRNGKeyArray | None = None,
        frozen: Collection[str] = (),
    ) -> tuple[LossAndStats, Stacked]:
        """Returns `(loss, stats), grads` for a batch.

        Args:
            params: Shaped like `params()`, in any floating-point dtypes.
            inputs: The first layer's input, with the batch on the first axis of every leaf.
            targets: For `loss_fn`, batched likewise.
            state: Shaped like `state()`, if the layers have any.
            key: The source of the layers' random numbers, if they draw any.
            frozen: Keys of `params` whose gradients are not computed. They come back as zeros.

        Returns:
            The loss; what the layers sowed as `nnx.Intermediate`, reduced over microbatches and batch axes, by path;
            and gradients in float32, sharded as the parameters are.
        """
        if unknown := set(frozen) - params.keys():
            raise ValueError(f"frozen has {min(unknown)!r}, which is not a key of params.")
        loss, stats, grads = self._jitted(
            params, state or {}, inputs, targets, key, backward=True, frozen=frozenset(frozen)
        )
        return (loss, stats), grads

    def evaluate(
        self,
        params: StackedLike,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackedLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> LossAndStats:
        """Like `value_and_grad` without the backward pass. Returns `(loss, stats)`."""
        loss, stats, _ = self._jitted(params, state or {}, inputs, targets, key, backward=False, frozen=frozenset())
        return loss, stats

    def working_bytes(
        self,
        params: StackShapes,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackShapes | None = None,
        key: PRNGKeyArray | jax.ShapeDtypeStruct | None = None,
        frozen: Collection[str] = (),
    ) -> WorkingBytes:
        """What a device holds throughout `value_and_grad` with these arguments. Their shapes are enough."""
        return self._inspect(Executor.working_bytes, params, state or {}, (inputs, targets), key, frozen)

    def profile(
        self,
        params: StackShapes,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackShapes | None = None,
        key: PRNGKeyArray | jax.ShapeDtypeStruct | None = None,
        frozen: Collection[str] = (),
    ) -> Profile:
        """`working_bytes`, and for each layer its sizes, its traffic and an estimate of its working memory."""
        return self._inspect(profile, params, state or {}, (inputs, targets), key, frozen)

    def _inspect(
        self,
        measure: Callable[[Executor], Any],
        params: StackShapes,
        state: StackShapes,
        batch: PyTree,
        key: Any,
        frozen: Collection[str],
    ) -> Any:
        """Traces the executor for these arguments, and returns what `measure` makes of it."""
        results = []

        def run(params: Stacked, state: Stacked, batch: PyTree, key: PRNGKeyArray | None) -> None:
            results.append(measure(self._executor(params, state, batch, key, frozen)))

        specs = jax.tree.map(lambda sharding: sharding.spec, self._argument_shardings())
        on_shards = jax.shard_map(run, mesh=self._storage.mesh, in_specs=specs, out_specs=None)
        jax.eval_shape(on_shards, params, state, batch, key)
        return results[0]

    def _stack_current(self, role: Role) -> Stacked:
        return self._storage.stack({path: variable.value for path, variable in self._storage.with_role(role).items()})

    def _shardings(self, role: Role) -> dict[str, NamedSharding]:
        return self._storage.shardings(self._storage.with_role(role))

    def _argument_shardings(self) -> tuple[Any, ...]:
        """Those of the parameters, the state, the batch and the key."""
        batch = NamedSharding(self._storage.mesh, PartitionSpec(self._plan.batch_axes))
        replicated = NamedSharding(self._storage.mesh, PartitionSpec())
        return self.shardings, self._shardings(Role.STATE), batch, replicated

    def _sharded_run(
        self,
        params: Stacked,
        state: Stacked,
        inputs: PyTree,
        targets: PyTree,
        key: PRNGKeyArray | None,
        backward: bool,
        frozen: frozenset[str],
    ) -> StepResults:
        self._storage.check("params", params, Role.PARAM)
        self._storage.check("state", state, Role.STATE)
        self._check_batch((inputs, targets))
        shardings = self._argument_shardings()
        specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
        param_specs = specs[0]

        def run(params: Stacked, state: Stacked, batch: PyTree, key: PRNGKeyArray | None) -> StepResults:
            _, targets = batch
            executor = self._executor(params, state, batch, key, frozen)
            loss, stats, local_grads = executor.run(self._loss_weight(targets), backward=backward)
            grads = {stack: jnp.zeros_like(params[stack], jnp.float32) for stack in frozen}
            for stack, grad in local_grads.items():
                grads[stack] = self._reduce_gradient(stack, grad, param_specs[stack])
            return loss, stats, grads

        out_specs = PartitionSpec(), PartitionSpec(), param_specs if backward else {}
        arguments = jax.device_put((params, state, (inputs, targets), key), shardings)
        return jax.shard_map(run, mesh=self._storage.mesh, in_specs=specs, out_specs=out_specs)(*arguments)

    def _executor(
        self, params: Stacked, state: Stacked, batch: PyTree, key: PRNGKeyArray | None, frozen: Collection[str]
    ) -> Executor:
        """Frozen parameters go in as state, which is not differentiated."""
        params = params | {stack: fsdp.all_gather(params[stack]) for stack, fsdp in self._gathered_once.items()}
        frozen_params = {stack: params.pop(stack) for stack in sorted(frozen)}
        inputs, targets = batch
        unrolled = UnrolledFsdpExecutor if self._plan.gathered_by_layer else UnrolledExecutor
        executor = unrolled if self._plan.is_unrolled else ScheduledExecutor
        return executor(self._plan, params, state | frozen_params, inputs, targets, key)

    def _reduce_gradient(self, stack: str, grad: Array, spec: PartitionSpec) -> Array:
        """Sums the devices' gradients: over data-parallel replicas, and for a tied weight also over stages."""
        if fsdp := self._gathered_once.get(stack):
            grad = fsdp.reduce_scatter(grad)
        replicated_over = tuple(axis for axis in (STAGE, *self._plan.batch_axes) if axis not in axes_of(spec))
        return jax.lax.psum(grad, replicated_over)

    def _loss_weight(self, targets: PyTree) -> Float[Array, ""]:
        """What the sum of all microbatches' losses is multiplied by."""
        if self._count_fn is None:
            return jnp.float32(1 / self._batch_parts)
        microbatches = jax.tree.map(lambda x: x.reshape(self._microbatches, -1, *x.shape[1:]), targets)
        local = jnp.sum(jax.vmap(self._count_fn)(microbatches), dtype=jnp.float32)
        count = jax.lax.psum(vary(local, self._plan.batch_axes), self._plan.batch_axes)
        return jnp.where(count > 0, 1 / count, 0)

    def _check_batch(self, batch: PyTree) -> None:
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
        if len(sizes) != 1 or () in sizes:
            raise ValueError(f"All inputs and targets must lead with one batch size, but lead with {sorted(sizes)}.")
        ((size,),) = sizes
        parts = self._batch_parts
        if size % parts or not size:
            raise ValueError(
                f"A batch of {size} does not divide into {parts} parts ({self._microbatches} microbatches on "
                f"each shard of the batch axes). A batch of {size + parts - size % parts} would."
            )


def _resolve_batch_axes(batch_axes: str | Sequence[str] | None, mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    if batch_axes is None:
        return ("data",) if "data" in mesh.axis_names else ()
    names = tuple(jax.tree.leaves(batch_axes))
    if not set(names) <= set(mesh.axis_names) - {STAGE}:
        raise ValueError(f"batch_axes is {names}, but may name only the mesh's axes other than {STAGE!r}.")
    return names
