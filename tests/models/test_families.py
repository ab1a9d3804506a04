"""The settings of released models, and combinations of parts that no release has."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxmuon.models import load_pretrained, save_pretrained
from jaxmuon.models.batch import Documents
from jaxmuon.models.decoder.attention import GroupedAttentionConfig, IndexerConfig, LatentAttentionConfig
from jaxmuon.models.decoder.experts import SoftmaxExpertsConfig
from jaxmuon.models.hf import PretrainedWeights, pretrained_config
from jaxmuon.models.hf.config_json import read_config

TOKENS = np.random.default_rng(0).integers(64, size=(2, 12))


@pytest.fixture
def edited(data_dir, tmp_path):
    def copy_with(case, changes, name="model"):
        path = shutil.copytree(data_dir / "families" / case, tmp_path / name) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return path.parent

    return copy_with


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (
            "kimi_k2",
            {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "x.Y"}, "aux_loss_alpha": 1e-3, "seq_aux": True},
        ),
        ("moonlight", {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("glm4_moe", {"rope_parameters": None, "rope_scaling": None, "rope_theta": 100, "partial_rotary_factor": 0.5}),
        ("glm5_2", {"head_dim": 6}),
        ("glm5_2", {"indexer_types": None, "index_topk_freq": 3, "index_skip_topk_offset": 1}),
        ("glm5_2", {"indexer_types": None, "index_topk_freq": 1, "index_topk_pattern": "FSSFS"}),
        ("qwen2", {"sliding_window": 4, "max_window_layers": 0, "use_sliding_window": False, "use_mrope": False}),
        ("qwen3_moe", {"num_experts": 8, "router_aux_loss_coef": 1e-3, "max_window_layers": 2}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 0, "use_qk_norm": True, "qkv_bias": False}),
    ],
)
def test_the_keys_of_releases_give_the_same_model(case, changes, edited, data_dir):
    folders = edited(case, changes), data_dir / "families" / case
    got, expected = (read_config(folder / "config.json", case) for folder in folders)
    assert got == expected


@pytest.mark.parametrize("case", ["kimi_k2", "glm4_moe", "glm5_2", "qwen3", "qwen3_moe", "qwen2", "mistral"])
def test_a_saved_model_has_the_settings_and_tensors_that_transformers_wrote(case, data_dir, tmp_path):
    folder = data_dir / "families" / case
    model = load_pretrained(folder)
    save_pretrained(model, tmp_path)
    assert load_pretrained(tmp_path).config.to_transformers() == model.config.to_transformers()
    original, saved = (json.loads((path / "config.json").read_text()) for path in (folder, tmp_path))
    differing = {key for key in original.keys() & saved.keys() if original[key] != saved[key]}
    assert differing <= {"num_nextn_predict_layers", "rope_parameters"}
    assert original["rope_parameters"].items() >= saved["rope_parameters"].items()
    np.testing.assert_equal(*(safetensors.numpy.load_file(path / "model.safetensors") for path in (folder, tmp_path)))


@pytest.mark.parametrize(
    ("case", "changes", "name", "message"),
    [
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "model", "layer_types"),
        ("qwen3", {"attention_bias": True}, "model", "attention_bias"),
        ("moonlight", {"rope_interleave": False}, "model", "rope_interleave"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "Qwen3-32B-AWQ", "release.* Qwen3-32B\\.$"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(case, changes, name, message, edited):
    with pytest.raises(ValueError, match=message):
        load_pretrained(edited(case, changes, name))


def test_a_folder_of_automodel_or_with_fused_experts_loads(edited):
    folder = edited("qwen3_moe", {}, "model")
    expected, tensors = load_pretrained(folder), safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    layer, count = "model.layers.1.mlp.experts", expected.config.num_experts
    gate, up, down = (
        np.stack([tensors.pop(f"{layer}.{n}.{name}_proj.weight") for n in range(count)])
        for name in ("gate", "up", "down")
    )
    tensors |= {f"{layer}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{layer}.down_proj": down}
    halved = {name.removeprefix("model."): tensor.astype("bfloat16") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(halved, folder / "model.safetensors")
    for got, weight in zip(*map(jax.tree.leaves, (load_pretrained(folder), expected)), strict=True):
        np.testing.assert_array_equal(got, np.asarray(weight).astype("bfloat16").astype("float32"))


def test_new_tokens_start_at_the_mean_of_the_others(data_dir):
    folder = str(data_dir / "llama")
    config = pretrained_config(folder)
    before, after = (PretrainedWeights(folder, x) for x in (config, config.model_copy(update={"vocab_size": 259})))
    for path, axis in {"embed/embedding": 0, "head/kernel": 1}.items():
        old, new = np.split(after.read(path), [256], axis)
        np.testing.assert_array_equal(old, before.read(path))
        np.testing.assert_allclose(new, np.repeat(old.mean(axis, keepdims=True), 3, axis), atol=1e-6)


def test_the_prediction_layer_may_repeat_the_embedding_and_the_head(data_dir, tmp_path):
    config = load_pretrained(data_dir / "families" / "glm4_moe").config
    save_pretrained(config.model_copy(update={"num_nextn_predict_layers": 1}).build(nnx.Rngs(0)), tmp_path)
    tensors = safetensors.numpy.load((tmp_path / "model.safetensors").read_bytes())
    tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["model.layers.2.shared_head.head.weight"] = head = tensors["lm_head.weight"].copy()
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert load_pretrained(tmp_path).mtp is not None
    head[0, 0] += 1
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="shared_head"):
        load_pretrained(tmp_path)


class SparseGrouped(SoftmaxExpertsConfig, IndexerConfig, GroupedAttentionConfig):
    model_type: str = "sparse_grouped"


class SparseLatent(IndexerConfig, LatentAttentionConfig):
    model_type: str = "sparse_latent"


@pytest.mark.parametrize(("family", "changes"), [(SparseGrouped, {}), (SparseLatent, {"q_lora_rank": None})])
def test_an_indexer_goes_with_any_attention(family, changes):
    """Until a query has more keys than it may select, sparse attention is dense."""
    sizes = (
        family.small_sizes(16, 1, 1) | {"num_hidden_layers": 2, "vocab_size": 64, "initializer_range": 0.2} | changes
    )
    sparse, dense = (
        jax.jit(lambda config=config: config.build(nnx.Rngs(0))(TOKENS))()
        for config in (family(**sizes | {"index_topk": topk, "indexer_types": ["full", "shared"]}) for topk in (4, 12))
    )
    np.testing.assert_allclose(sparse[:, :4], dense[:, :4], atol=1e-5)
    assert np.abs(sparse[:, 4:] - dense[:, 4:]).max(-1).min() > 1e-3


def test_padding_adds_nothing_to_an_indexers_loss():
    config = SparseGrouped(**SparseGrouped.small_sizes(16, 1, 1), num_hidden_layers=1, initializer_range=0.2)
    x = np.random.default_rng(0).normal(size=(1, 8, 64)).astype(np.float32)
    padded = Documents(np.array([[0, 1, 2, 3] * 2]), np.array([[0] * 4 + [-1] * 4]))

    @jax.jit
    def losses():
        attention = config.build(nnx.Rngs(0)).layers[0].self_attn
        return attention(x, padded).indexer_loss, attention(x[:, :4]).indexer_loss

    with_padding, alone = map(float, losses())
    assert 2 * with_padding == pytest.approx(alone, rel=1e-4)
