"""Draws a model's variables on the devices that hold them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, Shaped

from pipeline.execution.executor import PipelinePlan
from pipeline.stacks.layers import Layers, Role, take_apart
from pipeline.stacks.options import stack_options
from pipeline.stacks.storage import STAGE, Stacked, Storage

MakeLayers = Callable[[Any], Layers]
Initializer = Callable[..., Any]
"""Maps a key, a shape and a dtype to an array, as those of `jax.nn.initializers` do."""

_OWN_STREAM = 2**31 - 1


def abstract_layers(make_layers: MakeLayers, key: Any) -> Layers:
    """`make_layers(key)` with shapes for values, to make a pipeline of a model that is too large for one device.

    Unlike `nnx.eval_shape`, it allows plain functions among the layers, and preserves a dict's order.

    Example:
        >>> import jax
        >>> from flax import nnx
        >>> import pipeline
        >>> def make_layers(key):
        ...     return [nnx.Linear(4, 8, rngs=nnx.Rngs(key)), jax.nn.relu]
        >>> layers = pipeline.abstract_layers(make_layers, jax.random.key(0))
        >>> mesh = jax.make_mesh((1,), ("stage",), (jax.sharding.AxisType.Auto,))
        >>> pipe = pipeline.Pipeline(layers, lambda y, _: y.sum(), mesh, microbatches=1)
        >>> pipe.init(make_layers, jax.random.key(0))["stack0/kernel"].shape
        (1, 1, 4, 8)
    """
    names: list[str] = []

    def make_module(key: Any) -> nnx.Sequential:
        layers = make_layers(key)
        if isinstance(layers, Mapping):
            names.extend(layers)
            return nnx.Sequential(*layers.values())
        return nnx.Sequential(*layers)

    layers = list(nnx.eval_shape(make_module, key).layers)
    return dict(zip(names, layers, strict=True)) if names else layers


def initialize(
    plan: PipelinePlan,
    role: Role,
    make_layers: MakeLayers,
    key: PRNGKeyArray,
    initializers: Mapping[str, Initializer] | None,
) -> Stacked:
    """Draws the stacks that have an initializer, and takes the others from `make_layers`."""
    storage = plan.storage
    stacks = storage.abstract(role)
    by_stack = _initializers_by_stack(storage, initializers or {})
    drawn = {name: stack for name, stack in stacks.items() if name in by_stack}
    others = {name: stack for name, stack in stacks.items() if name not in by_stack}
    values = {}
    if drawn:
        values |= _from_initializers(storage, role, drawn, by_stack, key)
    if others:
        # `nnx.Rngs(key)` would hand out the very keys that the initializers get.
        own_key = key if initializers is None else jax.random.fold_in(key, _OWN_STREAM)
        values |= _from_layers(plan, role, others, make_layers, own_key)
    return dict(sorted(values.items()))


def _initializers_by_stack(storage: Storage, initializers: Mapping[str, Initializer]) -> dict[str, Initializer]:
    unknown = initializers.keys() - storage.variables.keys()
    if unknown:
        raise ValueError(f"initializers has {min(unknown)!r}, which is not a variable of the pipeline's layers.")
    by_stack = {}
    for stack, (first, *others) in storage.members.items():
        initializer = initializers.get(first)
        for path in others:
            if initializers.get(path) != initializer:
                raise ValueError(
                    f"{first} and {path} share a stack, so their initializers must be equal, but they are "
                    f"{initializer} and {initializers.get(path)}. Give both the same object."
                )
        if initializer is not None:
            by_stack[stack] = initializer
    return by_stack


def _from_initializers(
    storage: Storage,
    role: Role,
    stacks: Mapping[str, jax.ShapeDtypeStruct],
    initializers: Mapping[str, Initializer],
    key: PRNGKeyArray,
) -> Stacked:
    """Maps each initializer over its stack's slots, so that the program does not grow with the number of layers.

    A variable's key depends only on its position in the plain tree, and so not on the layout.
    """
    paths = jax.tree.leaves(storage.plain_tree({path: path for path in storage.with_role(role)}))
    positions = stack_options(storage, {path: position for position, path in enumerate(paths, 1)})  # Padding gets 0.

    def draw_stack(name: str, keys: Shaped[PRNGKeyArray, " variables"]) -> Array:
        stack = stacks[name]
        shape = stack.shape[positions[name].ndim :]

        def draw(position: Int[Array, ""]) -> Array:
            value = jnp.asarray(initializers[name](keys[position], shape, stack.dtype), stack.dtype)
            if value.shape != shape:
                raise ValueError(f"The initializer of {storage.members[name][0]} gives {value.shape}, not {shape}.")
            return jnp.where(position > 0, value, jnp.zeros_like(value))

        return jax.vmap(draw)(positions[name].ravel()).reshape(stack.shape)

    def draw_stacks(key: PRNGKeyArray) -> Stacked:
        if role is Role.STATE:  # No parameter has position 0, so its key is free.
            key = jax.random.split(key, len(storage.with_role(Role.PARAM)) + 1)[0]
        keys = jax.random.split(key, len(paths) + 1)
        return {name: draw_stack(name, keys) for name in stacks}

    return jax.jit(draw_stacks, out_shardings={name: stack.sharding for name, stack in stacks.items()})(key)


def _from_layers(
    plan: PipelinePlan,
    role: Role,
    stacks: Mapping[str, jax.ShapeDtypeStruct],
    make_layers: MakeLayers,
    key: PRNGKeyArray,
) -> Stacked:
    """Each stage runs all of `make_layers`, keeping only its own variables, so the compiler drops the others."""
    storage = plan.storage

    @jax.jit  # So that the stages share one trace.
    def make_shards(key: PRNGKeyArray) -> dict[str, Array | np.ndarray]:
        values = _make_values(plan, role, make_layers, key)
        return {path: _own_shard(value, storage.held_spec(path)) for path, value in values.items()}

    def on_stage(stage: int, key: PRNGKeyArray) -> Stacked:
        blocks = {
            name: jnp.zeros(stack.sharding.shard_shape(stack.shape), stack.dtype) for name, stack in stacks.items()
        }
        for path, value in make_shards(key).items():
            place = storage.places[path]
            if place.stack not in stacks:
                continue
            if place.stage is None:
                blocks[place.stack] = value
            elif place.stage == stage:
                blocks[place.stack] = blocks[place.stack].at[0, place.slot].set(value)
        return blocks

    def on_device(key: PRNGKeyArray) -> Stacked:
        branches = [functools.partial(on_stage, stage) for stage in range(storage.mesh.shape[STAGE])]
        return jax.lax.switch(jax.lax.axis_index(STAGE), branches, key)

    shardings = {name: stack.sharding for name, stack in stacks.items()}
    specs = {name: sharding.spec for name, sharding in shardings.items()}
    run = jax.shard_map(on_device, mesh=storage.mesh, in_specs=PartitionSpec(), out_specs=specs, check_vma=False)
    return jax.jit(run, out_shardings=shardings)(key)


def _make_values(plan: PipelinePlan, role: Role, make_layers: MakeLayers, key: PRNGKeyArray) -> dict[str, Any]:
    """The variables of `make_layers(key)` by plain path, checked against the pipeline's."""
    with nnx.use_eager_sharding(False):  # `specs` places the variables, whatever their annotations say.
        layers = take_apart(make_layers(key))
    names = [layer.name for layer in layers]
    expected_names = [layer.name for layer in plan.layers]
    if names != expected_names:
        raise ValueError(
            f"make_layers makes the layers {names}, but the pipeline runs {expected_names}. "
            "nnx.eval_shape sorts a dict's keys, and pipeline.abstract_layers does not."
        )
    variables = (variable for layer in layers for variable in layer.variables.values())
    values = {variable.path: variable.value for variable in variables if variable.role is role}
    _check_same_model(values, {path: variable.value for path, variable in plan.storage.with_role(role).items()})
    return values


def _own_shard(value: Array | np.ndarray, spec: PartitionSpec) -> Array | np.ndarray:
    """The part of a whole variable that this device holds."""
    for axis, names in enumerate(spec):
        if names:
            size = value.shape[axis] // jax.lax.axis_size(names)
            value = jax.lax.dynamic_slice_in_dim(value, size * jax.lax.axis_index(names), size, axis)
    return value


def _check_same_model(made: dict[str, Any], expected: dict[str, Any]) -> None:
    def describe(value: Any) -> str:
        return "absent" if value is None else f"{value.dtype}{list(value.shape)}"

    for path in [*expected, *made]:
        got = describe(made.get(path))
        wanted = describe(expected.get(path))
        if got != wanted:
            raise ValueError(
                f"make_layers must make the pipeline's layers and ties, but {path} is {got}, not {wanted}."
            )
