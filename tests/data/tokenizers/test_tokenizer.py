"""Tokenizers' files. Tokens are those of transformers 5.27.1, as is the end wherever its tokenizer knows of one."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError

from jaxmuon.data.files.documents import TextChunk
from jaxmuon.data.tokenizers.tokenizer import load_tokenizer

END = {"content": "<end>", "special": True}
NEW = 400  # The first number that `byte_level` does not use.


@pytest.fixture
def folder_of(data_dir, tmp_path):
    def write(base, **configs):
        (folder := tmp_path / "original").mkdir()
        shutil.copy(data_dir / "tokenizers" / base / "tokenizer.json", folder)
        for name, content in configs.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return write


def document(folder, text):
    """Its tokens, which a copy of the tokenizer's files must give too, even beside another model."""
    original, copy = load_tokenizer(str(folder)), folder.with_name("copy")
    copy.mkdir()
    for name, content in (original.files | {"config.json": b'{"model_type": "gpt2", "eos_token_id": 1}'}).items():
        (copy / name).write_bytes(content)
    first, second = (
        [*tokenizer.start, *tokenizer.encode([TextChunk("", text, True)])[0].tolist(), *tokenizer.end]
        for tokenizer in (original, load_tokenizer(str(copy)))
    )
    assert first == second
    return first


@pytest.mark.parametrize(
    "configs",
    [
        {
            "tokenizer_config": {
                "added_tokens_decoder": {"401": {"content": "<b>"}, "400": {"content": "<a>"}, "0": END},
                "eos_token": "<end>",
            },
            "special_tokens_map": {"eos_token": "<a>"},
        },
        {"added_tokens": {"<b>": 401, "<a>": 400}, "special_tokens_map": {"eos_token": END}},
        {"tokenizer_config": {"eos_token": "<b>"}, "special_tokens_map": {"eos_token": "<end>", "pad_token": "<a>"}}
        | {"added_tokens": {"<b>": 401, "<a>": 400}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>"], "pad_token": "<a>", "eos_token": "<end>"}},
        {"tokenizer_config": {"extra_special_tokens": {"b_token": "<b>"}, "a_token": "<a>", "eos_token": "<end>"}},
    ],
)
def test_added_tokens_come_from_every_config(folder_of, configs):
    assert document(folder_of("byte_level", **configs), "<a><b>") == [NEW, NEW + 1, 0]


@pytest.mark.parametrize(
    ("base", "configs", "expected"),
    [
        ("byte_level", {"config": {"eos_token_id": 0}}, [0]),
        ("byte_level", {"config": {"eos_token_id": 50}}, []),  # An ordinary letter.
        ("byte_level", {"tokenizer_config": {"eos_token": "<new>"}}, [NEW]),
        ("prefixed", {"config": {"eos_token_id": 0}, "generation_config": {"eos_token_id": [2, 0]}}, [1, 2]),
        ("prefixed", {"config": {"model_type": "llama", "eos_token_id": 1}}, [1, 2]),
        ("prefixed", {"tokenizer_config": {"tokenizer_class": "LLaMATokenizer", "eos_token": ""}}, [1, 2]),
        ("prefixed", {"tokenizer_config": {"eos_token": "</s>", "add_bos_token": False}}, [1, 2]),
    ],
)
def test_the_end_of_a_document(folder_of, base, configs, expected):
    assert document(folder_of(base, **configs), "") == expected


@pytest.mark.parametrize(("legacy", "after"), [(False, [71, 74, 66]), (True, [113, 74, 66])])
def test_an_early_llama_is_rebuilt_as_transformers_does(folder_of, legacy, after):
    folder = folder_of("prefixed", tokenizer_config={"tokenizer_class": "LlamaTokenizer", "legacy": legacy})
    assert document(folder, " lead</s>two") == [1, 174, 136, 2, *after, 2]


def test_gpt2s_prefix_space_is_applied(folder_of, data_dir):
    folder = folder_of("byte_level", tokenizer_config={"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True})
    (spaced,) = load_tokenizer(str(data_dir / "tokenizers" / "byte_level")).encode([TextChunk("", " the", True)])
    assert document(folder, "the")[: len(spaced)] == spaced.tolist()


def test_splitting_special_tokens_is_refused(folder_of):
    with pytest.raises(ValueError, match="split_special_tokens is not implemented"):
        load_tokenizer(str(folder_of("byte_level", tokenizer_config={"split_special_tokens": True})))


def test_all_of_its_files_are_kept_and_none_of_the_models(folder_of):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    folder = folder_of("byte_level", tokenizer_config=settings, config={}, vocab={}, chat_template={})
    (folder / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/tools.jinja", "chat_template.jinja", "tokenizer.model", "merges.txt"):
        (folder / name).write_text(name)
    expected = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    del expected["config.json"]
    (folder / "model.safetensors").touch()
    assert load_tokenizer(str(folder)).files == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [("[" * 100_000, "is nested too deeply"), ("[]", "is not a JSON object")],
    ids=["deep", "list"],
)
def test_a_bad_config_is_named(folder_of, content, message):
    ((folder := folder_of("byte_level")) / "tokenizer_config.json").write_text(content)
    with pytest.raises(ValueError, match=rf"tokenizer_config\.json {message}"):
        load_tokenizer(str(folder))


def test_a_gated_model_says_to_log_in(monkeypatch):
    download = mock.Mock(side_effect=GatedRepoError("401", response=mock.MagicMock()))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(ValueError, match=r"some/model is gated.*`hf auth login`"):
        load_tokenizer("some/model", "abc")
    assert download.call_args.kwargs["revision"] == "abc"
