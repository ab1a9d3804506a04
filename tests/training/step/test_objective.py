"""A training step's loss terms and bias update against NumPy, since no recorded case has them."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy_glm5 import NumpyGlm5
from runs import saved_with_noise
from steps import step_of

from jaxmuon.models import load_pretrained
from jaxmuon.models.hf.config_json import write_config
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.config.files import load_config

TOKENS = np.random.default_rng(0).integers(256, size=(8, 13), dtype=np.int32)


def test_the_numpy_model_matches_transformers(data_dir):
    folder = data_dir / "glm5" / "sparse"
    expected, reference = dict(np.load(folder / "expected.npz")), NumpyGlm5(folder)
    losses = [reference.terms(row)[0]["lm_loss"] for row in expected["input_ids"]]
    assert np.mean(losses) == pytest.approx(expected["loss"], abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["loss.mtp_depths=3", "model.tie_word_embeddings=true mesh.tensor=2 loss.dense_attention=true"]
)
def test_loss_terms_and_expert_biases(variant, tmp_path):
    overrides = "mesh.stage=2 mesh.data=2 batch.size=8 batch.microbatches=2 model.index_topk=5 model.index_n_heads=16"
    weights = "loss.mtp_weight=0.3 loss.balance_weight=0.05 loss.indexer_weight=0.7 optimizer.name=adamw"
    config = load_config("glm5-tiny", f"{overrides} {weights} {variant} data.seq_len=12".split())
    model = saved_with_noise(config, tmp_path)
    reference = NumpyGlm5(tmp_path, config.loss.mtp_depths, index_topk=12 if config.loss.dense_attention else 5)
    terms, loads = zip(*map(reference.terms, TOKENS), strict=True)
    expected = {name: np.mean([row[name] for row in terms]) for name in terms[0]}
    expected["loss"] = expected["lm_loss"] + 0.3 * expected["mtp_loss"]
    expected["loss"] += 0.05 * expected["balance_loss"] + 0.7 * expected["indexer_loss"]

    train_step = step_of(config)
    state = train_step.start(*map(train_step.pipe.stack, nnx.state(model, nnx.Param, ...)))
    assert train_step.evaluate(state, TOKENS)["loss"] == pytest.approx(expected["lm_loss"], rel=1e-5)
    state, metrics = train_step.step(state, TOKENS)
    assert {name: float(metrics[name]) for name in expected} == pytest.approx(expected, rel=1e-5)

    before, after = leaves_by_path(nnx.state(model)), leaves_by_path(train_step.pipe.unstack(state.model_state))
    assert len(after) == 4
    for n, path in enumerate(after, start=1):
        load = sum(row[n] for row in loads)
        np.testing.assert_allclose(after[path], before[path] + 0.005 * np.sign(load.mean() - load), atol=1e-7)


@pytest.mark.slow
def test_drafting_from_the_state_after_the_norm_across_stages(tmp_path):
    sizes = "model.num_hidden_layers=1 mesh.stage=3 batch.size=2 batch.microbatches=2 data.seq_len=12"
    loss = "loss.mtp_input=after_norm loss.mtp_depths=2 loss.balance_weight=0 loss.indexer_weight=0"
    config = load_config("glm5-tiny", f"{sizes} {loss}".split())
    model, train_step = saved_with_noise(config, tmp_path), step_of(config)
    state = train_step.start(*map(train_step.pipe.stack, nnx.state(model, nnx.Param, ...)))
    step = jax.jit(lambda state: train_step.pipe.value_and_grad(**train_step.pipeline_arguments(state, TOKENS[:2])))
    (got, _), grads = step(state)
    grads = leaves_by_path(train_step.pipe.unstack(grads))

    def expected(name="norm", change=0.0):
        reference = NumpyGlm5(tmp_path, depths=2, mtp_input="after_norm")
        reference.w[name] += change
        return np.mean([terms["lm_loss"] + 0.3 * terms["mtp_loss"] for terms, _ in map(reference.terms, TOKENS[:2])])

    assert got == pytest.approx(expected(), rel=1e-6)
    # Both final norms now feed the next depth as well as the head, and the embedding lies before them all.
    names = {"norm/scale": "norm", "mtp/norm/scale": "layers.1.shared_head.norm", "embed/embedding": "embed_tokens"}
    for path, name in names.items():
        direction = np.float64(grads[path]) / np.linalg.norm(grads[path])
        direction += np.random.default_rng(0).normal(0, direction.size**-0.5, direction.shape)
        slope = (expected(name, 1e-6 * direction) - expected(name, -1e-6 * direction)) / 2e-6
        assert np.sum(grads[path] * direction) == pytest.approx(slope, rel=1e-4), path


def test_a_pretrained_draft_layer_is_fed_as_it_was_trained(data_dir, tmp_path):
    def exported_after(*overrides):
        config = load_config("glm5-tiny", overrides)
        model = config.model.as_trained(2**18, config.loss)
        write_config(model, "float32", tmp_path / "config.json")
        index = {"weight_map": {"model.layers.4.eh_proj.weight": "absent"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        return load_config("glm5-tiny", [f"model.pretrained={tmp_path}"])

    assert exported_after().loss.mtp_input == "before_norm"
    tuning = exported_after("loss.mtp_input=after_norm")
    assert "mtp_input" not in (tmp_path / "config.json").read_text()  # As in a released model.
    assert (tuning.loss.mtp_input, tuning.model.max_position_embeddings) == ("after_norm", 2**18)


def test_a_router_that_is_held_keeps_its_biases():
    held = "optimizer.frozen.layers/1/*=true", "optimizer.lr_ratio.layers/2/*/router/*=0"
    config = load_config("glm5-tiny", [*held, "mesh.stage=1"])
    train_step = step_of(config)
    biases = {stack: np.zeros(x.shape, x.dtype) for stack, x in train_step.abstract_state.model_state.items()}
    stats = {f"{block}/expert_load": np.arange(8) for block in ("layers/1", "layers/2", "layers/3", "mtp/block")}
    after = leaves_by_path(jax.jit(lambda x: train_step.pipe.unstack(train_step._after_step(x, stats)))(biases))
    assert [path for path, bias in after.items() if bias.any()] == [
        "layers/3/mlp/router/bias",
        "mtp/block/mlp/router/bias",
    ]


@pytest.mark.slow
def test_frozen_weights_keep_their_bits_and_stay_out_of_the_norm():
    frozen = 'optimizer.frozen={"layers/1/*": true, "*/indexer/*": false, "*": true}'
    config = load_config(
        "glm5-tiny", [frozen, "batch.size=8", "data.seq_len=12", "optimizer.name=adamw", "optimizer.clip_norm=null"]
    )
    train_step = step_of(config)
    before = leaves_by_path(train_step.pipe.unstack(train_step.init().params))
    state, metrics = train_step.step(train_step.init(), TOKENS)
    for path, after in leaves_by_path(train_step.pipe.unstack(state.params)).items():
        assert np.any(after != before[path]) == ("/indexer/" in path and "layers/1/" not in path), path
    moments = leaves_by_path(state.optimizer["muon"].mu)
    assert all("/indexer/" in stack for stack in moments)
    tenths = [mu for path, mu in leaves_by_path(train_step.pipe.unstack(moments)).items() if "layers/1/" not in path]
    assert metrics["grad_norm"] == pytest.approx(10 * float(optax.tree.norm(tenths)), rel=1e-5)


def test_the_indexer_loss_trains_the_indexer_and_nothing_else(data_dir):
    block = load_pretrained(data_dir / "glm5" / "sparse").layers[1]
    x = np.random.default_rng(0).normal(size=(2, 12, 48)).astype(np.float32)
    grads, input_grad = nnx.jit(nnx.grad(lambda block, x: block(x)[1], argnums=(0, 1)))(block, x)
    assert not input_grad.any()
    for path, grad in leaves_by_path(grads).items():
        assert grad.any() == ("/indexer/" in path), path
