"""Weights and an optimizer's state go to disk as stacks, and come back in any layout."""

import re
import shutil

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from toy_models import make_mesh, mean_square

import jaxmuon
import pipeline
from jaxmuon import testing


def make(mesh=None, width=4, **options):
    rngs = nnx.Rngs(0)
    tied = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
    layers = [tied, *(nnx.Linear(4, width, rngs=rngs) for _ in range(4)), tied]
    return pipeline.Pipeline(layers, mean_square, mesh or make_mesh(stage=2), microbatches=1, **options)


def muon(pipe):
    rules = pipe.stack_options(jaxmuon.resolve(jaxmuon.auto_rules(normuon=True), pipe.abstract_params()))
    return jaxmuon.muon(0.1, rules=rules, shardings=pipe.shardings)


def after_a_step(pipe, tx):
    params = pipe.params()
    _, state = jax.jit(tx.update)(jax.tree.map(lambda x: x * x + x, params), tx.init(params), params)
    return {"params": params, "optimizer": state}


def plain(pipe, tree):
    return jax.device_get(pipe.unstack(tree))


@pytest.mark.parametrize(
    "layout",
    [{}, {"chunks_per_stage": 2}, {"mesh": make_mesh(stage=3, data=2), "shard_weights": True}],
    ids=["the same", "interleaved", "another mesh"],
)
@pytest.mark.parametrize("optimizer", [muon, lambda _: optax.adafactor(0.1)], ids=["muon", "adafactor"])
def test_a_state_is_restored_into_any_layout_and_takes_its_next_step(layout, optimizer, tmp_path):
    first, second = make(), make(**layout)
    saved = after_a_step(first, optimizer(first))
    first.save(tmp_path / "saved", saved)
    tx, stacks = optimizer(second), second.abstract_stacks()[0]
    restored = second.restore(tmp_path / "saved", {"params": stacks, "optimizer": jax.eval_shape(tx.init, stacks)})
    chex.assert_trees_all_equal(plain(second, restored), plain(first, saved))
    assert {name: x.sharding for name, x in restored["params"].items()} == second.shardings
    jax.jit(tx.update)(restored["params"], restored["optimizer"], restored["params"])


def test_a_train_state_a_key_and_bare_weights(tmp_path):
    pipe, other = make(), make(chunks_per_stage=2)
    state = TrainState.create(apply_fn=None, params=pipe.params(), tx=optax.adam(0.1)).replace(step=7)
    pipe.save(tmp_path / "state", (state, jax.random.key(5)))
    fresh = TrainState.create(apply_fn=None, params=other.params(), tx=state.tx)
    restored, key = other.restore(tmp_path / "state", (fresh, jax.random.key(0)))
    assert (restored.step, jax.random.key_data(key).tolist()) == (7, [0, 5])
    pipe.save(tmp_path / "weights", pipe.params())
    chex.assert_trees_all_equal(other.restore(tmp_path / "weights", other.abstract_stacks()[0]), other.params())


def test_what_does_not_match_is_refused_and_a_whole_part_may_be_left_out(tmp_path):
    pipe, folder = make(), tmp_path / "saved"
    saved = after_a_step(pipe, muon(pipe))
    pipe.save(folder, saved)
    chex.assert_trees_all_equal(pipe.restore(folder, {"params": saved["params"]})["params"], saved["params"])
    with pytest.raises(ValueError, match="exists already"):
        pipe.save(folder, saved)
    with pytest.raises(ValueError, match=r"layers/1/bias in params is \(6,\), but \(4,\)"):
        make(width=6).restore(folder, {"params": make(width=6).params()})
    with pytest.raises(ValueError, match=r"optimizer/0/.* but absent"):
        pipe.restore(folder, after_a_step(pipe, optax.adam(0.1)))
    with pytest.raises(FileNotFoundError):
        pipe.restore(tmp_path / "other", saved)


def test_plain_orbax_resumes_in_the_same_layout(tmp_path):
    pipe = make()
    tx = optax.chain(muon(pipe), jaxmuon.scale_by_lr_ratio(0.5))
    fresh = {"params": pipe.params(), "optimizer": tx.init(pipe.params())}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", fresh)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", fresh)
    jax.jit(tx.update)(pipe.params(), restored["optimizer"], restored["params"])


def test_numbers_beside_the_stacks_keep_their_64_bits(tmp_path):
    pipe = make()
    numbers = {"tokens": 5_000_000_001, "seen": np.array([2**40, 1]), "best": 0.123456789012}
    pipe.save(tmp_path / "saved", {"params": pipe.params(), **numbers})
    restored = pipe.restore(tmp_path / "saved", {"tokens": 0, "seen": np.zeros(2, np.int64), "best": 0.0})
    np.testing.assert_equal(restored, numbers)


def test_stacks_of_the_same_shapes_from_another_layout_are_refused(tmp_path):
    pipe, interleaved = make(), make(chunks_per_stage=2, layout=[2, 1, 1, 2])
    assert [x.shape for x in pipe.params().values()] == [x.shape for x in interleaved.params().values()]
    x = np.ones((2, 4), np.float32)
    for taker, giver in (pipe, interleaved), (interleaved, pipe):
        with pytest.raises(ValueError, match="from another layout"):
            taker.evaluate(giver.params(), x, None)
        with pytest.raises(ValueError, match="from another layout"):
            taker.unstack(optax.adam(0.1).init(giver.params()))
        with pytest.raises(ValueError, match="from another layout"):
            taker.save(tmp_path / "saved", giver.params())


def test_stacks_that_the_last_release_stored_open_in_their_layout(data_dir, tmp_path):
    folder = shutil.copytree(data_dir / "stacks-v2", tmp_path / "stored")
    pipe = make(chunks_per_stage=2, layout=[2, 1, 1, 2])
    expected = after_a_step(pipe, muon(pipe))
    with pytest.raises(ValueError, match="same_layout=True"):
        pipe.restore(folder, expected)
    chex.assert_trees_all_close(pipe.restore(folder, expected, same_layout=True), expected, atol=1e-6)

    bare = {re.sub(r"_\w+/", "/", name): stack for name, stack in pipe.params().items()}
    with pytest.raises(ValueError, match=r"pipe\.adopt"):
        pipe.unstack(bare)
    chex.assert_trees_all_equal(pipe.adopt(bare), pipe.params())


@pytest.mark.parametrize(
    "options",
    [{}, {"rules": jaxmuon.Muon()}, {"rules": "adamw", "weight_decay_mask": lambda params: jax.tree.map(bool, params)}],
    ids=["automatic", "vectors as matrices", "a function"],
)
def test_options_that_would_misread_the_stacks_are_refused_with_advice(options):
    with pytest.raises(ValueError, match=r"pipe\.stack_options"):
        jaxmuon.muon(0.1, **options).init(make().params())


def test_muon_on_the_stacks_is_muon_on_the_layers_with_each_arguments_own_default():
    pipe = make(layout=[2, 4])
    options = {"rules": {"*/bias": "adamw"}, "lr_ratio": {"layers/1/*": 0.5}, "weight_decay": {"layers/2/*": 0.5}}
    stacked = {name: pipe.stack_options(jaxmuon.resolve(x, pipe.abstract_params())) for name, x in options.items()}
    params = plain(pipe, pipe.params())
    testing.assert_same_when_stacked(jaxmuon.muon(0.1, **options), params, jaxmuon.muon(0.1, **stacked), pipe.stack)
