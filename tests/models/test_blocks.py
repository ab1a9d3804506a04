"""Working in blocks gives the results of working whole, in less memory."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxmuon.models import causal, load_pretrained
from jaxmuon.models.axes import WHOLE
from jaxmuon.models.decoder import abstract_decoder
from jaxmuon.models.parts import Init
from jaxmuon.models.vocabulary import Head, cross_entropy
from jaxmuon.training.config_files import load_config


def temporary_bytes(fn, *arguments):
    return jax.jit(jax.grad(fn, (0, 1))).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def attention_loss(attention, x):
    mixed, indexer_loss = attention(x)
    return jnp.mean(mixed**2) + indexer_loss


@pytest.mark.parametrize("block", [5, 12], ids=["padded loops", "one block a band"])
def test_attention_and_its_gradients(block, data_dir, monkeypatch):
    attention = load_pretrained(data_dir / "glm5" / "sparse").layers[1].self_attn
    x = np.random.default_rng(0).normal(size=(2, 23, 48)).astype(np.float32)
    whole = jax.jit(jax.value_and_grad(attention_loss, (0, 1)))(attention, x)
    monkeypatch.setattr(causal, "QUERY_BLOCK", block)
    monkeypatch.setattr(causal, "BAND_UNIT", 12)
    blocked = jax.jit(jax.value_and_grad(attention_loss, (0, 1)))(attention, x)
    chex.assert_trees_all_close(blocked, whole, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_twice_the_sequence_takes_about_twice_the_memory():
    def loss(block, x):
        hidden, indexer_loss, _ = block(x)
        return hidden.sum() + indexer_loss

    graph, params, biases = nnx.split(abstract_decoder(load_config("glm5-tiny").model).layers[1], nnx.Param, ...)
    biases = jax.tree.map(jnp.zeros_like, biases)
    short, long = (
        temporary_bytes(lambda p, x: loss(nnx.merge(graph, p, biases), x), params, jnp.zeros((1, length, 96)))
        for length in (2048, 4096)
    )
    assert long <= 2.5 * short
    assert long < 4 * 4096**2 * 4  # Bytes of one set of whole logits.


def test_the_loss_and_its_gradients():
    head, rng = Head(8, 2503, Init(1.0, nnx.Rngs(0)), WHOLE), np.random.default_rng(0)
    x, targets = np.float32(rng.normal(size=(2, 7, 8))), rng.integers(2503, size=(2, 7))
    targets[0, :2] = 0, 2502

    def whole(head, x, targets):
        return optax.softmax_cross_entropy_with_integer_labels(x @ head.kernel[...], targets)

    got, expected = (
        jax.jit(jax.value_and_grad(lambda head, x, fn=fn: jnp.sum(fn(head, x, targets) ** 2), (0, 1)))(head, x)
        for fn in (cross_entropy, whole)
    )
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-4)


def test_the_loss_never_holds_all_the_logits():
    head, targets = Head(8, 32768, Init(1.0, nnx.Rngs(0)), WHOLE), np.zeros((2, 512), int)
    used = temporary_bytes(lambda head, x: cross_entropy(head, x, targets).sum(), head, jnp.zeros((2, 512, 8)))
    assert used < 0.7 * targets.size * 32768 * 4
