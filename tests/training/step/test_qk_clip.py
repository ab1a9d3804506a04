"""QK-Clip against its rule in float64, in every kind of attention, and over a run."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy_glm5 import NumpyGlm5
from runs import DATA, saved_with_noise
from steps import step_of

from jaxmuon.models import load_pretrained
from jaxmuon.models.weights import variables_by_path
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.config.files import load_config
from jaxmuon.training.step.qk_clip import sow_largest_logits

TOKENS = np.random.default_rng(0).integers(256, size=(8, 13), dtype=np.int32)


@pytest.mark.parametrize("case", ["moonlight", "glm4_moe", "qwen2", "qwen3", "no shared keys"])
def test_the_factors_shrink_each_heads_logits_by_its_gamma(case):
    if case == "no shared keys":
        config = load_config("glm5-tiny", ["model.model_type=llama", "model.num_hidden_layers=1"]).model
        attention = nnx.jit(lambda: config.build(nnx.Rngs(0)).layers[0].self_attn)()
    else:
        model = load_pretrained(DATA / "families" / case)
        config, attention = model.config, model.layers[0].self_attn
    sow_largest_logits(attention)
    x = np.random.default_rng(0).normal(size=(2, 7, config.hidden_size)).astype(np.float32)
    gamma = np.linspace(0.3, 1, config.num_attention_heads, dtype=np.float32)

    def largest_logits(attention):
        _, sown = nnx.capture(attention, nnx.Intermediate)(x)
        return jax.tree.leaves(sown)[0]

    @nnx.jit
    def before_and_after(attention):
        before = largest_logits(attention)
        for path, factors in attention.clip_factors(gamma).items():
            variables_by_path(attention)[path][...] *= factors
        return before, largest_logits(attention)

    before, after = before_and_after(attention)
    np.testing.assert_allclose(after / before, 0.3 if getattr(attention, "q_norm", None) else gamma, rtol=1e-4)


@pytest.mark.slow
def test_a_step_follows_the_rule_on_every_axis(tmp_path):
    mesh = "mesh.stage=2 mesh.data=2 mesh.tensor=2 batch.size=8 batch.microbatches=2 data.seq_len=12"
    sizes = "model.num_hidden_layers=2 model.index_topk=5 model.index_n_heads=16 loss.mtp_depths=2"
    optimizer = "optimizer.name=adamw optimizer.learning_rate=0 optimizer.lr_ratio.layers/1/self_attn/kv_b_proj/*=0"
    overrides = f"{mesh} {sizes} {optimizer}".split()
    model, reference = saved_with_noise(load_config("glm5-tiny", overrides), tmp_path), NumpyGlm5(tmp_path, depths=2)
    for row in TOKENS:
        reference.terms(row)
    largest = np.array([reference.largest_logits[f"layers.{n}.self_attn."] for n in range(3)])
    limit = float(np.median(largest))

    config = load_config("glm5-tiny", [*overrides, f"optimizer.qk_clip={limit}"])
    train_step = step_of(config)
    state, metrics = train_step.step(
        train_step.start(*map(train_step.pipe.stack, nnx.state(model, nnx.Param, ...))), TOKENS
    )
    assert metrics["max_attention_logit"] == pytest.approx(largest.max(), rel=1e-5)

    expected = jax.tree.map(lambda x: np.array(x, np.float64), leaves_by_path(nnx.state(model, nnx.Param)))
    plain = config.model.qk_nope_head_dim
    for block, gammas in zip(["layers/0", "layers/1", "mtp/block"], np.minimum(1, limit / largest), strict=True):
        queries, keys = (expected[f"{block}/self_attn/{name}_b_proj/kernel"] for name in ("q", "kv"))
        for gamma, query, key in zip(gammas, np.hsplit(queries, 4), np.hsplit(keys, 4), strict=True):
            query[:, :plain] *= np.sqrt(gamma)
            query[:, plain:] *= gamma
            key[:, :plain] *= 1 if block == "layers/1" else np.sqrt(gamma)
    for path, weight in leaves_by_path(train_step.pipe.unstack(state.params)).items():
        np.testing.assert_allclose(weight, expected[path], rtol=1e-5, err_msg=path)


@pytest.mark.slow
def test_it_holds_the_logits_of_a_run_that_would_pass_the_limit():
    sizes = "model.model_type=llama model.num_hidden_layers=1 model.num_key_value_heads=2 mesh.stage=1 data.seq_len=12"
    settings = "batch.size=8 batch.microbatches=1 optimizer.learning_rate=0.02 optimizer.warmup_steps=0"

    def largest_logits(limit):
        config = load_config("glm5-tiny", f"{sizes} {settings} optimizer.qk_clip={limit}".split())
        train_step, largest = step_of(config), []
        state = train_step.init()
        for step in range(80):
            state, metrics = train_step.step(state, np.roll(TOKENS % 5, step))
            largest.append(float(metrics["max_attention_logit"]))
        return max(largest)

    assert largest_logits(3) < 4.5  # It reacts to what a step has seen, so the next may pass the limit a little.
    assert largest_logits(1e9) > 9
