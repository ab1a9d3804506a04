"""The weights that a run starts from, made as the pipeline's stacks so that no device holds more than its shards."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pipeline import Pipeline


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
