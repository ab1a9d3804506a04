"""The `Pipeline` class."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pipeline.analysis import reports
from pipeline.analysis.profiles import Profile, profile
from pipeline.execution.executor import CountFn, Executor, PipelinePlan, StepArguments, WorkingBytes
from pipeline.execution.initialize import Initializer, MakeLayers, initialize
from pipeline.execution.modes import Modes, per_mode
from pipeline.execution.programs import LossFn, Policy
from pipeline.execution.schedule import make_schedule
from pipeline.execution.unrolled import suits_unrolling
from pipeline.stacks import closures, options, trees
from pipeline.stacks.broadcast import Broadcast, checked_broadcast, keywords_of
from pipeline.stacks.layers import Layers, Role, check_functions, hold_as_jax_arrays, take_apart
from pipeline.stacks.layout import CostsLike, Layout, resolve_costs, resolve_layout
from pipeline.stacks.stats import make_reducer
from pipeline.stacks.storage import STAGE, Place, Stacked, StackedLike, Storage, axes_of

LossAndStats = tuple[Float[Array, ""], dict[str, PyTree]]
StackShapes = Mapping[str, Array | np.ndarray | jax.ShapeDtypeStruct]

_POLICIES = "nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable", "everything_saveable"


class Pipeline:
    """Computes `x = layer(x)` down a list of layers, then a loss and its gradient, across the stages of a mesh.

    Layers that share a module or a `Param` are tied. Such a weight is one leaf of the parameters and of the gradients,
    so no norm can count it twice. Each call follows the layers' `eval()` and `train()` as it is traced.

    Args:
        layers: NNX modules or plain functions of one pytree, as a list or as an ordered mapping from path to layer.
            They may be abstract, from `abstract_layers`.
        loss_fn: Maps the last layer's output and the targets of a microbatch to a scalar, or to a scalar and a
            dict of metrics. Those are averaged as the loss is.
        mesh: Has an axis `"stage"`.
        microbatches: How many parts each device's share of the batch is cut into. Their gradients are accumulated.
        schedule: `"1f1b"` or `"gpipe"`.
        chunks_per_stage: Above 1, the schedule is interleaved: chunk k lives on stage k mod the number of stages.
        layout: The number of layers in each chunk. By default they are divided evenly, and `"balanced"` makes the
            most expensive chunk as cheap as it can be.
        costs: What each layer costs, in any unit, such as `layer_costs` gives. By default, its number of parameters.
        policy: A `jax.checkpoint` policy or its name, for what the forward pass saves besides each layer's input. By
            default the backward pass recomputes the whole layer.
        count_fn: Counts a microbatch's targets. With it, `loss_fn` returns a sum, and the loss is the total over the
            total count. Without it, the loss is the mean over microbatches.
        aux_losses: Weights, by the names under which layers sow scalars. Those then join the loss and its gradient.
        max_stats: The names of the statistics and metrics to reduce by their elementwise maximum.
        batch_axes: The mesh axes that split the batch. By default `"data"`, if the mesh has it.
        specs: Globs over paths, the first match winning, to a `PartitionSpec` over the other axes. Layers see the
            local shards of such variables.
        layer_axes: The mesh axes over which layers split their work themselves, though no spec names them.
        constants: Modules or pytrees whose weights the layers or `loss_fn` close over, and that are not to be trained.
        shard_weights: Whether parameters and gradients are also sharded over the batch axes. With `True`, a call
            all-gathers all the parameters once, and reduce-scatters all the gradients once. `"layer"` is FSDP: a
            layer's weights are gathered each time that it runs, and its gradient is reduce-scattered at once.
        in_place: The paths of weights that their layers can take as an `InStack` as well as an array. They get the
            array under FSDP, and in bfloat16 on a CPU.
        prepare: By the paths of some of those, a function of a device's whole stack, such as one that quantises it. It
            runs once a step, and not for each microbatch. Like layers must share it.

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
        >>> pipe.forward(pipe.params(), jnp.zeros((8, 4))).shape
        (8, 4)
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
        policy: Policy | str | None = None,
        count_fn: CountFn | None = None,
        aux_losses: Mapping[str, float] | None = None,
        max_stats: str | Collection[str] = (),
        batch_axes: str | Sequence[str] | None = None,
        specs: Mapping[str, PartitionSpec | Sequence[Any]] | None = None,
        layer_axes: Sequence[str] = (),
        constants: PyTree = (),
        shard_weights: bool | Literal["layer"] = False,
        in_place: Collection[str] = (),
        prepare: Mapping[str, Callable[[Array], PyTree]] | None = None,
    ) -> None:
        for name, count in {"microbatches": microbatches, "chunks_per_stage": chunks_per_stage}.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a positive integer, but is {count!r}.")
        if STAGE not in mesh.axis_names:
            raise ValueError(f"mesh needs an axis named {STAGE!r}, but has {mesh.axis_names}.")
        batch_axes = _resolve_batch_axes(batch_axes, mesh)
        policy = _resolve_policy(policy)
        if isinstance(shard_weights, str) and shard_weights != "layer":
            raise ValueError(f"shard_weights must be False, True or 'layer', but is {shard_weights!r}.")
        stages = mesh.shape[STAGE]
        split_layers = take_apart(layers)
        hold_as_jax_arrays(split_layers)
        fixed = closures.arrays_of(constants)
        check_functions(split_layers, fixed)

        self._costs = resolve_costs(costs, split_layers)
        self._layout = resolve_layout(layout, self._costs, stages * chunks_per_stage)
        chunk_of_layer = [chunk for chunk, count in enumerate(self._layout) for _ in range(count)]
        stage_of_layer = [chunk % stages for chunk in chunk_of_layer]
        self._chunk_costs = np.bincount(chunk_of_layer, weights=self._costs, minlength=len(self._layout))

        fsdp_over = batch_axes if shard_weights else ()
        self._storage = Storage(split_layers, stage_of_layer, mesh, specs or {}, fsdp_over)
        _check_axes(mesh, {STAGE, *batch_axes, *layer_axes}, self._storage)
        in_place_stacks = self._storage.whole_stacks("in_place", in_place)
        prepare = prepare or {}
        if not self._storage.whole_stacks("prepare", prepare) <= in_place_stacks:
            raise ValueError("prepare names a weight that in_place does not. Add it there.")
        self._plan = PipelinePlan(
            layers=split_layers,
            chunks=chunk_of_layer,
            storage=self._storage,
            schedule=make_schedule(schedule, stages, chunks_per_stage, microbatches),
            loss_fn=loss_fn,
            count_fn=count_fn,
            aux_losses={name: float(weight) for name, weight in (aux_losses or {}).items()},
            constants=fixed,
            reducer=make_reducer(max_stats),
            batch_axes=batch_axes,
            policy=policy,
            is_unrolled=suits_unrolling(mesh, policy),
            gathered_by_layer=self._storage.fsdp_axes if shard_weights == "layer" else {},
            in_place=frozenset() if shard_weights == "layer" else in_place_stacks,
            prepare={self._storage.places[path].stack: function for path, function in prepare.items()},
        )
        self._modes = Modes(self._plan)
        self._readers = {keywords_of(loss_fn, 2), *(layer.keywords for layer in split_layers)}

    @property
    def shardings(self) -> dict[str, NamedSharding]:
        """The shardings of `params()` and of its gradients."""
        return self._storage.shardings(self._storage.with_role(Role.PARAM))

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
                all parameters, `make_layers` is not called, and else it gets `jax.random.fold_in(key, 2**31 - 1)`.
                Entries for state are left to `init_state`.
        """
        return initialize(self._plan, Role.PARAM, make_layers, key, initializers)

    def init_state(
        self, make_layers: MakeLayers, key: PRNGKeyArray, *, initializers: Mapping[str, Initializer] | None = None
    ) -> Stacked:
        """Like `init`, for `state()`. Its initializers get keys that are independent of the parameters'."""
        return initialize(self._plan, Role.STATE, make_layers, key, initializers)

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

    def stack(self, tree: PyTree) -> Any:
        """Stacks a plain tree of parameters or state, or all those in an optimizer's state. It inverts `unstack`."""
        return trees.stack(self._storage, tree)

    def unstack(self, stacked: PyTree) -> Any:
        """Returns the plain `nnx.State` of stacked parameters, gradients or state. Every stage gets all of it.

        Given an optimizer's state, it unstacks each moment and keeps the rest, such as counts.
        """
        return trees.unstack(self._storage, stacked)

    def save(self, path: str | os.PathLike[str], tree: PyTree) -> None:
        """Writes any pytree of stacks and other arrays, such as weights and an optimizer's state, to a new folder.

        Each device writes its own shards. Over several processes, all must call it.
        """
        from pipeline.checkpoint.trees import save  # Orbax takes a second to import.

        save(self._storage, path, tree)

    def restore(self, path: str | os.PathLike[str], like: PyTree, *, same_layout: bool = False) -> Any:
        """Reads what `save` wrote in any layout and on any mesh. No device holds more than its own shards.

        Args:
            path: The folder.
            like: The tree in this pipeline's layout, or its shapes. It may leave out whole parts of what was saved.
            same_layout: For a folder that Orbax wrote from an earlier jaxmuon's stacks, which do not say where their
                layers are: you vouch that they are where this pipeline has them.
        """
        from pipeline.checkpoint.trees import restore

        return restore(self._storage, path, like, same_layout)

    def adopt(self, tree: PyTree) -> Any:
        """Gives stacks that an earlier jaxmuon stored this pipeline's names. You vouch that the layout is the same."""
        return trees.renamed(tree, self._storage.names_by_bare_name)

    def stack_options(self, tree: PyTree) -> Any:
        """Carries per-parameter options over from the plain tree, to a dict by stack.

        Numbers and masks become `[stage, slot]` arrays, with 0 for padding, and schedules become schedules of such
        arrays. Anything else, such as an optimizer rule, must agree within a stack. `tree` may also be one
        `jaxmuon.Scheduled` that gives a tree, and then so is the result.
        """
        return options.stack_options(self._storage, tree)

    @per_mode
    def value_and_grad(
        self,
        params: StackedLike,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackedLike | None = None,
        key: PRNGKeyArray | None = None,
        broadcast: Broadcast | None = None,
        frozen: Collection[str] = (),
    ) -> tuple[LossAndStats, Stacked]:
        """Returns `(loss, stats), grads` for a batch.

        Args:
            params: Shaped like `params()`, in any floating-point dtypes.
            inputs: The first layer's input, with the batch on the first axis of every leaf.
            targets: For `loss_fn`, batched likewise.
            state: Shaped like `state()`, if the layers have any.
            key: The source of the layers' random numbers, if they draw any.
            broadcast: Inputs without a batch axis, such as a mask or a temperature. Each goes whole, as a keyword
                argument, to the layers and the `loss_fn` that take it. They are traced, and get no gradient.
            frozen: Keys of `params` whose gradients are not computed. They come back as zeros.

        Returns:
            The loss; what the layers sowed as `nnx.Intermediate`, reduced over microbatches and batch axes, by path,
            beside any metrics by name; and gradients in float32, sharded as the parameters are.
        """
        unknown = set(frozen) - params.keys()
        if unknown:
            raise ValueError(f"frozen has {min(unknown)!r}, which is not a key of params.")
        arguments = self._arguments(params, state, inputs, targets, key, broadcast)
        loss, stats, grads = self._modes.step().run(arguments, backward=True, frozen=frozenset(frozen))
        return (loss, stats), grads

    @per_mode
    def evaluate(
        self,
        params: StackedLike,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackedLike | None = None,
        key: PRNGKeyArray | None = None,
        broadcast: Broadcast | None = None,
    ) -> LossAndStats:
        """Like `value_and_grad` without the backward pass. Returns `(loss, stats)`."""
        arguments = self._arguments(params, state, inputs, targets, key, broadcast)
        loss, stats, _ = self._modes.step().run(arguments, backward=False, frozen=frozenset())
        return loss, stats

    @per_mode
    def forward(
        self,
        params: StackedLike,
        inputs: PyTree,
        *,
        state: StackedLike | None = None,
        key: PRNGKeyArray | None = None,
        broadcast: Broadcast | None = None,
    ) -> PyTree:
        """The last layer's outputs for the whole batch, in order and sharded over the batch axes, on every stage.

        The arguments are those of `value_and_grad`. Every leaf of the output must have the batch on its first axis.
        """
        return self._modes.step().forward(self._arguments(params, state, inputs, None, key, broadcast))

    def working_bytes(
        self,
        params: StackShapes,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackShapes | None = None,
        key: PRNGKeyArray | jax.ShapeDtypeStruct | None = None,
        broadcast: Broadcast | None = None,
        frozen: Collection[str] = (),
    ) -> WorkingBytes:
        """What a device holds throughout `value_and_grad` with these arguments. Their shapes are enough."""
        arguments = self._arguments(params, state, inputs, targets, key, broadcast)
        return self._modes.step().inspect(Executor.working_bytes, arguments, frozen)

    def profile(
        self,
        params: StackShapes,
        inputs: PyTree,
        targets: PyTree,
        *,
        state: StackShapes | None = None,
        key: PRNGKeyArray | jax.ShapeDtypeStruct | None = None,
        broadcast: Broadcast | None = None,
        frozen: Collection[str] = (),
    ) -> Profile:
        """`working_bytes`, and for each layer its sizes, its traffic and an estimate of its working memory."""
        return self._modes.step().inspect(
            profile, self._arguments(params, state, inputs, targets, key, broadcast), frozen
        )

    def _arguments(
        self, params: StackShapes, state: StackShapes | None, inputs: PyTree, targets: PyTree, key: Any, broadcast: Any
    ) -> StepArguments:
        return StepArguments(params, state or {}, inputs, targets, key, checked_broadcast(broadcast, self._readers))

    def _stack_current(self, role: Role) -> Stacked:
        values = {path: variable.value for path, variable in self._storage.with_role(role).items()}
        return trees.stack_entries(self._storage, values)


