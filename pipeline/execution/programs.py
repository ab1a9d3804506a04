"""Traces the layers once per kind and input type, to learn what passes between them and to refuse what cannot run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from pipeline.stacks import closures
from pipeline.stacks.broadcast import Broadcast, keywords_of
from pipeline.stacks.in_stack import InStack, StackAndSlot
from pipeline.stacks.jaxprs import constants, equations, forwarded_inputs
from pipeline.stacks.layers import Layer, Role
from pipeline.stacks.stats import AuxLosses, Reducer
from pipeline.stacks.storage import STAGE, Stacked, Storage

LossFn = Callable[..., Any]
"""Maps an output and its targets to a scalar, or to a scalar and a dict of metrics."""
Policy = Callable[..., Any]
"""One of `jax.checkpoint_policies`."""
Residuals = dict[int, Array]
"""What a forward pass saves of its pullback's leaves, by index."""


class LayerArguments(NamedTuple):
    """What a layer's program is called with. Its variables go by the names of their stacks.

    For one that it reads in place, `state` has the stack and the slot, and `params` has the sink unless it is frozen.
    """

    params: Stacked
    state: dict[str, Any]
    x: PyTree
    targets: PyTree
    key: PRNGKeyArray | None
    broadcast: Broadcast


@dataclasses.dataclass(frozen=True)
class LayerProgram:
    """One traced function, which serves all layers of one kind that get the same type of input.

    A type is a pytree of `jax.ShapeDtypeStruct`, which also tell the mesh axes that a value varies over.

    Attributes:
        apply: Maps the fields of `LayerArguments` to the output, the statistics, and the sinks that it passes on.
        example: The arguments that it was traced with.
        stacks: The stacks that it reads.
        input_type: The index of its input's type, or None for the first layer, which reads the batch.
        output_type: The index of its output's type, or None for the last layer, whose output goes to no other.
        output: The type of its output, which for the last layer is the loss if there is a `loss_fn`.
        stats: The types of its statistics.
        layers: The indices of the layers that it serves.
        trace_residuals: Computes `residuals`. That takes as long as tracing the layer, so it waits until it is needed.
    """

    apply: Callable[..., tuple[PyTree, PyTree, Stacked]]
    example: LayerArguments
    stacks: list[str]
    input_type: int | None
    output_type: int | None
    output: PyTree
    stats: dict[str, PyTree]
    layers: list[int]
    trace_residuals: Callable[[], dict[int, jax.ShapeDtypeStruct]] | None = None

    @property
    def sinks(self) -> list[str]:
        """The stacks whose gradients it adds in place."""
        return [stack for stack in self.example.params if stack in self.example.state]

    @functools.cached_property
    def residuals(self) -> dict[int, jax.ShapeDtypeStruct]:
        """The types of the pullback's leaves that the forward pass saves, by index. The rest are recomputed."""
        return self.trace_residuals() if self.trace_residuals else {}


def trace_programs(
    layers: Sequence[Layer],
    storage: Storage,
    loss_fn: LossFn | None,
    aux: AuxLosses | None,
    fixed: Sequence[Any],
    reducer: Reducer,
    policy: Policy | None,
    axes: Collection[str],
    example: LayerArguments,
    is_unrolled: bool,
) -> tuple[list[LayerProgram], list[PyTree]]:
    """Returns the programs in order of first use, and the distinct types that pass between layers.

    Args:
        layers: The layers in order.
        storage: Where their variables are.
        loss_fn: Applied to the last layer's output and the targets, unless it is None.
        aux: The statistics that join the loss, if any do. Their sum so far then travels with the activations.
        fixed: The weights that the layers and `loss_fn` may close over.
        reducer: Reduces what a layer sows more than once.
        policy: What to save for the backward pass.
        axes: The stage and batch axes, over which everything varies.
        example: Arguments for the first layer, with a variable from every stack of parameters and of state.
        is_unrolled: Whether the programs will run in straight-line code, and not in loops.
    """
    types: list[PyTree] = []

    def trace(layer: Layer, input_type: int | None, is_last: bool) -> LayerProgram:
        stack_of = {name: storage.places[variable.path].stack for name, variable in layer.stored_variables.items()}
        stacks = list(stack_of.values())
        arguments = example._replace(
            params=select(example.params, stacks),
            state=select(example.state, stacks),
            x=example.x if input_type is None else types[input_type],
        )
        apply = _pure_function(layer, stack_of, loss_fn if is_last else None, aux, input_type is None, reducer, axes)
        y, stats = _checked_types(layer, storage, fixed, apply, arguments)
        _check_reduced(layer, stats | ({"the loss": y} if is_last and loss_fn is not None else {}), axes)
        if is_last:  # Its two passes run together, so it saves nothing and recomputes nothing.
            return LayerProgram(apply, arguments, stacks, input_type, None, y, stats, layers=[])
        apply = _with_remat(apply, policy, is_unrolled)
        trace_residuals = None if policy is None else functools.partial(_residual_types, layer, apply, arguments)
        return LayerProgram(apply, arguments, stacks, input_type, _intern(y, types), y, stats, [], trace_residuals)

    programs: dict[tuple[Any, ...], LayerProgram] = {}
    input_type = None
    for index, (layer, kind) in enumerate(zip(layers, storage.kinds, strict=True)):
        is_last = index == len(layers) - 1
        signature = kind, layer.graphdef, input_type, is_last  # `eval()` may have reached only some of a kind.
        if signature not in programs:
            programs[signature] = trace(layer, input_type, is_last)
        programs[signature].layers.append(index)
        input_type = programs[signature].output_type
    return list(programs.values()), types


