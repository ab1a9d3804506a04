"""Dense attention: the reference against NumPy, and the kernels against the reference."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreters import stand_in_for_cudnn, tpu_interpreter

from jaxmuon.models.ops import compare_call, record_kernel_calls
from jaxmuon.models.ops.attention import attention_cudnn, attention_tpu, causal, cudnn_calls
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.attention.dense import attention, attention_with_logsumexp, attention_with_peaks
from jaxmuon.models.ops.kernels import Kernels, use_kernels

KERNELS = {kernel.name: kernel.run for kernel in attention.kernels}


def arguments(length, lengths=None):
    rng = np.random.default_rng(0)
    heads = [np.float32(rng.normal(size=(2, length, count, 8))) for count in (4, 2, 2, 4)]
    if lengths is None:
        return *heads, None
    positions = np.stack([np.concatenate([*map(np.arange, row)]) for row in lengths])
    return *heads, Documents(positions, np.cumsum(positions == 0, axis=1))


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


@pytest.mark.parametrize(
    ("kernel", "lengths"),
    [
        ("cuDNN attention", None),
        ("cuDNN attention", [(9, 1, 14), (24,)]),
        ("cuDNN packed attention", [(9, 1, 14), (24,)]),
        ("cuDNN packed attention", [(9, 15), (24,)]),
        ("cuDNN packed attention", [(9, 1, 14), (20, 4)]),
    ],
    ids=["whole", "masked", "packed and full", "packed with room", "too many to pack"],
)
def test_what_cudnn_is_asked_for(kernel, lengths, monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    monkeypatch.setattr(attention_cudnn, "MOST_DOCUMENTS", 2)
    inputs = arguments(24, lengths)
    got, expected = (both_passes(fn, *inputs) for fn in (KERNELS[kernel], attention.reference))
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-5)


def test_a_sliding_window_in_bands_and_in_cudnn_is_that_of_one_block(monkeypatch):
    inputs = arguments(24, [(9, 1, 14), (24,)])
    reference, cudnn = (functools.partial(fn, window=5) for fn in (attention.reference, KERNELS["cuDNN attention"]))
    whole = both_passes(reference, *inputs)
    stand_in_for_cudnn(monkeypatch)
    monkeypatch.setattr(causal, "BAND_UNIT", 12)
    for fn in (reference, cudnn):
        chex.assert_trees_all_close(both_passes(fn, *inputs), whole, rtol=1e-4, atol=1e-5)
    heads = [jax.ShapeDtypeStruct((2, 24, 4, 64), jnp.bfloat16)] * 3
    for architecture, expected in {"hopper": "cuDNN attention", "tpu": None}.items():
        with use_kernels(Kernels(architecture)):
            assert getattr(attention.kernel_for(*heads, inputs[-1], scale=1, window=5), "name", None) == expected


def test_the_packed_kernels_check_also_reaches_the_mask_that_it_falls_back_on(monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    sound = cudnn_calls.forward

    def wrong_under_a_mask(queries, keys, values, mask, scale):
        mixed, statistics = sound(queries, keys, values, mask, scale)
        return mixed if isinstance(mask, cudnn_calls.Packing) else 2 * mixed, statistics

    heads = jax.ShapeDtypeStruct((1, 128, 2, 16), jnp.bfloat16)
    documents = Documents(*[jnp.zeros((1, 128), int)] * 2)
    with use_kernels(Kernels("hopper")), record_kernel_calls() as calls:
        jax.eval_shape(lambda x: attention(x, x, x, documents, scale=0.25), heads)
    assert jax.jit(lambda: compare_call(calls[0]))().max() < attention.tolerance
    monkeypatch.setattr(cudnn_calls, "forward", wrong_under_a_mask)
    assert jax.jit(lambda: compare_call(calls[0]))().max() > 0.5


@pytest.mark.parametrize(
    ("architecture", "dims", "is_packed", "kernel"),
    [
        ("hopper", (256, 256), False, "cuDNN attention"),
        ("hopper", (192, 128), True, "cuDNN attention"),
        ("hopper", (128, 128), True, "cuDNN packed attention"),
        ("blackwell", (192, 128), False, "cuDNN attention"),
        ("blackwell", (256, 256), False, None),
        ("ampere", (128, 128), True, "cuDNN attention"),
        ("ampere", (192, 128), False, None),
    ],
)
def test_which_heads_cudnn_gets(architecture, dims, is_packed, kernel):
    """Lowering also shows that JAX's private calls still take what they are given."""
    queries, values = (jax.ShapeDtypeStruct((1, 128, 2, dim), jnp.bfloat16) for dim in dims)
    documents = Documents(*[jnp.zeros((1, 128), int)] * 2) if is_packed else None
    with use_kernels(Kernels(architecture)):
        chosen = attention.kernel_for(queries, queries, values, documents)
        gradient = jax.jit(jax.grad(lambda *heads: attention(*heads, documents, scale=1.0).sum(), (0, 1, 2)))
        text = gradient.trace(queries, queries, values).lower(lowering_platforms=("cuda",)).as_text()
    assert (chosen and chosen.name) == kernel
    assert bool(re.search(r"__cudnn\$fmha\w+Backward", text)) == bool(kernel)
    assert ("PADDING_CAUSAL" in text) == (kernel == "cuDNN packed attention")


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
        by_name = {kernel.name: kernel.run for kernel in attention_with_logsumexp.kernels}
        for fn in (attention_with_logsumexp.reference, *by_name.values()):
            np.testing.assert_allclose(peaks(fn), np.log(np.exp(logits).sum(-1)), atol=1e-5)


def test_gradients_of_a_wide_product_are_narrow_products():
    x = jnp.ones((2, 2), jnp.bfloat16)
    jaxpr = jax.make_jaxpr(jax.grad(lambda *xs: causal.wide_einsum("ij,jk->ik", *xs).sum(), (0, 1)))(x, x)
    products = [equation for equation in jaxpr.eqns if equation.primitive.name == "dot_general"]
    assert {operand.aval.dtype.name for equation in products for operand in equation.invars} == {"bfloat16"}
