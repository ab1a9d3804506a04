"""The loss in blocks against optax's on whole logits."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from counts import count

from jaxmuon.models.ops.cross_entropy import _in_one_pass, cross_entropy


def whole(x, vectors, targets, weights, z_weight):
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ vectors.T, targets)
    z = jax.nn.logsumexp(x @ vectors.T, axis=1) ** 2
    return -3 * weights @ (losses + z_weight * z), (weights @ losses, weights @ z)


def in_blocks(*arguments, z_weight=0.0):
    total, *terms = cross_entropy(*arguments, z_weight=z_weight)
    return -3 * total, tuple(terms)


@pytest.mark.parametrize(("tokens", "z_weight"), [(14, 0.0), (601, 0.01)], ids=["one block", "padded blocks"])
def test_the_loss_and_its_gradients(tokens, z_weight):
    rng = np.random.default_rng(0)
    x, vectors, weights = (np.float32(rng.normal(size=shape)) for shape in [(tokens, 8), (2503, 8), tokens])
    targets = np.r_[0, 2502, rng.integers(2503, size=tokens - 2)]
    got, expected = (
        jax.jit(jax.value_and_grad(functools.partial(fn, z_weight=z_weight), (0, 1), True))(
            x, vectors, targets, weights
        )
        for fn in (in_blocks, whole)
    )
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-4)


def test_the_gpus_single_pass_gives_the_logsumexp():
    logits = np.float32(30 * np.random.default_rng(0).normal(size=(3, 100)) + [[0], [1e4], [-1e4]])
    largest, total = _in_one_pass(jnp.asarray(logits))
    np.testing.assert_array_equal(largest, logits.max(1))
    np.testing.assert_allclose(total, np.exp(np.float64(logits) - logits.max(1, keepdims=True)).sum(1), rtol=1e-5)


def test_it_takes_three_products_and_never_holds_all_the_logits():
    tokens, vocab, hidden = 2048, 32768, 8
    arguments = jnp.zeros((tokens, hidden)), jnp.zeros((vocab, hidden)), np.zeros(tokens, int), jnp.ones(tokens)
    forward, both = (
        jax.jit(fn).lower(*arguments).compile() for fn in (in_blocks, jax.value_and_grad(in_blocks, (0, 1), True))
    )
    product = 2 * tokens * vocab * hidden
    assert (count(forward)["flops"], count(both)["flops"]) == (product, 3 * product)
    assert both.memory_analysis().temp_size_in_bytes < 0.7 * tokens * vocab * 4
