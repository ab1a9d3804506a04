"""Every family trains over all four mesh axes to transformers' loss and gradient, and a batch's weights count."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from runs import DATA
from steps import step_of

from jaxmuon.models import Batch, load_pretrained
from jaxmuon.models.hf import PretrainedWeights
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.training.checkpoint.pretrained import pretrained_stacks
from jaxmuon.training.config.files import load_config

NEXT_TOKEN_ONLY = "loss.indexer_weight=0 loss.balance_weight=0 loss.mtp_weight=0"
EVERY_AXIS = "mesh.stage=2 mesh.data=2 mesh.tensor=2 mesh.expert=4 batch.microbatches=2"
CONTEXT = "mesh.stage=2 mesh.context=2 mesh.tensor=2 mesh.expert=4 batch.microbatches=2"
SLOW = ["moonlight", "kimi_k2", "glm4_moe", "qwen3_moe", "qwen2", "mistral"]


def started(folder, overrides):
    config = load_config("glm5-tiny", [f"model.pretrained={folder}", "batch.size=4", *overrides.split()])
    train_step = step_of(config)
    return train_step, train_step.start(
        *pretrained_stacks(train_step.pipe, PretrainedWeights(str(folder), config.model))
    )


@pytest.mark.parametrize("case", ["glm5_2", *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)])
def test_every_axis_gives_the_loss_and_gradient_of_transformers(case):
    folder = DATA / "families" / case
    expected = dict(np.load(folder / "expected.npz"))
    # With a chunk for each layer, every shared selection crosses from one stage to the next.
    chunks = "pipeline.chunks_per_stage=2" if case == "glm5_2" else ""
    layout = EVERY_AXIS if case in ("kimi_k2", "qwen2") else CONTEXT
    train_step, state = started(folder, f"{layout} {NEXT_TOKEN_ONLY} {chunks} data.seq_len=12")
    assert case != "glm5_2" or {"layers/2", "layers/4"} & {chunk[0] for chunk in train_step.model.chunks}
    tokens = expected["input_ids"][train_step.own_rows()]
    has_target = np.broadcast_to(np.float32(np.arange(12) < 11), tokens.shape)
    _, metrics = train_step.step(state, Batch(*map(jnp.asarray, (tokens, np.roll(tokens, -1, axis=1), has_target))))
    norm = np.sqrt(sum(np.sum(np.float64(expected[name]) ** 2) for name in expected if name.startswith("grad/")))
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((float(expected["loss"]), norm), rel=2e-5)


def test_packed_documents_with_uneven_weights_give_the_weighted_mean_of_each_alone():
    folder, rng = DATA / "families" / "qwen2", np.random.default_rng(0)
    tokens, targets = rng.integers(64, size=(2, 4, 12))
    weights = np.float32(rng.random((4, 12)) * [[0], [5], [1], [0.1]])
    positions = np.tile(np.r_[:6, :6], (4, 1))
    logits = nnx.jit(lambda model: model(tokens.reshape(8, 6)))(load_pretrained(folder)).reshape(4, 12, -1)
    expected = np.average(optax.softmax_cross_entropy_with_integer_labels(logits, targets), weights=weights)

    train_step, state = started(folder, "mesh.stage=2 mesh.data=2 batch.microbatches=2 data.seq_len=12")
    documents = Documents(jnp.asarray(positions), jnp.cumsum(positions == 0, axis=1))
    batch = Batch(*map(jnp.asarray, (tokens, targets, weights)), documents)
    assert train_step.evaluate(state, batch)["loss"] == pytest.approx(expected, rel=1e-5)
    assert train_step.evaluate(state, batch._replace(weights=jnp.zeros((4, 12))))["loss"] == 0


def test_a_deeper_target_counts_only_within_its_document():
    config = load_config("glm5-tiny", ["loss.mtp_depths=2"])
    tokens, segments = jnp.zeros((1, 5), int), jnp.array([[0, 0, 0, 1, 1]])
    batch = Batch(tokens, tokens, jnp.array([[1.0, 0, 2, 1, 1]]), Documents(tokens, segments))
    (weights,) = jax.device_get(config.model.pipeline_batch(batch, config.loss).weights)
    np.testing.assert_allclose(
        weights / 5, [[0.2, 0, 0.4, 0.2, 0.2], [0, 2 / 3, 0, 1 / 3, 0], [1, 0, 0, 0, 0]], rtol=1e-6
    )
