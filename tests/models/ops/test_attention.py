"""Dense attention: the reference against NumPy, and the kernels against the reference."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreters import tpu_interpreter

from jaxmuon.models.ops import attention_tpu, causal
from jaxmuon.models.ops.attention import attention, attention_with_logsumexp, attention_with_peaks
from jaxmuon.models.ops.causal import Documents

KERNELS = {kernel.name: kernel.run for kernel in attention.kernels}


def arguments(length, lengths=None):
    rng = np.random.default_rng(0)
    heads = [np.float32(rng.normal(size=(2, length, count, 8))) for count in (4, 2, 2, 4)]
    if lengths is None:
        return *heads, None
    positions = np.stack([np.concatenate([*map(np.arange, row)]) for row in lengths])
    return *heads, Documents(positions, np.cumsum(positions == 0, axis=1))


def stand_in_for_cudnn(monkeypatch):
    """JAX's own implementation of the same call stands in for it."""
    in_xla = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *args, implementation, **options: in_xla(*args, **options)
    )


def both_passes(fn, queries, keys, values, cotangent, documents):
    @jax.jit
    def run(*heads):
        out, pullback = jax.vjp(lambda *heads: fn(*heads, documents, scale=0.4), *heads)
        return out, pullback(cotangent)

    return jax.device_get(run(queries, keys, values))


@pytest.mark.parametrize("lengths", [None, [(9, 1, 13), (23,)]], ids=["whole", "packed"])
@pytest.mark.parametrize("block", [5, 12, 256], ids=["padded loops", "one block a band", "one block"])
def test_the_reference_against_numpy(block, lengths, monkeypatch):
    inputs = queries, keys, values, _, documents = arguments(23, lengths)
    whole = both_passes(attention.reference, *inputs)
    monkeypatch.setattr(causal, "QUERY_BLOCK", block)
    monkeypatch.setattr(causal, "BAND_UNIT", 12)
    out, _ = blocked = both_passes(attention.reference, *inputs)
    chex.assert_trees_all_close(blocked, whole, rtol=1e-4, atol=1e-5)
    for row, token, head in np.ndindex(2, 23, 4):
        seen = slice(token - documents.positions[row, token] if documents else 0, token + 1)
        weights = np.exp(0.4 * np.float64(keys[row, seen, head // 2]) @ queries[row, token, head])
        np.testing.assert_allclose(
            out[row, token, head], weights @ values[row, seen, head // 2] / weights.sum(), atol=1e-5
        )


@pytest.mark.parametrize(
    ("length", "lengths"), [(100, None), (300, [(130, 1, 169), (256, 44)])], ids=["one ragged block", "packed"]
)
def test_the_tpu_kernel(length, lengths, monkeypatch):
    monkeypatch.setattr(attention_tpu, "BLOCK", 128)
    inputs = arguments(length, lengths)
    with tpu_interpreter():
        got = both_passes(KERNELS["Pallas attention"], *inputs)
    chex.assert_trees_all_close(got, both_passes(attention.reference, *inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("lengths", [None, [(9, 1, 14), (24,)]], ids=["whole", "packed"])
def test_what_cudnn_is_asked_for(lengths, monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    inputs = arguments(24, lengths)
    got, expected = (both_passes(fn, *inputs) for fn in (KERNELS["cuDNN attention"], attention.reference))
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-5)


def test_peaks_are_exact_in_the_reference_and_bounded_in_kernels(monkeypatch):
    queries, keys, values, _, documents = arguments(24, [(9, 1, 14), (24,)])
    logits = 0.4 * np.einsum("bthd,bshd->bths", np.float64(queries), np.repeat(keys, 2, axis=2))
    is_visible = np.tri(24, dtype=bool) & (documents.segment_ids[:, :, None] == documents.segment_ids[:, None])
    logits = np.where(is_visible[:, :, None], logits, -np.inf)

    def peaks(fn):
        return jax.jit(functools.partial(fn, scale=0.4))(queries, keys, values, documents)[1]

    np.testing.assert_allclose(peaks(attention_with_peaks), logits.max(-1), atol=1e-5)
    stand_in_for_cudnn(monkeypatch)
    with tpu_interpreter():
        for fn in (attention_with_logsumexp.reference, *(kernel.run for kernel in attention_with_logsumexp.kernels)):
            np.testing.assert_allclose(peaks(fn), np.log(np.exp(logits).sum(-1)), atol=1e-5)


def test_gradients_of_a_wide_product_are_narrow_products():
    x = jnp.ones((2, 2), jnp.bfloat16)
    jaxpr = jax.make_jaxpr(jax.grad(lambda *xs: causal.wide_einsum("ij,jk->ik", *xs).sum(), (0, 1)))(x, x)
    products = [equation for equation in jaxpr.eqns if equation.primitive.name == "dot_general"]
    assert {operand.aval.dtype.name for equation in products for operand in equation.invars} == {"bfloat16"}
