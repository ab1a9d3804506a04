"""A run's data when it resumes: the same tokens, whatever has changed in the reader or on the hub."""

import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest

from jaxmuon.data import corpus
from jaxmuon.training.checkpoint.manifest import Manifest
from jaxmuon.training.config.files import load_config
from jaxmuon.training.dataset import Dataset
from jaxmuon.training.folder import RunFolder

FILES = {
    "set/README.md": "A card",
    "set/more.csv": "text\nSkipped in a folder\n",
    "set/test.jsonl": '{"body": "The <turn> test"}',
    "set/train.jsonl": '{"body": "Each step moves it"}',
    "named.csv": "id,body\n1,Read as text\n",
    "tokenizer/added_tokens.json": '{"<turn>": 400}',
    "tokenizer/config.json": '{"eos_token_id": 0}',
}


@pytest.fixture(autouse=True)
def files(data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    shutil.copy(data_dir / "tokenizers" / "byte_level" / "tokenizer.json", "tokenizer")


def config_with(*overrides):
    return load_config("glm5-tiny", ["model.vocab_size=512", "data.seq_len=2", "data.text_key=body", *overrides])


def checkpoint_of(config, sources):
    return mock.Mock(Manifest, data=sources, origin=None, stored_config=lambda: config)


def test_a_run_of_the_first_release_keeps_its_tokens():
    """The digest and the cached pair's name are what version 0.1.0 gave."""
    config = config_with("data.path=[set, named.csv]", "data.tokenizer=tokenizer")
    sources = [{"sha256": "65dddc9ef2a12e8a1e2e0f421d0e32d31083bbbdde0bed28c75a8213ee71f17a", "share": 1.0}]
    for _ in range(2):  # The second time, from a checkpoint that this version wrote.
        data = Dataset(config, RunFolder("run"), checkpoint_of(config, sources))
        assert data.identity[0]["sha256"] == sources[0]["sha256"]
        assert Path("run/cache/tokens/66469fce9f35b80cbe89e93bd6da8299.idx").exists()
        sources = json.loads(json.dumps(data.after(1)))
    with pytest.raises(ValueError, match=r"set/more\.csv, line 1 has no 'body'"):  # Today's rules read it.
        Dataset(config, RunFolder("run"))


def test_a_new_run_does_not_take_tokens_that_the_earlier_rules_cached():
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "x", "pad_token": "<turn>"}))
    for name in ("added_tokens.json", "config.json"):  # Both rules then store the same files.
        Path("tokenizer", name).unlink()
    config = config_with("data.path=set/test.jsonl", "data.tokenizer=tokenizer")
    earlier = Dataset(config, RunFolder("run"), checkpoint_of(config, [{}]))
    assert Dataset(config, RunFolder("run")).identity != earlier.identity


def test_an_edit_on_the_hub_does_not_change_a_resumed_run(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "tokenizer")
    config, folder = config_with("data.path=set/test.jsonl", "data.tokenizer=some/model"), RunFolder("run")
    begun = Dataset(config, folder)
    folder.tokenizer.mkdir()
    for name, content in begun.tokenizer.files.items():
        (folder.tokenizer / name).write_bytes(content)
    shutil.rmtree(folder.tokens)
    Path("tokenizer/added_tokens.json").unlink()
    assert Dataset(config, folder, checkpoint_of(config, begun.after(1))).identity == begun.identity
    assert Dataset(config, folder).identity != begun.identity


def test_nulls_are_reported_from_the_cache_too(monkeypatch):
    Path("a.jsonl").write_text('{"body": null}\n{"body": "Some text"}')
    for _ in range(2):
        (description,) = Dataset(config_with("data.path=a.jsonl"), RunFolder("run")).descriptions
        assert description.endswith("1 read as json; skipped 1 whose text is null")
        monkeypatch.setattr(corpus, "prepare", None)


def test_the_text_key_is_never_ignored():
    with pytest.raises(ValueError, match=r"README\.md would be read as plain text, which has no 'body'"):
        Dataset(config_with("data.path=set/README.md"), RunFolder("run"))
