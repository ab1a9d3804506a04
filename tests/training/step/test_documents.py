"""Packed documents give the loss and the gradient of the same documents run alone, on any mesh."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from runs import saved_with_noise
from steps import step_of

from jaxmuon.data.sampling.packed import pack, stack
from jaxmuon.models.hf import PretrainedWeights
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.checkpoint.pretrained import pretrained_stacks
from jaxmuon.training.config.files import load_config

SEQ_LEN, MTP, BALANCE, INDEXER = 16, 0.3, 0.05, 0.7
COMMON = (
    f"data.mask_documents=true data.seq_len={SEQ_LEN} batch.size=4 model.num_hidden_layers=2 "
    f"loss.mtp_weight={MTP} loss.balance_weight={BALANCE} loss.indexer_weight={INDEXER}"
)
MODELS = {
    "llama": "model.model_type=llama model.num_key_value_heads=2",
    "glm5": "model.index_topk=4 model.index_n_heads=16 loss.mtp_depths=2",
    "glm5, gathered": "model.index_topk=2 model.index_n_heads=16",
}
SHARED = "mesh.context=2 mesh.tensor=2 batch.microbatches=2"
# Rows of documents, each as its length and how many of its last tokens are trained. The first two rows, which are a
# replica's whole share, have no trained token. Others have padding, and a document that crosses a tensor shard.
ROWS = [[], [(8, 0)], [(4, 3), (8, 7), (4, 1), (4, 2)], [(4, 2), (8, 1)]]


def documents():
    rng = np.random.default_rng(0)
    return [[(rng.integers(256, size=n), np.arange(n) >= n - trained) for n, trained in row] for row in ROWS]


def sums_alone(model, depths, ids, is_trained):
    """The sums of each depth's losses and of the layers' own, for documents of one length, a row each."""
    tokens, layer_losses, token_losses = ids[:, :-1], [], []

    def run(block, hidden):
        hidden, indexer_loss, routing, _ = block(hidden)
        layer_losses.append(0 if indexer_loss is None else INDEXER * indexer_loss)
        layer_losses.append(0 if routing is None else BALANCE * routing.balance_loss)
        return hidden

    def score(normed, depth):
        logits = (normed @ model.head.kernel[...])[:, : tokens.shape[1] - depth]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1 + depth :])
        token_losses.append(jnp.sum(losses * is_trained[:, 1 + depth :]))

    hidden = functools.reduce(lambda x, block: run(block, x), model.layers, model.embed(tokens))
    score(model.norm(hidden), 0)
    for depth in range(1, depths + 1):
        ahead = model.embed(jnp.pad(tokens[:, depth:], [(0, 0), (0, depth)]))
        hidden = run(model.mtp.block, model.mtp.projection(ahead, hidden))
        score(model.mtp.norm(hidden), depth)
    return jnp.stack(token_losses), sum(layer_losses) * tokens.size


@functools.cache
def alone(name):
    """The folder of a model, and its loss and gradients with no document ever beside another."""
    config, folder = load_config("glm5-tiny", f"{COMMON} {MODELS[name]}".split()), tempfile.TemporaryDirectory()
    model, all_documents = saved_with_noise(config, folder.name), [x for row in documents() for x in row]
    depths = config.loss.mtp_depths if model.mtp else 0
    by_length = [[*map(np.stack, zip(*(x for x in all_documents if len(x[0]) == n), strict=True))] for n in (4, 8)]
    targets = np.array([sum(trained[1 + depth :].sum() for _, trained in all_documents) for depth in range(depths + 1)])

    def loss(model):
        token_sums, layer_sums = zip(*(sums_alone(model, depths, *group) for group in by_length), strict=True)
        lm_loss, *deeper = sum(token_sums) / targets
        real_tokens = sum(len(ids) - 1 for ids, _ in all_documents)
        return lm_loss + MTP * sum(deeper) / max(depths, 1) + sum(layer_sums) / real_tokens

    value, grads = nnx.jit(nnx.value_and_grad(loss))(model)
    return folder, float(value), leaves_by_path(grads)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", f"{SHARED} mesh.stage=1 mesh.data=2"),
        pytest.param("glm5", f"{SHARED} mesh.stage=2 mesh.expert=4 pipeline.recompute=partial", marks=pytest.mark.slow),
        pytest.param("glm5, gathered", "mesh.stage=1 mesh.context=4 batch.microbatches=1", marks=pytest.mark.slow),
    ],
)
def test_packed_documents_give_the_loss_and_gradients_of_each_alone(name, layout):
    folder, expected_loss, expected_grads = alone(name)
    config = load_config("glm5-tiny", f"{COMMON} {MODELS[name]} {layout}".split())
    train_step = step_of(config, devices_per_host=2)
    state = train_step.start(*pretrained_stacks(train_step.pipe, PretrainedWeights(folder.name, config.model)))

    @jax.jit
    def loss_and_grads(state, batch):
        with train_step.tracing():
            (loss, stats), grads = train_step.pipe.value_and_grad(**train_step.pipeline_arguments(state, batch))
        return loss, config.model.metrics(stats, 1), train_step.pipe.unstack(grads)

    own_rows = train_step.own_rows()
    packed = stack([pack(documents()[row], SEQ_LEN) for row in own_rows])
    loss, _, grads = loss_and_grads(state, train_step.shard_batch(packed))
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert leaves_by_path(grads).keys() == expected_grads.keys()
    for path, grad in leaves_by_path(grads).items():
        assert np.linalg.norm(grad - expected_grads[path]) <= 1e-5 * np.linalg.norm(expected_grads[path]), path

    untrained, only_padding = packed._replace(weights=0 * packed.weights), stack([pack([], SEQ_LEN)] * len(own_rows))
    for rows in (untrained, only_padding):
        _, metrics, _ = results = loss_and_grads(state, train_step.shard_batch(rows))
        assert metrics["lm_loss"] == 0
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
    folder.cleanup()
