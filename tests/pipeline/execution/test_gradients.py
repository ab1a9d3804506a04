"""The pipeline against the same layers run in sequence on one device."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from toy_models import (
    TARGETS,
    TOKENS,
    WIDTH,
    Block,
    assert_matches,
    cross_entropy,
    language_model,
    language_model_reference,
    make_mesh,
    mean_square,
    sequential,
)

import pipeline

POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"stage": 1}, {"microbatches": 1}),
        ({"stage": 2, "data": 2, "axis_type": AxisType.Explicit}, {"microbatches": 6}),
        ({"stage": 3}, {"microbatches": 4, "chunks_per_stage": 2, "policy": POLICIES.dots_saveable}),
        ({"stage": 4, "data": 2}, {"microbatches": 3, "schedule": "gpipe", "layout": "balanced"}),
        ({"stage": 2}, {"microbatches": 3, "schedule": "gpipe", "chunks_per_stage": 3, "layout": [0, 5, 0, 1, 6, 0]}),
    ],
    ids=["one stage", "explicit", "interleaved", "gpipe", "empty chunks"],
)
def test_loss_and_gradients_equal_the_sequential_model(axes, options):
    pipe = pipeline.Pipeline(language_model(), cross_entropy, make_mesh(**axes), **options)
    params = pipe.params()
    (loss, _), grads = jax.jit(pipe.value_and_grad)(params, TOKENS, TARGETS)
    assert_matches(pipe, loss, grads, language_model_reference())
    np.testing.assert_allclose(pipe.evaluate(params, TOKENS, TARGETS)[0], loss, rtol=1e-6)
    for stack, grad in grads.items():
        assert grad.sharding.is_equivalent_to(pipe.shardings[stack], grad.ndim)


@pytest.mark.parametrize(
    "policy", [None, POLICIES.dots_saveable, POLICIES.everything_saveable], ids=["none", "dots", "all"]
)
def test_one_unrolled_stage_has_no_loop_but_that_over_microbatches(policy, as_on_an_accelerator):
    mesh = make_mesh(stage=1, data=2)
    pipe = pipeline.Pipeline(language_model(), cross_entropy, mesh, microbatches=3, policy=policy, shard_weights=True)
    params = pipe.params()
    step = jax.jit(pipe.value_and_grad).lower(params, TOKENS, TARGETS)
    assert step.as_text().count("stablehlo.while") == 1
    (loss, _), grads = step.compile()(params, TOKENS, TARGETS)
    assert_matches(pipe, loss, grads, language_model_reference())
    np.testing.assert_allclose(pipe.evaluate(params, TOKENS, TARGETS)[0], loss, rtol=1e-6)


@functools.cache
def short_model_and_reference():
    embed, _, *blocks = language_model()[:6]
    layers = [embed, *blocks, pipeline.Shared(embed, nnx.Embed.attend)]
    return layers, sequential(layers, cross_entropy, TOKENS, TARGETS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "chunks", "stages", "data"),
    list(itertools.product(["1f1b", "gpipe"], [1, 2], [1, 2, 3, 4], [{}, {"data": 2}])),
    ids=str,
)
def test_every_schedule_on_every_mesh(schedule, chunks, stages, data):
    axis_type = [AxisType.Auto, AxisType.Explicit][(chunks + stages + len(data)) % 2]  # Each meets every pair of those.
    layers, expected = short_model_and_reference()
    mesh = make_mesh(axis_type, stage=stages, **data)
    pipe = pipeline.Pipeline(layers, cross_entropy, mesh, microbatches=3, schedule=schedule, chunks_per_stage=chunks)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), TOKENS, TARGETS)
    assert_matches(pipe, loss, grads, expected)


def test_a_policy_trades_recomputation_for_memory_and_stores_no_weights():
    def work_and_memory(policy, rows):
        layers = [nnx.Sequential(nnx.Linear(256, 256, rngs=nnx.Rngs(0)), jnp.tanh) for _ in range(4)]
        pipe = pipeline.Pipeline(
            [jnp.sin, *layers, jnp.sin], mean_square, make_mesh(stage=2), microbatches=8, policy=policy
        )
        compiled = jax.jit(pipe.value_and_grad).lower(pipe.params(), np.ones((8, rows, 256), "f"), None).compile()
        return compiled.as_text().count(" dot("), compiled.memory_analysis().temp_size_in_bytes

    (products, memory), (fewer_products, more_memory) = (
        work_and_memory(p, 2) for p in (None, POLICIES.everything_saveable)
    )
    assert (products, fewer_products) == (4, 3)
    assert memory < more_memory < memory + 2 * 4 * 256 * 256


def test_linen_modules_run_through_the_bridge():
    class Mlp(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x + linen.Dense(WIDTH)(jnp.tanh(linen.LayerNorm()(linen.Dense(5)(x))))

    x = np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32)
    first, second, third = (nnx.bridge.ToNNX(Mlp(), rngs=nnx.Rngs(seed)).lazy_init(x) for seed in range(3))
    layers = [first, second, third, first]
    pipe = pipeline.Pipeline(layers, mean_square, make_mesh(stage=2), microbatches=2)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, None)
    assert_matches(pipe, loss, grads, sequential(layers, mean_square, x, None))
    assert pipe.places["layers/1/Dense_0/kernel"].stack == pipe.places["layers/2/Dense_0/kernel"].stack


def test_linen_modules_may_annotate_their_partitioning():
    x = np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32)
    boxes, normal = (linen.with_partitioning, linen.with_logical_partitioning), linen.initializers.lecun_normal()
    modules = [linen.Dense(WIDTH, kernel_init=box(normal, (None, "tensor"))) for box in boxes]
    with nnx.use_eager_sharding(False):
        layers = [nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(x) for module in modules]
    pipe = pipeline.Pipeline(layers, mean_square, make_mesh(stage=2, tensor=2), microbatches=2, batch_axes="tensor")
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, None)
    assert_matches(pipe, loss, grads, sequential(layers, mean_square, x, None))


def test_linen_dropout_needs_a_key_and_follows_it():
    x = np.ones((2, 64), np.float32)
    dropout = nnx.bridge.ToNNX(linen.Dropout(0.5, deterministic=False), rngs=nnx.Rngs(0, dropout=1)).lazy_init(x)
    pipe = pipeline.Pipeline([dropout], lambda y, _: y[0] @ jnp.arange(64.0), make_mesh(stage=1), microbatches=2)
    first, again, other = (pipe.evaluate({}, x, None, key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert first == again != other
    with pytest.raises(ValueError, match="Layer layers/0 draws random numbers"):
        pipe.evaluate({}, x, None)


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


@pytest.mark.parametrize("policy", [None, POLICIES.everything_saveable], ids=["recomputed", "saved"])
def test_sharded_weights_give_whole_gradients(policy):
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
    pipe = pipeline.Pipeline(
        named, mean_square, make_mesh(stage=2, data=2, tensor=2), microbatches=2, specs=specs, policy=policy
    )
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


def test_weights_cut_among_replicas_and_frozen_stacks():
    layers, expected = short_model_and_reference()
    pipe = pipeline.Pipeline(layers, cross_entropy, make_mesh(stage=2, data=2), microbatches=2, shard_weights=True)
    params, tied = pipe.params(), "tied/layers/0/embedding"
    assert params[tied].addressable_shards[0].data.shape == (11, WIDTH // 2)
    (loss, _), grads = pipe.value_and_grad(params, TOKENS, TARGETS)
    assert_matches(pipe, loss, grads, expected)
    _, rest = pipe.value_and_grad(params, TOKENS, TARGETS, frozen=[tied])
    chex.assert_trees_all_close(rest, grads | {tied: jnp.zeros_like(grads[tied])}, atol=1e-7)
    sizes = [pipe.working_bytes(params, TOKENS, TARGETS, frozen=frozen).gradients for frozen in ([], [tied])]
    assert sizes[0] - sizes[1] == params[tied].nbytes


@pytest.mark.parametrize("stages", [1, 2])
def test_state_is_read_and_statistics_count_each_row_once(stages, as_on_an_accelerator):
    layers = [Gain(1, i) for i in (1, 2, 3)]
    layers[0].rows = nnx.Intermediate((5,))  # As an earlier call leaves it.
    pipe = pipeline.Pipeline(layers, mean_square, make_mesh(stage=stages, data=2), microbatches=3)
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


@pytest.mark.parametrize("policy", [None, POLICIES.everything_saveable], ids=["recomputed", "saved"])
@pytest.mark.parametrize("stages", [1, 3])
def test_dropout_repeats_its_mask_when_recomputed_and_nowhere_else(policy, stages, as_on_an_accelerator):
    rngs = nnx.Rngs(0)
    scale = pipeline.Shared(nnx.Param(jnp.ones(4096)), lambda scale, x: scale * x)
    layers = [scale, nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
    pipe = pipeline.Pipeline(
        layers, lambda y, _: y.sum(), make_mesh(stage=stages, data=2), microbatches=2, policy=policy
    )
    x = np.ones((4, 4096), np.float32)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, None, key=jax.random.key(0))
    (survivors,) = jax.tree.leaves(pipe.unstack(grads))
    assert survivors.sum() == loss
    # Four rows through two layers, with eight independent masks.
    assert np.mean(survivors == 0) == pytest.approx(0.75**4, abs=0.03)
    _, other = pipe.value_and_grad(pipe.params(), x, None, key=jax.random.key(1))
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(grads, other)


@pytest.mark.parametrize("policy", [None, POLICIES.everything_saveable], ids=["looped", "unrolled"])
def test_half_precision_gradients_accumulate_in_float32(policy):
    pipe = pipeline.Pipeline([Gain()], lambda y, _: y.sum(), make_mesh(stage=1), microbatches=1024, policy=policy)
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


def test_the_compiled_program_does_not_grow_with_the_number_of_like_layers():
    def lines(count):
        pipe = pipeline.Pipeline(
            [Block(nnx.Rngs(0)) for _ in range(count)], mean_square, make_mesh(stage=2), microbatches=4
        )
        return jax.jit(pipe.value_and_grad).lower(pipe.params(), np.ones((4, WIDTH), "f"), None).as_text().count("\n")

    assert lines(64) == lines(8)