def differentiate(apply: Callable[..., Any], arguments: LayerArguments) -> tuple[PyTree, PyTree, Any]:
    """A program's output, its statistics, and its pullback to the parameters and to the input's `floats`.

    The pullback takes a pair: the output's cotangent, and the gradients so far of the stacks that are read in place.
    For those it returns the new totals.
    """
    params, state, x, *side_inputs = arguments

    def of_floats(params: Stacked, x_floats: PyTree) -> tuple[PyTree, PyTree]:
        whole = jax.tree.map(lambda leaf, replacement: leaf if replacement is None else replacement, x, x_floats)
        y, stats, sinks = apply(params, state, whole, *side_inputs)
        return (floats(y), sinks), (y, stats)

    _, pullback, (y, stats) = jax.vjp(of_floats, params, floats(x), has_aux=True)
    return y, stats, pullback


def residuals_of(program: LayerProgram, pullback: Any) -> Residuals:
    leaves = jax.tree.leaves(pullback)
    return {index: leaves[index] for index in program.residuals}


def with_residuals(pullback: Any, saved: Residuals) -> Any:
    """The saved residuals replace the recomputed ones. Nothing then reads those, and the compiler drops them."""
    leaves, structure = jax.tree.flatten(pullback)
    return structure.unflatten(saved.get(index, leaf) for index, leaf in enumerate(leaves))


def select(stacked: Mapping[str, Any], stacks: Iterable[str]) -> dict[str, Any]:
    """Those of `stacks` that are in `stacked`, which has either the parameters or the state."""
    return {stack: stacked[stack] for stack in stacks if stack in stacked}


def floats(tree: PyTree) -> PyTree:
    """Replaces the leaves that cannot have a gradient with None."""
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else None, tree)


