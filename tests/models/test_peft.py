"""PEFT's folders, against logits recorded from it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxmuon.models import load_pretrained


@pytest.fixture(autouse=True)
def beside_the_bases(data_dir, monkeypatch):
    monkeypatch.chdir(data_dir)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def changed(tmp_path):
    def change(**settings):
        folder = shutil.copytree("peft/patterns", tmp_path / "adapter")
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return folder

    return change


@pytest.mark.parametrize("case", ["patterns", "latent"])
def test_an_adapter_gives_the_logits_that_it_does_in_peft(case):
    expected = dict(np.load("peft/expected.npz"))
    logits = nnx.jit(lambda model: model(expected["input_ids"]))(load_pretrained(f"peft/{case}"))
    np.testing.assert_allclose(logits, expected[case], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True, "bias": "all"}, "bias='all', use_dora=True, which is not implemented"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"of_a_later_release": 2}, "of_a_later_release=2"),
        ({"rank_pattern": {}}, "gives it rank 2"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"r": 0}, "adapter_config.json: r: "),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "peft/latent"}, "names a base that cannot be read"),
        ({"base_model_name_or_path": "llama"}, "adapter_model.safetensors is an adapter of another base"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_named(changed, settings, message, no_compiling):
    with pytest.raises(ValueError, match=message):
        load_pretrained(changed(**settings))


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.embed_tokens.lora_embedding_A", "lora_embedding_A"), ("lm_head.lora_A.weight", "lm_head has the factors")],
)
def test_no_tensor_is_left_out(changed, name, message):
    path = changed() / "adapter_model.safetensors"
    further = {f"base_model.model.{name}": np.zeros((2, 24), np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | further, path)
    with pytest.raises(ValueError, match=message):
        load_pretrained(path.parent)
