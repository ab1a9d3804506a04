"""Every family against results recorded from transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from jaxmuon.models import load_pretrained, save_pretrained

GLM5 = ["dense", "sparse", "tied", "yarn_groups"]
FAMILIES = ["moonlight", "kimi_k2", "glm4_moe", "glm5_2", "qwen3", "qwen3_moe", "qwen2", "mistral"]
FAMILIES += ["glm4_moe_lite", "deepseek_v32"]


@pytest.mark.parametrize("case", [f"glm5/{name}" for name in GLM5] + [f"families/{name}" for name in FAMILIES])
def test_logits_loss_and_gradients(case, data_dir, tmp_path):
    folder = data_dir / case
    model, expected = load_pretrained(folder), dict(np.load(folder / "expected.npz"))
    tokens = expected["input_ids"]

    def loss_and_logits(model):
        logits = model(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean(), logits

    (loss, logits), grads = nnx.jit(nnx.value_and_grad(loss_and_logits, has_aux=True))(model)
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-4, rtol=0)
    np.testing.assert_allclose(loss, expected["loss"], atol=2e-5, rtol=0)

    nnx.update(model, grads)  # Saving them as weights puts them in the layout of transformers.
    save_pretrained(model, tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    names = [name for name in saved if not name.endswith("e_score_correction_bias")]
    assert {f"grad/{name}" for name in names} == {key for key in expected if key.startswith("grad/")}
    for name in names:
        grad = expected[f"grad/{name}"]
        np.testing.assert_allclose(saved[name], grad, atol=1e-4 * np.abs(grad).max(), rtol=0, err_msg=name)


def test_bfloat16_stays_close_to_float32(data_dir):
    folder = data_dir / "glm5" / "dense"
    model, expected = load_pretrained(folder, dtype=jnp.bfloat16), dict(np.load(folder / "expected.npz"))
    logits = nnx.jit(lambda model: model(expected["input_ids"]))(model)
    hidden, *_ = nnx.eval_shape(lambda block: block(jnp.zeros((1, 4, 48), jnp.bfloat16)), model.layers[1])
    assert (hidden.dtype, logits.dtype) == (jnp.bfloat16, jnp.float32)
    # The median, because rounding sends a few tokens to other experts.
    assert np.median(np.abs(logits - expected["logits"])) < 0.05 * expected["logits"].std()


def test_the_padding_row_gets_no_gradient_from_look_ups(data_dir):
    embed = load_pretrained(data_dir / "glm5" / "dense").embed
    embed.pad_token_id = 3
    grads = nnx.grad(lambda embed: embed(jnp.array([[2, 3, 2]])).sum())(embed)
    assert jax.tree.leaves(grads)[0][:5, 0].tolist() == [0, 0, 2, 0, 0]