@contextlib.contextmanager
def naming_errors(layer: Layer) -> Iterator[None]:
    """Adds the layer's name to any exception."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in layer {layer.name} of the pipeline.")
        raise


def vary(tree: PyTree, axes: Collection[str]) -> PyTree:
    """Types every leaf as differing between the devices along `axes`."""

    def cast(leaf: ArrayLike) -> ArrayLike:
        missing = tuple(axis for axis in axes if axis not in jax.typeof(leaf).manual_axis_type.varying)
        return jax.lax.pcast(leaf, missing, to="varying")

    return jax.tree.map(cast, tree)


def _intern(new: PyTree, types: list[PyTree]) -> int:
    """The index of a type in `types`, to which it is added if it is not there."""
    for index, known in enumerate(types):
        if jax.tree.flatten(known) == jax.tree.flatten(new):
            return index
    types.append(new)
    return len(types) - 1


def _pure_function(
    layer: Layer,
    stack_of: Mapping[str, str],
    loss_fn: LossFn | None,
    aux: AuxLosses | None,
    is_first: bool,
    reducer: Reducer,
    axes: Collection[str],
) -> Callable[..., tuple[PyTree, PyTree, Stacked]]:
    def apply(
        params: Stacked,
        state: dict[str, Any],
        x: PyTree,
        targets: PyTree,
        key: PRNGKeyArray | None,
        broadcast: Broadcast,
    ) -> tuple[PyTree, PyTree, Stacked]:
        whole_stacks = {name: held for name, held in state.items() if isinstance(held, StackAndSlot)}
        in_place = {name: InStack(x.stack, x.slot, params.get(name), x.prepared) for name, x in whole_stacks.items()}
        variables = params | state | in_place
        aux_loss = 0
        if aux and not is_first:
            x, aux_loss = x
        y, stats = layer.apply({name: variables[stack] for name, stack in stack_of.items()}, x, key, broadcast, reducer)
        if loss_fn is not None:
            y, metrics = _loss_and_metrics(loss_fn(y, targets, **keywords_of(loss_fn, 2).select(broadcast)))
            stats |= reducer.of_metrics(metrics)
        if aux:
            aux_loss += aux.of_layer(stats)
            y = (y, aux_loss) if loss_fn is None else aux.added_to(y, aux_loss, targets)
        sinks = {stack: weight.sink for stack, weight in in_place.items() if weight.sink is not None}
        return *vary(jax.tree.map(jnp.asarray, (y, stats)), axes), sinks

    return jax.jit(apply)  # So that its types, its forward pass and its backward pass share one trace.


def _loss_and_metrics(result: Any) -> tuple[Float[Array, ""], Mapping[str, PyTree]]:
    pair: Any = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    loss, metrics = pair
    is_named = isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)
    if not (is_named and jax.tree_util.all_leaves([loss]) and jnp.shape(loss) == ()):
        raise ValueError(
            "loss_fn must return a scalar, or a scalar and a dict of metrics by name, but returns shape "
            f"{jax.tree.map(jnp.shape, result)}."
        )
    return jnp.asarray(loss, jnp.float32), metrics


def _with_remat(apply: Callable[..., Any], policy: Policy | None, is_unrolled: bool) -> Callable[..., Any]:
    """Adds activation checkpointing."""
    if is_unrolled and policy is jax.checkpoint_policies.everything_saveable:
        return apply
    # In straight-line code, the compiler would merge a recomputation with the forward pass unless prevented.
    return jax.checkpoint(apply, policy=policy, prevent_cse=is_unrolled)


def _residual_types(
    layer: Layer, apply: Callable[..., Any], arguments: LayerArguments
) -> dict[int, jax.ShapeDtypeStruct]:
    """The pullback's leaves that must be saved: all but constants and arguments, which the backward pass has anyway."""

    @jax.jit
    def pullback_leaves(arguments: LayerArguments) -> list[Any]:
        _, _, pullback = differentiate(apply, arguments)
        return jax.tree.leaves(pullback)

    with naming_errors(layer):
        traced = pullback_leaves.trace(arguments)
    sources = forwarded_inputs(traced.jaxpr.jaxpr)
    residuals = {}
    for index, leaf in enumerate(jax.eval_shape(pullback_leaves, arguments)):
        is_argument = sources[index] is not None
        is_constant = STAGE not in leaf.manual_axis_type.varying
        if not is_argument and not is_constant:
            residuals[index] = leaf
    return residuals


def _checked_types(
    layer: Layer, storage: Storage, fixed: Sequence[Any], apply: Any, arguments: LayerArguments
) -> tuple[PyTree, PyTree]:
    """The types of a layer's output and statistics. Refuses a layer that would hang, or lose a gradient."""
    with naming_errors(layer), closures.recording_linen_weights() as linen_weights:
        traced = apply.trace(*arguments)
    _check_constants(layer, storage, list(constants(traced.jaxpr)), fixed, linen_weights)
    for equation in equations(traced.jaxpr.jaxpr):
        name = equation.primitive.name
        params = equation.params
        if name == "ppermute":
            raise ValueError(f"Layer {layer.name} uses ppermute, which hangs or errs unless all stages take part.")
        if name != "pvary" and STAGE in jax.tree.leaves([params.get("axes"), params.get("axis_name")]):
            raise ValueError(f"Layer {layer.name} uses {name} over {STAGE!r}, but other stages run other layers.")
    y, stats, _ = jax.eval_shape(apply, *arguments)
    return y, stats


def _check_constants(
    layer: Layer, storage: Storage, closed_over: Sequence[Any], fixed: Sequence[Any], linen_weights: Sequence[Any]
) -> None:
    identities = set(map(id, closed_over))
    for path, variable in storage.with_role(Role.PARAM).items():
        if id(variable.value) in identities:
            raise ValueError(
                f"Layer {layer.name} closes over {path}, which would be a constant there and get no gradient. "
                "Write that use as pipeline.Shared(module, fn)."
            )
    unlisted = [x for x in closures.arrays_of(closed_over) if not closures.is_among(x, fixed)]
    weights = closures.weights_among(unlisted) + [x for x in unlisted if closures.is_among(x, linen_weights)]
    if weights:
        raise ValueError(
            f"Layer {layer.name}, or the loss if it is the last, closes over a module's weights, such as one of shape "
            f"{weights[0].shape}, which would get no gradient. {closures.ADVICE}"
        )


def _check_reduced(layer: Layer, totals: Mapping[str, PyTree], axes: Collection[str]) -> None:
    """Refuses a loss or a statistic that varies over other axes than `axes`: only its layer knows how to reduce it."""
    for name, total in totals.items():
        for leaf in jax.tree.leaves(total):
            others = sorted(leaf.manual_axis_type.varying - set(axes))
            if others:
                raise ValueError(
                    f"In layer {layer.name}, {name} varies over {others}. Reduce it with psum, pmean or pmax."
                )