def _resolve_policy(policy: Policy | str | None) -> Policy | None:
    if policy is None or callable(policy):
        return policy
    if policy not in _POLICIES:
        raise ValueError(f"policy must be a function, or one of {_POLICIES}, but is {policy!r}.")
    return getattr(jax.checkpoint_policies, policy)


def _check_axes(mesh: Mesh | AbstractMesh, used: Collection[str], storage: Storage) -> None:
    in_specs = {axis for spec in storage.specs.values() for axis in axes_of(spec)}
    for axis, size in mesh.shape.items():
        if size > 1 and axis not in used and axis not in in_specs:
            raise ValueError(
                f"Nothing is split over the mesh's axis {axis!r}, so its {size} devices would all do the same work. To "
                f"split the batch over it, name it in batch_axes, as in batch_axes=[{axis!r}]. To shard weights, name "
                "it in specs. If the layers use it by themselves, name it in layer_axes."
            )


def _resolve_batch_axes(batch_axes: str | Sequence[str] | None, mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    if batch_axes is None:
        return ("data",) if "data" in mesh.axis_names else ()
    names = (batch_axes,) if isinstance(batch_axes, str) else tuple(batch_axes)
    if not set(names) <= set(mesh.axis_names) - {STAGE}:
        raise ValueError(f"batch_axes is {names}, but may name only the mesh's axes other than {STAGE!r}.")
    return names
