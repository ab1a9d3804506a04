"""Generation, against the model without a cache."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmuon.io.hub import fetch
from jaxmuon.models import generate, load_pretrained, save_pretrained
from jaxmuon.models.decoder.attention import GroupedAttentionConfig, IndexerConfig
from jaxmuon.models.generation import cached
from jaxmuon.models.generation.cached import CachedDecoder
from jaxmuon.models.generation.sampling import nucleus
from jaxmuon.models.layers.experts.moe import as_matrices
from jaxmuon.models.ops.experts.grouped_matmul import tile_rows

TOKENS = np.random.default_rng(0).integers(64, size=(2, 40), dtype=np.int32)
uncached = jax.jit(lambda model, tokens: model(tokens))


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture
def edited(data_dir, tmp_path):
    def load(case, generation=None, **changes):
        folder = shutil.copytree(data_dir / case, tmp_path / "model", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
        if generation is not None:
            (folder / "generation_config.json").write_text(json.dumps(generation))
        return load_pretrained(folder)

    return load


def assert_cache_changes_no_logit(model, tokens, prompt):
    decoder = CachedDecoder(model, np.zeros(len(tokens), int))
    got = np.stack([decoder(tokens[:, :length]) for length in range(prompt, tokens.shape[1] + 1)], axis=1)
    np.testing.assert_allclose(got, np.asarray(uncached(model, tokens))[:, prompt - 1 :], atol=5e-5)


@pytest.mark.parametrize(
    "case",
    [
        "glm5/sparse",
        *slow(*(f"families/{name}" for name in ("glm5_2", "glm4_moe", "kimi_k2", "moonlight", "qwen2", "qwen3_moe"))),
    ],
)
def test_the_cache_changes_no_logit(case, data_dir):
    assert_cache_changes_no_logit(load_pretrained(data_dir / case), TOKENS[:, :20], prompt=7)


@pytest.mark.slow
def test_grouped_attention_shares_a_selection_between_programs(monkeypatch):
    class Sparse(IndexerConfig, GroupedAttentionConfig):
        model_type: str = "sparse"

    monkeypatch.setattr(cached, "LARGEST_GROUP", 1)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    indexer = {"index_n_heads": 16, "index_head_dim": 8, "index_topk": 4, "indexer_types": ("full", "shared")}
    model = Sparse(num_hidden_layers=2, initializer_range=0.3, **sizes, **indexer).build(nnx.Rngs(0))
    assert_cache_changes_no_logit(model, TOKENS[:, :12], prompt=2)


@pytest.mark.slow
def test_a_prompt_goes_in_by_chunks_and_the_cache_grows(data_dir, monkeypatch):
    monkeypatch.setattr(cached, "PREFILL_CHUNK", 8)
    monkeypatch.setattr(cached, "SMALLEST_CACHE", 16)
    monkeypatch.setattr("jaxmuon.models.ops.attention.cached._KEY_BLOCK", 8)
    assert_cache_changes_no_logit(load_pretrained(data_dir / "families/qwen3"), TOKENS[:1], prompt=19)


@pytest.mark.slow
def test_dynamic_rope_follows_the_length(edited):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = edited("families/qwen3", rope_parameters=rope, max_position_embeddings=6)
    decoder = CachedDecoder(model, np.zeros(2, int))
    got = {length: decoder(TOKENS[:, :length]) for length in range(5, 10)}
    for length in (6, 9):
        np.testing.assert_allclose(got[length], uncached(model, TOKENS[:, :length])[:, -1], atol=5e-5)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None}),
        pytest.param("mistral", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"use_sliding_window": True}, marks=pytest.mark.slow),
    ],
)
def test_a_sliding_window_is_that_of_transformers(case, changes, edited, data_dir, tmp_path):
    save_pretrained(edited(f"families/{case}", sliding_window=5, **changes), tmp_path / "saved")
    model, tokens = (
        load_pretrained(tmp_path / "saved"),
        np.load(data_dir / "families" / case / "expected.npz")["input_ids"],
    )
    np.testing.assert_allclose(uncached(model, tokens[:1]), np.load(data_dir / "families/windows.npz")[case], atol=2e-4)
    assert_cache_changes_no_logit(model, tokens[:1].astype(np.int32), prompt=7)


@pytest.mark.parametrize("case", ["families/qwen3", *slow("glm5/sparse")])
def test_padding_on_either_side_changes_no_row(case, edited):
    model, alone = edited(case, eos_token_id=None), TOKENS[:1, :12]
    tokens = np.concatenate([np.pad(alone, [(0, 0), side], constant_values=-100) for side in ((3, 0), (0, 3), (1, 2))])
    tokens = np.concatenate([tokens, TOKENS[1:, :15]])
    logits = np.asarray(jax.jit(lambda model, *inputs: model(*inputs))(model, tokens, tokens >= 0))
    expected = np.tile(uncached(model, alone)[0], (3, 1))
    np.testing.assert_allclose(logits[:3][tokens[:3] >= 0], expected, atol=5e-5)
    options = {"max_tokens": 6, "repetition_penalty": 5}
    written = generate(model, tokens, attention_mask=tokens >= 0, **options)[:3, 15:]
    np.testing.assert_array_equal(written, np.tile(generate(model, alone, **options)[:, 12:], (3, 1)))


def test_a_generation_config_is_applied_as_in_transformers(edited, data_dir):
    for case in map(json.loads, (data_dir / "llama/generated.jsonl").read_text().splitlines()):
        model = edited("llama", case["config"] | {"do_sample": True, "temperature": 9, "typical_p": 0.5})
        assert generate(model, [[5, 6, 7, 5, 6]])[0, 5:].tolist() == case["tokens"], case["config"]


def test_arguments_win_and_what_is_not_implemented_is_named(edited):
    def written(generation, **options):
        return generate(edited("llama", generation), [[5, 6, 7, 5, 6]], 6, **options).tolist()

    greedy, hot = written({}), {"temperature": 50.0, "key": jax.random.key(0)}
    assert written({"repetition_penalty": 0.3}, repetition_penalty=1) == greedy
    assert (
        written({"top_k": 1}, **hot) == written({"min_p": 1}, **hot) == greedy != written({"top_k": 1}, top_k=0, **hot)
    )
    assert written({"temperature": 50.0}, top_k=20, key=jax.random.key(0)) != greedy
    assert written({"num_beams": 4}, use_generation_config=False) == greedy
    with pytest.raises(ValueError, match="sets num_beams, typical_p, which is not implemented"):
        written({"num_beams": 4, "typical_p": 0.5}, **hot)


def test_the_models_positions_are_a_limit_unless_asked(edited):
    model = edited("llama", eos_token_id=None, max_position_embeddings=8)
    assert generate(model, [[5, 6, 7, 5, 6]]).shape == (1, 9)
    with pytest.raises(ValueError, match=r"has 8 positions, and the prompt takes 5. Ask for at most 4"):
        generate(model, [[5, 6, 7, 5, 6]], 5)
    assert generate(model, [[5, 6, 7, 5, 6]], 5, past_max_positions=True).shape == (1, 10)


def test_what_would_give_no_number_is_an_error(edited):
    model = edited("llama")
    for outside in (256, -1, 2**32 + 5):
        with pytest.raises(ValueError, match=f"has token {outside}, but the model's are 0 to 255"):
            model([[1, outside]])
    model.norm.scale[0] = np.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(model, [[5, 6, 7, 5, 6]])


def test_greedy_tokens_are_the_uncached_models_and_a_second_call_compiles_nothing(edited, caplog):
    model = edited("families/qwen3", eos_token_id=None)
    model.embed.embedding[...] /= 20  # Or a tied model would only repeat its last token.
    result = np.asarray(generate(model, TOKENS[:1, :5], max_tokens=9))
    assert len(set(result[0, 5:])) > 2
    np.testing.assert_array_equal(result[:, :5], TOKENS[:1, :5])
    np.testing.assert_array_equal(result[:, 5:], np.argmax(np.asarray(uncached(model, result))[:, 4:-1], axis=-1))
    with jax.log_compiles():
        assert generate(nnx.clone(model), TOKENS[1:, :11], max_tokens=20).shape == (1, 31)
    assert not caplog.records


@pytest.mark.parametrize("case", slow("qwen3", "moonlight"))
def test_decoding_updates_the_cache_in_place(case, data_dir):
    blocks = cached.CachedBlocks(load_pretrained(data_dir / "families" / case))
    (run,), (caches,), place = blocks._groups, blocks._caches, (np.int32(1), np.int32(2), np.zeros(1, np.int32), None)
    x, capacity = np.zeros((1, 1, 24), np.float32), 4096
    *_, caches = run.func.eval_shape(*run.args, (x, None), caches, *place, capacity)
    compiled = run.func.lower(*run.args, (x, None), caches, *place, capacity).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == sum(4 * x.size for x in jax.tree.leaves(caches))
    assert not re.search(r"4096\S* copy\(", compiled.as_text().partition("ENTRY")[2])


def test_a_decoded_token_is_not_padded_to_a_tile_for_each_expert():
    assert tile_rows(8 / 256, as_matrices(np.zeros((256, 4, 4), np.float32))) == 1


class Counter(nnx.Module):
    """Writes the number after each token, and has positions for ten."""

    def __init__(self):
        self.dropout = nnx.Dropout(1.0, rngs=nnx.Rngs(0))

    def __call__(self, tokens):
        return self.dropout(jax.nn.one_hot(tokens + 1, 16) + jnp.zeros((10, 1))[: tokens.shape[1]])


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [
        ({}, {}, [[5, 6, 7, 8, 9, 10], [2, 3, 4, 5, 6, 7]]),
        ({}, {"eos_token_id": 6}, [[5, 6, 6, 6, 6], [2, 3, 4, 5, 6]]),
        ({"eos_token_id": [7, 5], "pad_token_id": 0}, {"eos_token_id": 3}, [[5, 6, 7, 0], [2, 3, 4, 5]]),
        ({"eos_token_id": 8}, {"pad_token_id": 1}, [[5, 6, 7, 8, 1, 1], [2, 3, 4, 5, 6, 7]]),
    ],
)
def test_rows_stop_and_are_filled_as_in_transformers(generation, config, expected, edited):
    loaded, model = edited("families/qwen3", generation, **{"eos_token_id": None} | config), Counter()
    model.config, model.companion_files = loaded.config, loaded.companion_files
    assert generate(model, [[5], [2]], max_tokens=5).tolist() == expected


def test_no_tokens_leave_the_prompt():
    assert generate(Counter(), [[5, 6]], max_tokens=0).tolist() == [[5, 6]]


def numpy_nucleus(probabilities, top_p):
    order = np.argsort(-probabilities)
    return np.isin(np.arange(len(order)), order[: np.searchsorted(np.cumsum(probabilities[order]), top_p) + 1])


@pytest.mark.parametrize("top_p", [1e-50, 0.3, 0.9, 0.999])
def test_the_nucleus_is_the_fewest_tokens_that_reach_top_p(top_p):
    logits = np.random.default_rng(1).normal(0, 2, (20, 100)).astype(np.float32)
    probabilities = np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum(-1, keepdims=True)
    kept = np.isfinite(jax.jit(nucleus)(logits, top_p))
    np.testing.assert_array_equal(kept, [numpy_nucleus(row, top_p) for row in probabilities])


def test_samples_are_independent_draws_from_the_tempered_nucleus():
    logits = np.log([0.05, 0.4, 0.1, 0.3, 0.15], dtype=np.float32)

    class Unigram(nnx.Module):
        def __call__(self, tokens):
            return jnp.broadcast_to(logits, (*tokens.shape, 5))

    def draw(seed):
        return np.asarray(generate(Unigram(), np.zeros((4000, 1), int), 2, 2.0, 0.7, jax.random.key(seed)))

    tempered = np.exp(logits / 2) / np.exp(logits / 2).sum()
    kept = tempered * numpy_nucleus(tempered, 0.7)
    _, first, second = draw(0).T
    pairs = np.bincount(5 * first + second, minlength=25).reshape(5, 5) / 4000
    np.testing.assert_allclose(pairs, np.outer(kept, kept) / kept.sum() ** 2, atol=0.02)
    assert np.array_equal(draw(0)[:, 1], first)
    assert not np.array_equal(draw(1)[:, 1], first)


def test_bad_arguments_are_refused_before_anything_compiles(data_dir, caplog, no_type_checks):
    model = load_pretrained(data_dir / "families/qwen3")
    for arguments, message in [
        ({"input_ids": [1, 2]}, r"integers \[batch, seq\]"),
        ({"input_ids": [[1.0]]}, "but are float64"),
        ({"input_ids": np.zeros((1, 0), int)}, "not empty"),
        ({"input_ids": [[1], [1, 2]]}, "differ in length"),
        ({"input_ids": [[64]]}, "token 64, but the model's are 0 to 63"),
        ({"input_ids": [[-1]]}, "token -1"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"max_tokens": 2.5}, "max_tokens is 2.5"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"temperature": 1}, "needs one random key"),
        ({"temperature": 1, "key": 0}, "key is 0"),
        ({"model": nnx.Dict()}, "maps tokens .* to logits"),
        ({"model": nnx.Dropout(0.0)}, r"for \[1, 32\] tokens, Dropout gives"),
    ]:
        with jax.log_compiles(), pytest.raises(ValueError, match=message):
            generate(**{"model": model, "input_ids": [[1]]} | arguments)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("size", [0, 1000])
def test_the_hub_shows_a_bar_only_for_bytes_to_download(size, tmp_path, monkeypatch, capsys):
    def download(name, tqdm_class, **_):
        with tqdm_class(total=0, unit="B", desc="Downloading") as bar:
            for _ in tqdm_class(["config.json"], desc="Fetching"):
                bar.total += size
                bar.refresh()
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    fetch("org/model", None, ["config.json"])
    shown = capsys.readouterr().err
    assert "Downloading" in shown if size else shown == ""
