"""The pipeline against the same layers run in sequence on one device."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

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


@functools.cache
def language_model():
    """Has a tie at both ends, a block used three times, alternating kinds, a change of width, and integers between."""
    rngs = nnx.Rngs(0)
    embed, repeated = nnx.Embed(VOCAB, WIDTH, rngs=rngs), Block(rngs)
    return [
        embed,
        *(Block(rngs), repeated, Block(rngs), Block(rngs), repeated),
        nnx.Sequential(nnx.Linear(WIDTH, 3, rngs=rngs), jnp.tanh),
        lambda x: [x, {"best": jnp.argmax(x, -1)}],
        pipeline.Shared(nnx.Linear(3, WIDTH, rngs=rngs), lambda linear, x: linear(x[0]) + x[1]["best"][..., None]),
        *(repeated, Block(rngs)),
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


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"stage": 1}, {"microbatches": 1}),
        ({"stage": 2, "data": 2, "axis_type": AxisType.Explicit}, {"microbatches": 6}),
        ({"stage": 3}, {"microbatches": 4, "chunks_per_stage": 2}),
        ({"stage": 4, "data": 2}, {"microbatches": 3, "schedule": "gpipe"}),
        ({"stage": 2}, {"microbatches": 3, "schedule": "gpipe", "chunks_per_stage": 3, "layout": [0, 5, 0, 1, 6, 0]}),
    ],
    ids=str,
)
def test_loss_and_gradients_equal_the_sequential_model(axes, options):
    pipe = pipeline.Pipeline(language_model(), cross_entropy, make_mesh(**axes), **options)
    params = pipe.params()
    (loss, _), grads = jax.jit(pipe.value_and_grad)(params, TOKENS, TARGETS)
    assert_matches(pipe, loss, grads, language_model_reference())
    np.testing.assert_allclose(pipe.evaluate(params, TOKENS, TARGETS)[0], loss, rtol=1e-6)
    for stack, grad in grads.items():
        assert grad.sharding.is_equivalent_to(pipe.shardings[stack], grad.ndim)


def test_layers_may_use_flax_transforms_and_scans():
    def call(block, x):
        return block(x)

    def running_sum(x):
        return jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros_like(x, shape=len(x)), x.T)[1].T

    rngs = nnx.Rngs(0)
    scanned = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
    layers = [
        pipeline.Shared(Block(rngs), nnx.remat(call)),
        pipeline.Shared(nnx.Dropout(0.5, deterministic=True, rngs=rngs), nnx.remat(call)),
        pipeline.Shared(Block(rngs), nnx.jit(call)),
        pipeline.Shared(scanned, nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)),
        running_sum,
    ]
    pipe, x = pipeline.Pipeline(layers, mean_square, make_mesh(stage=2), microbatches=2), np.eye(WIDTH, dtype="f")
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, None)
    assert_matches(pipe, loss, grads, sequential(layers, mean_square, x, None))


def test_sharded_weights_give_whole_gradients():
    def split_block(block, x):
        return x + jax.lax.psum(jnp.tanh(block.up(x)) @ block.down.kernel[...], "tensor") + block.down.bias[...]

    def gathered(linear, x):
        return x @ jax.lax.all_gather(linear.kernel[...], "data", tiled=True) + linear.bias[...]

    rngs = nnx.Rngs(1)
    blocks, linear = [Block(rngs) for _ in range(3)], nnx.Linear(WIDTH, 2, rngs=rngs)
    layers = [*(pipeline.Shared(block, split_block) for block in blocks), pipeline.Shared(linear, gathered)]
    specs = {
        "*/up/kernel": P(None, "tensor"),
        "*/up/bias": P("tensor"),
        "*/down/kernel": P("tensor"),
        "layers/3/kernel": P("data"),
    }
    named = {f"layers/{i}": layer for i, layer in enumerate(layers)}
    pipe = pipeline.Pipeline(named, mean_square, make_mesh(stage=2, data=2, tensor=2), microbatches=2, specs=specs)
    x = np.random.default_rng(1).normal(size=(8, WIDTH)).astype(np.float32)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, None)
    assert_matches(pipe, loss, grads, sequential([*blocks, linear], mean_square, x, None))
    assert grads["stack0/up/kernel"].addressable_shards[0].data.shape == (1, 2, WIDTH, 6)


class Gain(nnx.Module):
    def __init__(self, gain=1.0, offset=0.0):
        self.gain = nnx.Param(jnp.float32(gain))
        self.offset = nnx.Variable(jnp.float32(offset))

    def __call__(self, x):
        self.sow(nnx.Intermediate, "rows", len(x))
        self.sow(nnx.Intermediate, "total", x.sum())
        return self.gain * x + self.offset


def test_state_is_read_and_statistics_count_each_row_once():
    layers = [Gain(1, i) for i in (1, 2, 3)]
    layers[0].rows = nnx.Intermediate((5,))  # As an earlier call leaves it.
    pipe = pipeline.Pipeline(layers, mean_square, make_mesh(stage=2, data=2), microbatches=3)
    x, params, state = np.zeros(6, np.float32), pipe.params(), pipe.state()
    expected = {f"layers/{i}/rows": 6 for i in range(3)} | {f"layers/{i}/total": t for i, t in enumerate([0, 6, 18])}
    assert pipe.value_and_grad(params, x, None, state=state)[0] == (36, expected)
    assert pipe.evaluate(params, x, None, state=jax.tree.map(jnp.negative, state))[1]["layers/2/total"] == -18


def test_count_fn_weights_by_targets_not_by_microbatches():
    def masked_sum(y, mask):
        return jnp.sum(y * mask)

    pipe = pipeline.Pipeline([Gain(), Gain()], masked_sum, make_mesh(stage=2), microbatches=3, count_fn=jnp.sum)
    x = np.float32([[4, 9, 9], [0, 0, 0], [9, 9, 9]])
    mask = np.float32([[1, 0, 0], [1, 1, 1], [0, 0, 0]])
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, mask, state=pipe.state())
    assert (loss, grads["stack0/gain"].tolist()) == (1, [[1], [1]])
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, 0 * mask, state=pipe.state())
    assert (loss, grads["stack0/gain"].tolist()) == (0, [[0], [0]])


def test_dropout_repeats_its_mask_when_recomputed_and_nowhere_else():
    rngs = nnx.Rngs(0)
    scale = pipeline.Shared(nnx.Param(jnp.ones(4096)), lambda scale, x: scale * x)
    layers = [scale, nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
    pipe = pipeline.Pipeline(layers, lambda y, _: y.sum(), make_mesh(stage=3, data=2), microbatches=2)
    x = np.ones((4, 4096), np.float32)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, None, key=jax.random.key(0))
    (survivors,) = jax.tree.leaves(pipe.unstack(grads))
    assert survivors.sum() == loss
    # Four rows through two layers, with eight independent masks.
    assert np.mean(survivors == 0) == pytest.approx(0.75**4, abs=0.03)
    _, other = pipe.value_and_grad(pipe.params(), x, None, key=jax.random.key(1))
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(grads, other)


def test_half_precision_gradients_accumulate_in_float32():
    pipe = pipeline.Pipeline([Gain()], lambda y, _: y.sum(), make_mesh(stage=1), microbatches=1024)
    params, state = optax.tree.cast((pipe.params(), pipe.state()), jnp.bfloat16)
    _, grads = pipe.value_and_grad(params, jnp.ones(1024, jnp.bfloat16), None, state=state)
    assert grads["stack0/gain"].item() == 1  # A bfloat16 sum would stall at 0.25.


def test_1f1b_memory_does_not_grow_with_the_microbatch_count():
    def temporary_bytes(schedule, microbatches):
        layers = [Block(nnx.Rngs(0)) for _ in range(4)]
        pipe = pipeline.Pipeline(layers, mean_square, make_mesh(stage=2), microbatches=microbatches, schedule=schedule)
        x = jax.ShapeDtypeStruct((microbatches, 512, WIDTH), jnp.float32)
        return jax.jit(pipe.value_and_grad).lower(pipe.params(), x, None).compile().memory_analysis().temp_size_in_bytes

    few = temporary_bytes("1f1b", 16)
    assert temporary_bytes("1f1b", 64) <= 1.1 * few < temporary_bytes("gpipe", 64) / 2
