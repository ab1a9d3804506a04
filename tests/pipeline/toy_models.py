"""Small models, and their gradients when run in sequence on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType

import pipeline

VOCAB, WIDTH = 11, 8
TOKENS, TARGETS = np.random.default_rng(0).integers(VOCAB, size=(2, 12, 5), dtype=np.int32)


def make_mesh(axis_type=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=jax.devices("cpu"))


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def mean_square(y, _):
    return jnp.mean(y**2)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(WIDTH, 12, rngs=rngs), nnx.Linear(12, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


def language_model(key=0):
    """Has a tie at both ends, a block used three times, two blocks that share only a kernel, alternating kinds, a
    change of width, and integers between layers."""
    rngs = nnx.Rngs(key)
    embed, repeated, early, late = nnx.Embed(VOCAB, WIDTH, rngs=rngs), Block(rngs), Block(rngs), Block(rngs)
    late.up.kernel = early.up.kernel
    return [
        embed,
        *(early, repeated, Block(rngs), Block(rngs), repeated),
        nnx.Sequential(nnx.Linear(WIDTH, 3, rngs=rngs), jnp.tanh),
        lambda x: [x, {"best": jnp.argmax(x, -1)}],
        pipeline.Shared(nnx.Linear(3, WIDTH, rngs=rngs), lambda linear, x: linear(x[0]) + x[1]["best"][..., None]),
        *(repeated, late),
        pipeline.Shared(embed, lambda embed, x: embed.attend(x)),
    ]


def sequential(layers, loss_fn, inputs, targets):
    return nnx.jit(nnx.value_and_grad(lambda model: loss_fn(model(inputs), targets)))(nnx.Sequential(*layers))


@functools.cache
def language_model_reference():
    return sequential(language_model(), cross_entropy, TOKENS, TARGETS)


def assert_matches(pipe, loss, grads, expected):
    expected_loss, expected_grads = jax.device_get(expected)
    got = jax.device_get(pipe.unstack(grads))
    assert jax.tree.structure(got) == jax.tree.structure(expected_grads)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected_grads), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)
    # Holds only if ties count once and padding is zero.
    np.testing.assert_allclose(jax.jit(optax.tree.norm)(grads), optax.tree.norm(expected_grads), rtol=1e-5)
