"""The weights that a run starts from, made as the pipeline's stacks so that no device holds more than its shards."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmuon.models.huggingface import PretrainedWeights
from pipeline import Pipeline
from pipeline.storage import Place

Index = tuple[slice, ...]


def fresh_weights(pipe: Pipeline, std: float, seed: int) -> dict[str, Array]:
    """Norms start at 1, biases at 0, and the rest is normal. A seed gives the same weights in every layout.

    It draws a stack at a time. `pipe.init` would compile a draw for each weight, which at full size is thousands.
    """
    plain, (stacks, _) = pipe.abstract_params(), pipe.abstract_stacks()
    structure = jax.tree.structure(plain)
    numbers = pipe.stack_options(structure.unflatten(range(1, structure.num_leaves + 1)))  # Padding gets 0.
    keys = jax.random.split(jax.random.key(seed), structure.num_leaves + 1)

    def draw(name: str, shape: tuple[int, ...], number: Array) -> Array:
        if name.endswith(("/scale", "/bias")):
            return jnp.full(shape, (number > 0) & name.endswith("/scale"), jnp.float32)
        return jnp.where(number > 0, std * jax.random.normal(keys[number], shape, jnp.float32), 0)

    def draw_stack(name: str) -> Array:
        shape = stacks[name].shape[numbers[name].ndim :]
        draws = jax.vmap(functools.partial(draw, name, shape))(numbers[name].ravel())
        return draws.reshape(stacks[name].shape)

    return {name: jax.lax.with_sharding_constraint(draw_stack(name), stack.sharding) for name, stack in stacks.items()}


def pretrained_stacks(pipe: Pipeline, weights: PretrainedWeights) -> list[dict[str, Array]]:
    """The parameters and the expert biases. Each process reads only the layers that its devices hold."""
    members = members_of(pipe.places)
    return [
        {name: assemble(stack, members[name], weights.read) for name, stack in stacks.items()}
        for stacks in pipe.abstract_stacks()
    ]


def members_of(places: Mapping[str, Place]) -> dict[str, dict[str, Place]]:
    """For each stack, its weights' places by path."""
    members = collections.defaultdict(dict)
    for path, place in places.items():
        members[place.stack][path] = place
    return members


def assemble(stack: jax.ShapeDtypeStruct, members: Mapping[str, Place], read: Callable[[str, Index], Any]) -> Array:
    """Fills a stack a shard at a time. `read` gives a part of the weight with a path."""

    def shard(index: Index) -> np.ndarray:
        block = np.zeros(stack.sharding.shard_shape(stack.shape), stack.dtype)
        for path, (_, stage, slot) in members.items():
            if stage is None:
                block[...] = read(path, index)
            elif stage == (index[0].start or 0):
                block[0, slot] = read(path, index[2:])
        return block

    return jax.make_array_from_callback(stack.shape, stack.sharding, shard)  # pyright: ignore[reportArgumentType]
