"""The selection against a sort, and the gathered form against the masked one, which recorded models hold."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from interpreters import gpu_interpreter, needs_gpu_interpreter, stand_in_for_cudnn

from jaxmuon.models import load_pretrained
from jaxmuon.models.family import abstract_model
from jaxmuon.models.ops import recompute
from jaxmuon.models.ops.attention import causal, key_selection
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.attention.index_scores import IndexerProjections, index_scores
from jaxmuon.models.ops.attention.key_selection import NO_KEY, select_keys
from jaxmuon.models.ops.attention.sparse import _gathered, _masked_in_cudnn, sparse_attention
from jaxmuon.models.ops.comparison import compare_call
from jaxmuon.models.ops.kernels import Kernel, Kernels, record_kernel_calls, use_kernels
from jaxmuon.training.config.files import load_config
from pipeline.stacks.jaxprs import equations

LENGTH, COUNT = 23, 5
POSITIONS = np.stack([np.r_[:9, :1, :13], np.r_[:LENGTH]])
PACKED = Documents(jnp.asarray(POSITIONS), jnp.cumsum(POSITIONS == 0, axis=1))
RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape))


INDEX = IndexerProjections(normal(2, LENGTH, 6, 4), normal(2, LENGTH, 6), normal(2, LENGTH, 4))
FLOATS = normal(2, LENGTH, 3, 6), normal(2, LENGTH, 9), normal(7, 3, 4 + 5), INDEX


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(causal, "QUERY_BLOCK", 3)
    monkeypatch.setattr(causal, "BAND_UNIT", 2)


@pytest.mark.parametrize("count", [COUNT, 7], ids=["within a band", "more than a band"])
def test_the_best_keys_of_the_same_document_are_selected(count, small_blocks):
    selected = jax.jit(select_keys, static_argnums=1)(INDEX, count, PACKED)
    scores = np.einsum("bth,bths->bts", INDEX.weights, np.einsum("bthd,bsd->bths", INDEX.queries, INDEX.keys).clip(0))
    for row, token in np.ndindex(2, LENGTH):
        first = token - POSITIONS[row, token]
        best = first + np.argsort(-scores[row, token, first : token + 1], stable=True)[:count]
        assert sorted(selected[row, token].tolist()) == [NO_KEY] * (count - len(best)) + sorted(best)


def test_of_equal_scores_the_earlier_key_wins():
    signs = jnp.tile(jnp.float32([-1, 1]), 3).reshape(1, 6, 1)  # Scores of 0 and -0.
    (selected,) = select_keys(IndexerProjections(jnp.zeros((1, 6, 1, 1)), signs, signs), 3)
    np.testing.assert_array_equal(np.sort(selected[2:]), [[0, 1, 2]] * 4)


def both_passes(fn, documents):
    def loss(*floats):
        selected = select_keys(floats[-1], COUNT, documents)
        mixed, losses, peaks = fn(*floats, selected, documents, scale=0.2, head_axes=(), with_peaks=True)
        return jnp.sum(jnp.sin(mixed)) + jnp.sum(losses**2), (mixed, losses, peaks)

    return jax.jit(jax.grad(loss, range(4), has_aux=True))(*FLOATS)


def test_gathering_equals_masking_in_a_layer_that_shares_a_selection():
    def loss(fn, queries, latents, up):
        mixed, losses, _ = fn(queries, latents, up, None, select_keys(INDEX, COUNT), None, scale=0.2, head_axes=())
        assert losses is None
        return jnp.sum(jnp.sin(mixed))

    gradients = jax.jit(jax.value_and_grad(loss, (1, 2, 3)), static_argnums=0)
    got, expected = (
        gradients(fn, *FLOATS[:3]) for fn in (functools.partial(_gathered, 50), sparse_attention.reference)
    )
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("pairs", "documents"), [(2**20, None), (50, PACKED)], ids=["whole", "packed, in blocks"])
def test_gathering_equals_masking(pairs, documents):
    got, expected = (
        both_passes(fn, documents) for fn in (functools.partial(_gathered, pairs), sparse_attention.reference)
    )
    chex.assert_trees_all_close(got, expected, rtol=1e-4, atol=1e-4)


def test_selecting_at_once_equals_selecting_in_blocks(monkeypatch):
    expected = select_keys(INDEX, COUNT, PACKED)
    always = Kernel("the reference", ("cpu",), index_scores.reference, lambda _: True)
    monkeypatch.setattr(key_selection, "index_scores", dataclasses.replace(index_scores, kernels=(always,)))
    mesh = jax.make_mesh((2,), ("heads",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    index, documents = jax.tree.map(lambda x: x[:, :22], (INDEX, PACKED))
    by_head = jax.P(None, None, "heads")
    select = jax.shard_map(
        lambda index: select_keys(index, COUNT, documents, ("heads",)),
        mesh=mesh,
        in_specs=(IndexerProjections(by_head, by_head, jax.P()),),
        out_specs=jax.P(),
    )
    np.testing.assert_array_equal(np.sort(jax.jit(select)(index)), np.sort(expected[:, :22]))


def half(*shape):
    return jnp.zeros(shape, jnp.bfloat16)


def errors_on_hopper(op, *arguments, **options):
    """The kernel that an H100 would run, and how far it is from the reference in each pass, as `check` finds it."""
    with use_kernels(Kernels("hopper")), record_kernel_calls() as calls:
        jax.eval_shape(lambda *arguments: op(*arguments, **options), *arguments)
    with use_kernels(Kernels("hopper")), gpu_interpreter():
        return calls[0].kernel, np.asarray(jax.jit(lambda: compare_call(calls[0]))())


HALF_INDEX = IndexerProjections(half(2, 256, 2, 64), jnp.zeros((2, 256, 2)), half(2, 256, 64))


@needs_gpu_interpreter
def test_the_indexers_scores_in_mosaic():
    kernel, errors = errors_on_hopper(index_scores, HALF_INDEX)
    assert kernel.name == "Mosaic indexer scores"
    np.testing.assert_array_less(errors, [1e-5, 0.02])


@needs_gpu_interpreter
@pytest.mark.parametrize("count", [32, None], ids=["selected", "all keys"])
def test_cudnn_with_a_mask_and_its_weights_in_mosaic(count, monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    index = jax.tree.map(lambda x: x[:1], HALF_INDEX)
    selected = count and jnp.zeros((1, 256, count), int)
    documents = Documents(*[jnp.zeros((1, 256), int)] * 2)
    heads = half(1, 256, 2, 64), half(1, 256, 48), half(32, 2, 48 + 64)
    options = {"scale": 0.125, "head_axes": (), "with_peaks": True}
    kernel, errors = errors_on_hopper(sparse_attention, *heads, index, selected, documents, **options)
    assert kernel.run is _masked_in_cudnn
    np.testing.assert_array_less(errors, sparse_attention.tolerance)


def test_with_the_indexers_kernel_off_sparse_attention_does_not_run_it(monkeypatch):
    monkeypatch.setattr("jaxmuon.models.ops.attention.pairs_gpu.relu_scores", lambda *_: pytest.fail("It ran."))
    arguments = half(1, 256, 2, 64), half(1, 256, 48), half(32, 2, 48 + 64), jax.tree.map(lambda x: x[:1], HALF_INDEX)
    with use_kernels(Kernels("hopper", ops_off=frozenset({"indexer scores"}))):
        assert sparse_attention.kernel_for(*arguments, None, None).run is _masked_in_cudnn
        jax.eval_shape(lambda *x: sparse_attention(*x, None, None, scale=0.125, head_axes=()), *arguments)


def test_masking_in_blocks_equals_masking_whole(request):
    whole = both_passes(sparse_attention.reference, PACKED)
    request.getfixturevalue("small_blocks")
    chex.assert_trees_all_close(both_passes(sparse_attention.reference, PACKED), whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", ["glm5/sparse", "llama"])
def test_a_packed_document_gets_what_it_would_alone(case, data_dir):
    model = load_pretrained(data_dir / case)
    x, run = normal(1, LENGTH, model.config.hidden_size), jax.jit(lambda *args: model.layers[1].self_attn(*args).output)
    packed = run(x, jax.tree.map(lambda rows: rows[:1], PACKED))
    np.testing.assert_allclose(packed[:, 10:], run(x[:, 10:]), atol=1e-5)


def layer_loss():
    """The loss of a `glm5-tiny` layer as a function of its weights and input, and those weights."""
    graph, params, biases = nnx.split(abstract_model(load_config("glm5-tiny").model).layers[1], nnx.Param, ...)

    def loss(params, x):
        hidden, indexer_loss, *_ = nnx.merge(graph, params, jax.tree.map(jnp.zeros_like, biases))(x)
        return hidden.sum() + indexer_loss

    return loss, params


def test_the_backward_pass_neither_selects_nor_sees_all_pairs():
    (loss, params), length = layer_loss(), 1000
    with use_kernels(Kernels("hopper")):
        saving = jax.checkpoint(loss, policy=recompute.choices_saveable)
        pullback = jax.eval_shape(lambda *args: jax.vjp(saving, *args)[1], params, jnp.zeros((1, length, 96)))
        backward = jax.make_jaxpr(lambda pullback: pullback(1.0))(pullback).jaxpr
    assert "top_k" not in {equation.primitive.name for equation in equations(backward)}
    shapes = {getattr(var.aval, "shape", ()) for equation in equations(backward) for var in equation.outvars}
    assert (1, length, 32, 40) in shapes  # The gathered latents.
    assert not [shape for shape in shapes if sum(size >= 200 for size in shape) > 1]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [Kernels("cpu"), Kernels(None)], ids=["gathered", "masked"])
def test_twice_the_sequence_takes_about_twice_the_memory(kernels):
    loss, params = layer_loss()
    with use_kernels(kernels):
        steps = [jax.jit(jax.grad(loss, (0, 1))).lower(params, jnp.zeros((1, n, 96))).compile() for n in (2048, 4096)]
    short, long = (step.memory_analysis().temp_size_in_bytes for step in steps)
    assert long <= 2.5 * short
    assert long < 4 * 4096**2 * 4  # Bytes of one set of whole logits.
