"""Draws a model's variables on the devices that hold them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array

from pipeline.executor import Plan
from pipeline.layers import Layers, Role, take_apart
from pipeline.storage import STAGE, Stacked


def abstract_layers(make_layers: Callable[[Any], Layers], key: Any) -> Layers:
    """`make_layers(key)` with shapes for values. Unlike `nnx.eval_shape`, it keeps functions and a dict's order."""
    names: list[str] = []

    def make_module(key: Any) -> nnx.Sequential:
        layers = make_layers(key)
        names.extend(layers if isinstance(layers, Mapping) else ())
        return nnx.Sequential(*(layers.values() if isinstance(layers, Mapping) else layers))

    layers = list(nnx.eval_shape(make_module, key).layers)
    return dict(zip(names, layers, strict=True)) if names else layers


def initialize(plan: Plan, role: Role, make_layers: Callable[[Any], Layers], key: Any) -> Stacked:
    """Each stage runs all of `make_layers`, keeping only its own variables, so the compiler drops the others."""
    storage, order = plan.storage, [layer.name for layer in plan.layers]
    stacks = storage.abstract(role)

    @jax.jit  # So that the stages share one trace.
    def make_values(key: Any) -> dict[str, Array]:
        with nnx.use_eager_sharding(False):  # `specs` places the variables, whatever their annotations say.
            layers = take_apart(make_layers(key))
        if (names := [layer.name for layer in layers]) != order:
            raise ValueError(
                f"make_layers makes the layers {names}, but the pipeline runs {order}. "
                "nnx.eval_shape sorts a dict's keys, and pipeline.abstract_layers does not."
            )
        made = (variable for layer in layers for variable in layer.variables.values())
        values = {variable.path: variable.value for variable in made if variable.role is role}
        _check_same_model(values, {path: variable.value for path, variable in storage.with_role(role).items()})
        return {path: _own_shard(value, storage.held_spec(path)) for path, value in values.items()}

    def on_stage(stage: int, key: Any) -> Stacked:
        blocks = {
            name: jnp.zeros(stack.sharding.shard_shape(stack.shape), stack.dtype) for name, stack in stacks.items()
        }
        for path, value in make_values(key).items():
            name, holder, slot = storage.places[path]
            if holder in (stage, None):
                blocks[name] = value if holder is None else blocks[name].at[0, slot].set(value)
        return blocks

    def on_device(key: Any) -> Stacked:
        branches = [functools.partial(on_stage, stage) for stage in range(storage.mesh.shape[STAGE])]
        return jax.lax.switch(jax.lax.axis_index(STAGE), branches, key)

    shardings = {name: stack.sharding for name, stack in stacks.items()}
    specs = {name: sharding.spec for name, sharding in shardings.items()}
    run = jax.shard_map(on_device, mesh=storage.mesh, in_specs=PartitionSpec(), out_specs=specs, check_vma=False)
    return jax.jit(run, out_shardings=shardings)(key)


def _own_shard(value: Array, spec: PartitionSpec) -> Array:
    for axis, names in enumerate(spec):
        if names:
            size = value.shape[axis] // jax.lax.axis_size(names)
            value = jax.lax.dynamic_slice_in_dim(value, size * jax.lax.axis_index(names), size, axis)
    return value


def _check_same_model(made: dict[str, Any], expected: dict[str, Any]) -> None:
    for path in [*expected, *made]:
        got, wanted = (
            f"{side[path].dtype}{list(side[path].shape)}" if path in side else "absent" for side in (made, expected)
        )
        if got != wanted:
            raise ValueError(
                f"make_layers must make the pipeline's layers and ties, but {path} is {got}, not {wanted}."
            )
