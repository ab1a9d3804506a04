import json
import shutil

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxmuon.models import load_pretrained, save_pretrained


@pytest.fixture
def folder(data_dir, tmp_path):
    return shutil.copytree(data_dir / "glm5" / "yarn_groups", tmp_path / "a model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_saving_gives_back_what_transformers_wrote(folder, tmp_path):
    save_pretrained(load_pretrained(folder), tmp_path)
    original, saved = (safetensors.numpy.load_file(path / "model.safetensors") for path in (folder, tmp_path))
    chex.assert_trees_all_equal(saved, original, strict=True)
    original, saved = (json.loads((path / "config.json").read_text()) for path in (folder, tmp_path))
    assert saved["rope_scaling"].pop("type") == original["rope_parameters"]["rope_type"]
    assert saved.pop("rope_scaling") | {"rope_theta": saved.pop("rope_theta")} == original["rope_parameters"]
    assert [saved.pop(key) for key in ("scoring_func", "topk_method", "moe_layer_freq")] == ["sigmoid", "noaux_tc", 1]
    assert saved.pop("torch_dtype") == "float32"
    assert saved == {key: original[key] for key in saved}


def test_shards_in_bfloat16_replace_an_earlier_save(folder):
    model = load_pretrained(folder, dtype=jnp.bfloat16)
    save_pretrained(model, folder, max_shard_bytes=100_000)
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 2
    tensors = {name: tensor for shard in shards for name, tensor in safetensors.numpy.load_file(shard).items()}
    assert tensors["model.layers.2.mlp.experts.0.up_proj.weight"].dtype == jnp.bfloat16
    assert tensors["model.layers.2.mlp.gate.e_score_correction_bias"].dtype == np.float32
    chex.assert_trees_all_equal(nnx.state(load_pretrained(folder, dtype=jnp.bfloat16)), nnx.state(model), strict=True)
    assert load_pretrained(folder).head.kernel.dtype == np.float32

    save_pretrained(model, folder)
    assert {path.name for path in folder.glob("model*")} == {"model.safetensors"}


def test_the_multi_token_prediction_layer_is_read_if_it_is_there(folder):
    edit_config(folder, num_nextn_predict_layers=1)
    without = load_pretrained(folder)
    assert without.mtp is None
    model = without.config.model_copy(update={"num_nextn_predict_layers": 1}).build(nnx.Rngs(0))
    save_pretrained(model, folder)
    chex.assert_trees_all_equal(nnx.state(load_pretrained(folder)), nnx.state(model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"attention_bias": True}, "attention_bias"),
        ({"indexer_types": ["full", "shared", "full", "full"]}, "has the tensor model.layers.1.self_attn.indexer"),
        ({"indexer_types": ["shared", "full", "full", "full"]}, "indexer_types begins with shared"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, "rope_type"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"vocab_size": 129}, r"embed_tokens.*\(128, 48\).*\(129, 48\)"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        load_pretrained(folder)


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load_pretrained(folder)
