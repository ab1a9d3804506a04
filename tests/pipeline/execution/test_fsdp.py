"""With `shard_weights="layer"`, a layer's weights are whole only while it runs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toy_models import (
    TARGETS,
    TOKENS,
    WIDTH,
    Block,
    assert_matches,
    cross_entropy,
    make_mesh,
    mean_square,
    sequential,
)

import pipeline

POLICIES = jax.checkpoint_policies
slow = pytest.mark.slow


def tied_model():
    """Like blocks around one that runs twice, and a last layer whose bias does not divide among the replicas."""
    rngs = nnx.Rngs(0)
    embed, repeated = nnx.Embed(11, WIDTH, rngs=rngs), Block(rngs)
    blocks = [Block(rngs), repeated, Block(rngs), Block(rngs), repeated, Block(rngs), Block(rngs)]
    return [embed, *blocks, pipeline.Shared(embed, nnx.Embed.attend), nnx.Linear(11, 11, rngs=rngs)]


@pytest.fixture(scope="module")
def expected():
    return sequential(tied_model(), cross_entropy, TOKENS, TARGETS)


@pytest.mark.parametrize(
    ("stages", "options"),
    [
        (1, {"policy": POLICIES.dots_saveable}),
        (2, {"chunks_per_stage": 2}),
        pytest.param(1, {}, marks=slow),
        pytest.param(1, {"policy": POLICIES.everything_saveable}, marks=slow),
        pytest.param(3, {"schedule": "gpipe", "layout": [1, 8, 1], "policy": POLICIES.dots_saveable}, marks=slow),
    ],
    ids=["unrolled", "interleaved", "unrolled, recomputed", "unrolled, all saved", "gpipe"],
)
def test_loss_and_gradients_equal_the_sequential_model(stages, options, expected, as_on_an_accelerator):
    mesh = make_mesh(stage=stages, data=2)
    pipe = pipeline.Pipeline(tied_model(), cross_entropy, mesh, microbatches=3, shard_weights="layer", **options)
    params = pipe.params()
    (loss, _), grads = pipe.value_and_grad(params, TOKENS, TARGETS)
    assert_matches(pipe, loss, grads, expected)
    np.testing.assert_allclose(pipe.evaluate(params, TOKENS, TARGETS)[0], loss, rtol=1e-6)


@slow
@pytest.mark.parametrize("stages", [1, 2])
def test_frozen_stacks_are_gathered_and_get_no_gradient(stages, as_on_an_accelerator):
    mesh = make_mesh(stage=stages, data=2)
    pipe = pipeline.Pipeline(tied_model(), cross_entropy, mesh, microbatches=2, shard_weights="layer")
    params, frozen = pipe.params(), ["tied/layers/0/embedding", pipe.places["layers/1/up/kernel"].stack]
    _, grads = pipe.value_and_grad(params, TOKENS, TARGETS)
    _, rest = pipe.value_and_grad(params, TOKENS, TARGETS, frozen=frozen)
    chex.assert_trees_all_close(rest, grads | {stack: jnp.zeros_like(grads[stack]) for stack in frozen}, atol=1e-7)


def test_replicas_are_summed_in_float32():
    scale = pipeline.Shared(nnx.Param(jnp.ones(2)), lambda scale, x: scale * x)
    mesh = make_mesh(stage=1, data=2)
    pipe = pipeline.Pipeline([scale], lambda y, _: y.sum(), mesh, microbatches=1, shard_weights="layer")
    params, x = optax.tree.cast((pipe.params(), jnp.array([[512.0, 0], [1, 0]])), jnp.bfloat16)
    (grad,) = pipe.value_and_grad(params, x, None)[1].values()
    assert grad[0, 0, 0] == 256.5  # bfloat16 has no number between 256 and 258.


def test_working_memory_does_not_grow_by_whole_layers():
    def temporary_layers(shard_weights):
        layers = [nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(32)]
        mesh = make_mesh(stage=1, data=8)
        pipe = pipeline.Pipeline(layers, mean_square, mesh, microbatches=2, shard_weights=shard_weights)
        step = jax.jit(pipe.value_and_grad).lower(pipe.abstract_stacks()[0], np.ones((16, 256), "f"), None)
        return step.compile().memory_analysis().temp_size_in_bytes / (4 * 256 * 256)

    assert temporary_layers("layer") < 16 < 64 <= temporary_layers(True)


def test_another_word_is_refused(no_type_checks):
    with pytest.raises(ValueError, match="False, True or 'layer', but is 'layers'"):
        pipeline.Pipeline([jnp.sin], mean_square, make_mesh(stage=1), microbatches=1, shard_weights="layers")
