"""Llama against results recorded from transformers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxmuon.models import load_pretrained, save_pretrained


@pytest.fixture
def changed(data_dir, tmp_path):
    def copy_with(changes):
        path = shutil.copytree(data_dir / "llama", tmp_path / "model") / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return path.parent

    return copy_with


@pytest.mark.parametrize("case", ["default", "linear", "dynamic", "yarn", "llama3"])
def test_logits_after_loading_saving_and_loading(case, changed, data_dir, tmp_path):
    folder = changed(json.loads((data_dir / "llama" / "cases.json").read_text())[case])
    save_pretrained(load_pretrained(folder), tmp_path / "saved")
    expected = dict(np.load(folder / "expected.npz"))
    logits = nnx.jit(lambda model: model(expected["input_ids"]))(load_pretrained(tmp_path / "saved"))
    np.testing.assert_allclose(logits[..., :16], expected[case], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"output_multiplier": 0.5}, "output_multiplier"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "rope_type is 'longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, "truncate"),
        ({"num_hidden_layers": 3}, "has the tensor model.layers.3"),
        ({"num_hidden_layers": 4096}, "has no tensor model.layers.4095"),
        ({"tie_word_embeddings": True}, "has the tensor lm_head.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changed, changes, message):
    with pytest.raises(ValueError, match=message):
        load_pretrained(changed(changes))


def test_a_tied_model_may_store_its_head_too(changed):
    path = changed({"tie_word_embeddings": True}) / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, path)
    assert load_pretrained(path.parent).head is None


@pytest.mark.slow
def test_smollm2_from_the_hub(data_dir):
    expected = dict(np.load(data_dir / "llama" / "smollm2.npz"))
    logits = load_pretrained("HuggingFaceTB/SmolLM2-135M")(expected["input_ids"])
    np.testing.assert_allclose(logits[..., ::256], expected["logits"], atol=1e-3, rtol=0)
