"""Every layout trains the plain one-device model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxmuon.data.batches import shuffled_batches, split_samples
from jaxmuon.data.text import read_standard_library
from jaxmuon.models.glm5 import Glm5
from jaxmuon.training.config_files import load_config
from jaxmuon.training.mesh import build_mesh
from jaxmuon.training.step import Trainer

BATCHES = shuffled_batches(split_samples(read_standard_library(), 48, 0.05)[0], size=8, seed=0)
LAYOUTS = [
    "mesh.stage=1 batch.microbatches=1",
    "mesh.stage=2",
    pytest.param("mesh.stage=4", marks=pytest.mark.slow),
    "mesh.stage=2 mesh.data=2",
    pytest.param("mesh.stage=2 pipeline.chunks_per_stage=2 pipeline.schedule=gpipe", marks=pytest.mark.slow),
]


@functools.cache
def curve(overrides):
    config = load_config("glm5-tiny", ["batch.size=8", *overrides.split()])
    trainer = Trainer(config, build_mesh(config))
    state, steps = trainer.init(), []
    for step in range(6):
        state, metrics = trainer.step(state, BATCHES[step])
        steps.append(jax.device_get(metrics))
    return {name: np.array([metrics[name] for metrics in steps]) for name in ("loss", "grad_norm")}


def plain_loss(model, tokens):
    def cross_entropy(hidden, targets):
        return optax.softmax_cross_entropy_with_integer_labels(model.head.logits(hidden), targets).mean()

    def run(block, hidden, loss):
        hidden, indexer_loss, routing = block(hidden)
        return hidden, loss + indexer_loss + (1e-4 * routing.balance_loss if routing else 0)

    hidden, loss = model.embed(tokens[:, :-1]), 0
    for block in model.layers:
        hidden, loss = run(block, hidden, loss)
    loss += cross_entropy(model.norm(hidden), tokens[:, 1:])
    next_tokens = jnp.pad(tokens[:, 1:-1], [(0, 0), (0, 1)])
    hidden, loss = run(model.mtp.block, model.mtp.projection(model.embed(next_tokens), hidden), loss)
    return loss + 0.3 * cross_entropy(model.mtp.norm(hidden)[:, :-1], tokens[:, 2:])


@pytest.fixture(scope="module")
def plain():
    model = Glm5(load_config("glm5-tiny").model, nnx.Rngs(0))
    loss, grads = nnx.jit(nnx.value_and_grad(plain_loss))(model, BATCHES[0])
    norm = np.sqrt(sum(np.sum(np.float64(grad) ** 2) for grad in jax.tree.leaves(grads)))
    # So the comparison below would notice an embedding that counted twice.
    assert np.hypot(norm, np.linalg.norm(grads["embed"]["embedding"][...])) > 1.01 * norm
    return float(loss), norm


@pytest.mark.parametrize("layout", LAYOUTS)
def test_first_step_equals_the_plain_model_and_the_curves_agree(layout, plain):
    got = curve(layout)
    assert (got["loss"][0], got["grad_norm"][0]) == pytest.approx(plain, rel=1e-5)
    assert got["loss"][-1] < 0.95 * got["loss"][0]
    np.testing.assert_allclose(got["loss"], curve(LAYOUTS[0])["loss"], rtol=1e-4)
    np.testing.assert_allclose(got["grad_norm"], curve(LAYOUTS[0])["grad_norm"], rtol=1e-3)


@pytest.mark.slow
def test_bfloat16_follows_float32():
    half, full = curve("mesh.stage=2 dtype=bfloat16")["loss"], curve(LAYOUTS[0])["loss"]
    np.testing.assert_allclose(half, full, rtol=5e-3)
    assert np.any(np.abs(half - full) > 1e-5)
