"""Muon inside optax's wrappers, Flax's training helpers and Orbax, each with a model that must learn."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

import jaxmuon

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(32, 4)))
Y = np.tanh(X @ np.float32(RNG.normal(size=(4, 4))))
SHAPES = {"hidden": {"kernel": (4, 16), "bias": (16,)}, "out": {"kernel": (16, 4)}}
PARAMS = {layer: {k: np.float32(RNG.normal(0, 0.3, s)) for k, s in own.items()} for layer, own in SHAPES.items()}
ONLY_HIDDEN = {"hidden": True, "out": False}
muon = functools.partial(jaxmuon.muon, scaling="rms")


def loss(params, x=X, y=Y):
    return jnp.mean(
        (jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"]) @ params["out"]["kernel"] - y) ** 2
    )


def make_step(tx):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, x=X, y=Y):
        updates, state = tx.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, params=PARAMS, batches=[(X, Y)] * 40):
    params, step = jax.tree.map(jnp.array, params), make_step(tx)
    state = tx.init(params)
    for batch in batches:
        donated, (params, state) = jax.tree.leaves(state), step(params, state, *batch)
    assert any(leaf.is_deleted() for leaf in donated)
    assert loss(params) < 0.2 * loss(PARAMS)
    return params, state


@functools.cache
def plain():
    return train(muon(0.05))[0]


def test_chain_and_schedule():
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 5, 40)
    inside, _ = train(optax.chain(jaxmuon.clip_by_global_norm(0.1), muon(schedule)))
    outside, _ = train(optax.chain(optax.clip_by_global_norm(0.1), muon(1), optax.scale_by_schedule(schedule)))
    chex.assert_trees_all_close(inside, outside, atol=1e-3)


@pytest.mark.parametrize(
    "ratios", [jaxmuon.by_path({"out/*": 0}), {"hidden": 1, "out": {"kernel": 0}}], ids=["globs", "tree"]
)
def test_partition_and_masked_with_options_written_for_the_whole_tree(ratios):
    expected, _ = train(muon(0.05, lr_ratio=ratios))
    partition = optax.partition({True: muon(0.05, lr_ratio=ratios), False: optax.set_to_zero()}, ONLY_HIDDEN)
    masked = optax.chain(
        optax.masked(muon(0.05, lr_ratio=ratios), ONLY_HIDDEN), optax.freeze({"hidden": False, "out": True})
    )
    for tx in (partition, masked):
        chex.assert_trees_all_close(train(tx)[0], expected, atol=1e-4)


def test_multi_steps_equals_the_whole_batch():
    halves = [(X[:16], Y[:16]), (X[16:], Y[16:])] * 40
    chex.assert_trees_all_close(train(optax.MultiSteps(muon(0.05), 2), batches=halves)[0], plain(), atol=1e-3)


def test_apply_if_finite_skips_a_bad_batch_whole():
    batches = [(X, Y)] * 20 + [(X, np.nan * Y)] + [(X, Y)] * 20
    chex.assert_trees_all_close(train(optax.apply_if_finite(muon(0.05), 3), batches=batches)[0], plain(), atol=1e-4)


@pytest.mark.parametrize("wrap", [lambda tx: tx, jaxmuon.master_weights], ids=["plain", "master"])
def test_bfloat16_under_apply_if_finite(wrap):
    params, _ = train(wrap(optax.apply_if_finite(muon(0.05), 3)), optax.tree.cast(PARAMS, jnp.bfloat16))
    chex.assert_type(jax.tree.leaves(params), jnp.bfloat16)


@pytest.mark.parametrize("ratio", [1.0, jaxmuon.by_path({"out/*": 1}), jaxmuon.Scheduled(lambda step: 1)], ids=type)
def test_inject_hyperparams(ratio):
    tx = optax.inject_hyperparams(jaxmuon.muon)(0.05, lr_ratio=ratio, rules=jaxmuon.auto_rules(), scaling="rms")
    params, state = train(tx)
    chex.assert_trees_all_close(params, plain(), atol=1e-3)
    state.hyperparams["learning_rate"] = jnp.float32(0)
    before = jax.tree.map(np.array, params)
    chex.assert_trees_all_equal(make_step(tx)(params, state)[0], before)


def test_an_orbax_round_trip_continues_exactly(tmp_path):
    tx = jaxmuon.master_weights(muon(0.05, rules=jaxmuon.by_path({"out/*": jaxmuon.Frozen()})))
    trained = train(tx, optax.tree.cast(PARAMS, jnp.bfloat16))
    ocp.save(tmp_path / "saved", trained)
    restored = ocp.load(tmp_path / "saved", (trained[0], tx.init(trained[0])))
    step = make_step(tx)
    chex.assert_trees_all_equal(step(*restored), step(*trained), strict=True)


def test_tree_map_params_finds_the_moments():
    tx = optax.chain(jaxmuon.clip_by_global_norm(1), muon(0.05, lr_ratio=jaxmuon.by_path({"out/*": 0.5})))
    _, state = optax.tree.map_params(tx, lambda _: "moment", tx.init(PARAMS))
    assert jax.tree.leaves(state) == [0] + ["moment"] * 4


TOKENS = RNG.integers(16, size=(8, 6))


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, (TOKENS + 1) % 16).mean()


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return x + nn.Dense(8, kernel_init=boxed)(x), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        scanned = nn.scan(
            LinenBlock,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
            metadata_params={nn.PARTITION_NAME: "layer"},
        )
        return nn.Dense(16, name="head")(scanned(name="blocks")(nn.Embed(16, 8)(tokens), None)[0])


def test_linen_train_state_with_scanned_and_boxed_parameters():
    model = LinenModel()
    params = jax.jit(model.init)(jax.random.key(0), TOKENS)["params"]
    tx = muon(0.05, lr_ratio=jaxmuon.by_path({"blocks/Dense_0/kernel": [0, 1, 1]}))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @jax.jit
    def step(state):
        value, grads = jax.value_and_grad(lambda params: cross_entropy(model.apply({"params": params}, TOKENS)))(
            state.params
        )
        return state.apply_gradients(grads=grads), value

    for _ in range(30):
        state, value = step(state)
    assert value < 0.1
    before, after = (nn.unbox(tree)["blocks"]["Dense_0"]["kernel"] for tree in (params, state.params))
    assert (before != after).any((1, 2)).tolist() == [False, True, True]
    assert nn.get_partition_spec(state).opt_state.mu["blocks"]["Dense_0"]["kernel"] == P("layer", None, "model")
    with_muon = [line.split() for line in jaxmuon.describe(params).splitlines()[:-1] if "Muon" in line]
    assert [row[0].split("/")[-2] for row in with_muon] == ["Dense_0", "key", "out", "query", "value"]
    assert {" ".join(row[-5:-2]) for row in with_muon} == {"3 of 8x8"}


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(16, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.copy = nnx.Param(self.embed.embedding[...].T)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return (x + self.attention(x)) @ self.copy


def test_nnx_optimizer_with_a_tie_and_a_frozen_leaf():
    model, ties = NnxModel(nnx.Rngs(0)), jaxmuon.Ties([["embed/embedding", jaxmuon.Transposed("copy")]])
    inner = muon(0.05, rules=jaxmuon.by_path({"attention/out/bias": jaxmuon.Frozen()}))
    tx = jaxmuon.master_weights(optax.chain(jaxmuon.clip_by_global_norm(1, ties), jaxmuon.tied(inner, ties)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda model: cross_entropy(model(TOKENS)))(model)
        optimizer.update(model, grads)
        return value

    assert [step(model, optimizer) for _ in range(60)][-1] < 0.5
    np.testing.assert_array_equal(model.copy[...], model.embed.embedding[...].T)
    assert not model.attention.out.bias[...].any()
