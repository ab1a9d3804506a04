"""Orthogonalises the matrices in a list of leaves, however those lie on devices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from jaxmuon.optim.batching import map_leaves
from jaxmuon.optim.matrices import Leaf, map_matrices
from jaxmuon.optim.methods import Matrices, iterate
from jaxmuon.optim.newton_schulz import DEFAULT_NEWTON_SCHULZ, NewtonSchulz
from jaxmuon.optim.rules import MatrixRule
from jaxmuon.optim.sharding import known_sharding


def orthogonalize(
    x: Float[Array, "*batch rows cols"], newton_schulz: NewtonSchulz = DEFAULT_NEWTON_SCHULZ
) -> Float[Array, "*batch rows cols"]:
    """Moves the singular values of each matrix towards 1, keeping its singular vectors. The result is float32."""
    if jnp.ndim(x) < 2 or jnp.iscomplexobj(x):
        raise ValueError(f"x must hold real matrices, but is {jax.typeof(x)}.")
    return orthogonalize_leaves([jnp.asarray(x, jnp.float32)], (MatrixRule(),), (None,), newton_schulz, None)[0]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def orthogonalize_leaves(
    leaves: list[Leaf],
    rules: tuple[MatrixRule, ...],
    shardings: tuple[NamedSharding | None, ...],
    settings: NewtonSchulz,
    gain: Callable[[int, int], float] | None,
) -> list[Leaf]:
    """Orthogonalises every matrix of the float32 `leaves`, and multiplies it by `gain(n_in, n_out)`."""

    def on_matrices(x: Matrices, on_one_device: bool = True) -> Matrices:
        return iterate(x, settings, on_one_device) * (gain(*x.shape[-2:]) if gain else 1)

    results, known = list(leaves), {}
    for index, leaf in enumerate(leaves):
        if not leaf.size:
            continue
        if sharding := known_sharding(leaf, shardings[index]):
            known[index] = sharding
        else:  # Moving data from an unknown layout costs more than leaving the products to the compiler.
            results[index] = map_matrices(functools.partial(on_matrices, on_one_device=False), leaf, rules[index])
    mapped = map_leaves(on_matrices, [leaves[i] for i in known], [rules[i] for i in known], [*known.values()])
    for index, result in zip(known, mapped, strict=True):
        results[index] = result
    return results
