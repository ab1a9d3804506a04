"""Small inputs on which training loops go silently wrong."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from runs import saved_weights, train
from steps import step_of

import pipeline
from jaxmuon.training.config.files import load_config
from jaxmuon.training.step.train_step import TrainStep

TOKENS = np.random.default_rng(0).integers(255, size=(4, 9), dtype=np.int32)
SMALL = "model.num_hidden_layers=2 model.first_k_dense_replace=0 model.index_topk=4 data.seq_len=8 batch.size=4"


@functools.cache
def glm5(layout="mesh.stage=3 batch.microbatches=4"):
    """By default with recomputation, idle ticks and padding slots."""
    config = load_config("glm5-tiny", f"{SMALL} optimizer.name=adamw loss.balance_weight=0.1 {layout}".split())
    return step_of(config)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([[4, -1, -1], [0, 0, 0]], 1), ([[-1, -1, -1], [3, 3, -1]], 3), ([[-1] * 3] * 2, 0)],
    ids=["not a mean of means", "an empty microbatch", "an empty batch"],
)
def test_the_loss_is_a_mean_over_counted_targets(losses, expected):
    layer = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    mesh, x = Mesh(jax.devices()[:1], ("stage",)), np.float32(losses)[..., None]
    pipe = pipeline.Pipeline([layer], lambda y, mask: jnp.sum(y * mask), mesh, microbatches=2, count_fn=jnp.sum)
    (loss, _), grads = pipe.value_and_grad(pipe.params(), x, x >= 0)
    assert [loss, *(grad.item() for grad in grads.values())] == pytest.approx([expected] * 2)


@pytest.mark.slow
def test_one_infinite_gradient_skips_the_whole_step(monkeypatch):
    train_step = TrainStep(glm5().spec, glm5().layout, glm5().mesh)
    value_and_grad = train_step.pipe.value_and_grad

    def poisoned(**arguments):
        result, grads = value_and_grad(**arguments)
        tokens, _ = arguments["inputs"]
        spike = jnp.where(tokens[0, 0] == 255, jnp.inf, 0)
        return result, grads | {"tied/embed/embedding": grads["tied/embed/embedding"].at[0, 0].add(spike)}

    monkeypatch.setattr(train_step.pipe, "value_and_grad", poisoned)
    clean, skipping = (train_step.step(train_step.init(), TOKENS)[0] for _ in range(2))
    skipping, metrics = train_step.step(skipping, np.full_like(TOKENS, 255))
    assert (metrics["skipped"], np.isfinite(metrics["loss"])) == (True, True)
    chex.assert_trees_all_equal(skipping, clean)
    chex.assert_trees_all_equal(train_step.step(skipping, TOKENS), train_step.step(clean, TOKENS))


@pytest.mark.slow
def test_unfrozen_weights_start_as_under_a_fresh_optimizer(tmp_path, capsys):
    settings = "mesh.stage=1 data.held_out=0 optimizer.name=adamw optimizer.weight_decay=0 optimizer.adam_eps=1e-20"
    settings += " optimizer.schedule=constant"
    train(tmp_path, *settings.split(), "steps=4", 'optimizer.frozen={"head/*": true, "layers/1/*": true}')
    rate = train(tmp_path, *settings.split(), "steps=5")[-1]["learning_rate"]
    assert "Changed  optimizer.frozen.head/* from True to unset" in capsys.readouterr().out
    early, before, after = (saved_weights(tmp_path, step) for step in (2, 4, 5))
    for path in before:
        was_frozen = path.startswith(("head", "layers/1/"))
        assert np.array_equal(early[path], before[path]) == was_frozen, path
        # Only in its first step does Adam move every entry by just the rate.
        assert np.allclose(np.abs(after[path] - before[path]), rate, rtol=1e-3) == was_frozen, path
