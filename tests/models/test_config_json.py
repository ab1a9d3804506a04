"""What a `config.json` may hold, and what an exported one must."""

import json

import pytest

from jaxmuon.models.family import family_of
from jaxmuon.models.hf.config_json import config_json, read_config

# What vLLM 0.36, SGLang 1.0 and llama.cpp's converter read, where a key that is absent would fail or mislead.
EVERY_FAMILY = """
    architectures model_type dtype vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim hidden_act rms_norm_eps max_position_embeddings rope_parameters tie_word_embeddings
    bos_token_id eos_token_id
"""
EXPERTS = " num_experts_per_tok moe_intermediate_size norm_topk_prob "
SIGMOID = EXPERTS + "n_routed_experts n_shared_experts first_k_dense_replace n_group topk_group routed_scaling_factor "
SIGMOID += "scoring_func topk_method moe_layer_freq num_nextn_predict_layers "
LATENT = " q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave "
ENGINES_READ = {
    "llama": "attention_bias mlp_bias",
    "mistral": "sliding_window",
    "qwen2": "use_sliding_window",
    "qwen3": "use_sliding_window attention_bias",
    "qwen3_moe": EXPERTS + "use_sliding_window attention_bias num_experts decoder_sparse_step mlp_only_layers",
    "glm4_moe": SIGMOID + "attention_bias use_qk_norm partial_rotary_factor",
    "deepseek_v3": SIGMOID + LATENT,
    "glm4_moe_lite": SIGMOID + LATENT,
    "deepseek_v32": SIGMOID + LATENT + "index_n_heads index_head_dim index_topk",
    "glm_moe_dsa": SIGMOID + LATENT + "index_n_heads index_head_dim index_topk indexer_types indexer_rope_interleave",
}


def from_scratch(model_type, **changes):
    """The config.json of a model that leaves out every size that it may."""
    family = family_of({"model_type": model_type})
    optional = {"head_dim", "num_key_value_heads", "sliding_window"}
    sizes = {key: size for key, size in family.small_sizes(16, 1, 1).items() if key not in optional}
    config = family(**sizes | {"num_hidden_layers": 4, "bos_token_id": 1, "eos_token_id": 2} | changes)
    return json.loads(config_json(config, "bfloat16"))


@pytest.fixture
def read(tmp_path):
    def read_settings(settings):
        (tmp_path / "config.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return read_config(tmp_path / "config.json", "model")

    return read_settings


@pytest.mark.parametrize("model_type", ENGINES_READ)
def test_an_export_has_all_that_the_engines_read(model_type, read):
    saved = from_scratch(model_type, pretrained="org/model", revision="main")
    assert [key for key in (EVERY_FAMILY + ENGINES_READ[model_type]).split() if saved.get(key) is None] == []
    assert [key for key, value in saved.items() if value is None] == ["pad_token_id"]
    assert saved.keys().isdisjoint({"pretrained", "revision", "serving"})
    assert (saved["torch_dtype"], saved["rope_theta"]) == ("bfloat16", 1e4)  # For older readers.
    assert json.loads(config_json(read(saved), "bfloat16")) == saved


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("glm_moe_dsa", {"index_share_for_mtp_iteration": True, "moe_router_dtype": "float32", "qk_head_dim": 12}),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2, "index_topk_pattern": "FSFS"}),
        ("llama", {"max_sequence_length": 1024, "model_max_length": 4096}),
        ("deepseek_v3", {"q_lora_rank": None}),  # These two nulls say that there is none. Absent, each has a default.
        ("mistral", {"sliding_window": None}),
    ],
)
def test_a_releases_keys_for_the_engines_survive(model_type, keys, read):
    saved = json.loads(config_json(read(from_scratch(model_type) | keys), "float32"))
    assert {key: saved[key] for key in keys} == keys


@pytest.mark.parametrize("rope", [{"type": "yarn"}, {"type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}])
def test_an_export_spells_out_the_context_that_rope_is_scaled_from(rope, read):
    saved = read(from_scratch("llama", max_position_embeddings=96) | {"rope_scaling": rope | {"factor": 2}})
    for key in ("rope_parameters", "rope_scaling"):
        assert saved.to_transformers()[key]["original_max_position_embeddings"] == 96


def test_keys_that_cannot_change_a_logit_load(read):
    plain = from_scratch("llama")
    generating = {"decoder_start_token_id": 1, "begin_suppress_tokens": [1], "num_beams": 4, "length_penalty": 1.0}
    others = {"tokenizer_class": "Llama", "unk_token_id": 0, "gradient_checkpointing": True, "hidden_act": "swish"}
    turned_off = {"pruned_heads": {}, "resid_pdrop": 0.0, "add_cross_attention": False, "prefix": None}
    assert read(plain | generating | others | turned_off) == read(plain)


def test_one_refusal_names_every_key_that_can(read):
    keys = {"mlp_bias": True, "hidden_act": "gelu", "logit_scale": 0, "resid_pdrop": 0.1, "pruned_heads": {"0": [1]}}
    keys |= {"rope_scaling": {"type": "longrope", "long_factor": [1]}, "rms_norm_eps": "small", "new\nline": 1}
    with pytest.raises(ValueError, match=r"config\.json: [^\n]*\Z") as refusal:
        read(from_scratch("llama") | keys)
    names = [*keys.keys() - {"rope_scaling", "new\nline"}, "'longrope'", "long_factor", r"new\nline"]
    assert [name for name in names if name not in str(refusal.value)] == []


@pytest.mark.parametrize("model_type", ENGINES_READ)
def test_every_size_has_a_limit(model_type, read):
    saved = from_scratch(model_type) | {"indexer_types": None, "index_topk_freq": 4 if "dsa" in model_type else None}
    unlimited = {"bos_token_id", "eos_token_id", "first_k_dense_replace", "decoder_sparse_step"}  # They size nothing.
    for key in family_of(saved).model_fields.keys() - unlimited:
        if type(saved.get(key)) in (int, float):
            with pytest.raises(ValueError, match=f"{key} is 1000000000000, but should be"):
                read(saved | {key: 10**12})
    read(saved | {"num_hidden_layers": 960, "mlp_layer_types": None})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "nested more than 32 deep"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep"),
        ("{}" + " " * 2**20, "larger than its limit"),
    ],
    ids=["beyond the parser", "deep", "large"],
)
def test_a_file_beyond_the_limits_is_refused(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text)
