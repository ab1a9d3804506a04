"""The files of a model's folder: from the hub, in odd forms, damaged, and written to a disk that fills."""

import contextlib
import errno
import json
import os
import resource
import shutil
import types
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from huggingface_hub import errors

from jaxmuon.models import load_pretrained, save_pretrained
from jaxmuon.models.hf import companion_files, pretrained_config, with_special_tokens
from jaxmuon.models.hf.writing import Tensor, write_folder

INDEX, EMBEDDING = "model.safetensors.index.json", "model.embed_tokens.weight"


@pytest.fixture
def folder(data_dir, tmp_path):
    return shutil.copytree(data_dir / "llama", tmp_path / "model", ignore=shutil.ignore_patterns("*.npz", "cases*"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_a_shard(folder, name):
    """Moves the weights to a file of that name, and lists them in an index."""
    tensors = safetensors.numpy.load_file((folder / "model.safetensors").rename(folder / name))
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, name)}))
    return tensors


def test_the_generation_config_is_kept(folder, tmp_path):
    assert companion_files(str(folder)) == {}
    edit(folder / "config.json", temperature=0.5, top_k=None, bos_token_id=None, eos_token_id=[2, 3], pad_token_id=0)
    save_pretrained(load_pretrained(folder), tmp_path / "saved")
    saved = tmp_path / "saved" / "generation_config.json"
    assert json.loads(saved.read_text()) == {"temperature": 0.5, "eos_token_id": [2, 3], "pad_token_id": 0}

    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 11]}')
    save_pretrained(nnx.jit(lambda model: model)(load_pretrained(folder)), tmp_path / "saved")
    assert saved.read_text() == '{"eos_token_id": [2, 11]}'


def test_a_changed_stop_token_goes_into_the_generation_config(folder):
    files, config = {"generation_config.json": b'{"eos_token_id": [2, 3], "top_k": 5}'}, pretrained_config(str(folder))
    assert with_special_tokens(files, config, config) == files
    (changed,) = with_special_tokens(files, config, config.model_copy(update={"eos_token_id": 7})).values()
    assert json.loads(changed) == {"eos_token_id": 7, "top_k": 5}


def test_a_save_replaces_the_models_own_files_and_leaves_the_others(tmp_path):
    tensors = [Tensor("one", np.ones(1), np.dtype("f4"))]
    files = {"config.json": b"{}", "generation_config.json": b"{}", "templates/a": b"old", "templates/b": b"old"}
    write_folder(tensors, files, tmp_path, shard_bytes=4)
    write_folder(tensors, {"config.json": b"{}", "templates/a": b"new"}, tmp_path, shard_bytes=4)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "templates"]
    assert contents(tmp_path / "templates") == {"a": b"new", "b": b"old"}


def test_a_tied_weight_loads_under_the_name_of_the_head(folder):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    del tensors[EMBEDDING]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"has no tensor {EMBEDDING}"):
        load_pretrained(folder)
    edit(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(load_pretrained(folder).embed.embedding[...], tensors["lm_head.weight"])


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as the hub's cache does, by links to blobs. Its main branch moves on with each request."""
    requests = []

    def download(name, revision, allow_patterns, **_):
        requests.append(revision)
        commit = {None: f"{len(requests):040}", "v1": "a" * 40}.get(revision, revision)
        (snapshot := tmp_path / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        for blob in {path for pattern in allow_patterns for path in folder.glob(pattern)}:
            with contextlib.suppress(FileExistsError):
                (snapshot / blob.name).symlink_to(f"../../model/{blob.name}")
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return requests


@pytest.mark.parametrize(("revision", "commit"), [(None, f"{1:040}"), ("v1", "a" * 40)])
def test_all_files_come_from_the_one_commit(revision, commit, hub, folder):
    as_a_shard(folder, "weights[0].safetensors")
    assert load_pretrained("org/model", revision=revision).config.revision == commit
    assert (hub[0], set(hub[1:])) == (revision, {commit})


def test_a_folder_has_no_revision(folder):
    assert pretrained_config(str(folder)).revision is None
    with pytest.raises(ValueError, match="is a folder, which has none"):
        load_pretrained(folder, revision="main")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "private.*hf auth login"),
        (errors.RevisionNotFoundError, "has no revision 'v1'"),
    ],
)
def test_the_hubs_refusals_say_how_to_go_on(kind, message, monkeypatch):
    error = kind("401 Client Error.", response=types.SimpleNamespace(headers={}, request=None))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(ValueError, match=message):
        load_pretrained("org/model", revision="v1")


def test_an_index_may_name_only_files_in_its_folder(folder, tmp_path):
    tensors = as_a_shard(folder, "../outside.safetensors")
    for name in ("../outside.safetensors", str(tmp_path / "outside.safetensors"), "", "a\0b"):
        edit(folder / INDEX, weight_map=dict.fromkeys(tensors, name))
        with pytest.raises(ValueError, match="only files in its own folder"):
            load_pretrained(folder)
    for places in (None, [], {}, {EMBEDDING: ["a"]}):
        edit(folder / INDEX, weight_map=places)
        with pytest.raises(ValueError, match="needs a weight_map"):
            load_pretrained(folder)
    os.truncate(folder / INDEX, 2**26 + 1)
    with pytest.raises(ValueError, match="larger than its limit"):
        load_pretrained(folder)


def test_the_index_decides_between_two_tensors_of_one_name(folder):
    tensors = as_a_shard(folder, "b.safetensors")
    safetensors.numpy.save_file({EMBEDDING: 2 * tensors[EMBEDDING]}, folder / "a.safetensors")
    edit(folder / INDEX, weight_map=dict.fromkeys(tensors, "b.safetensors") | {EMBEDDING: "a.safetensors"})
    np.testing.assert_array_equal(load_pretrained(folder).embed.embedding[...], 2 * tensors[EMBEDDING])


@pytest.mark.parametrize("name", ["", "config.json", "generation_config.json", INDEX, "shard.safetensors"])
def test_a_loop_of_links_is_named(name, folder):
    as_a_shard(folder, "shard.safetensors")
    with contextlib.suppress(FileNotFoundError):
        (folder / name).rename(folder.with_name("moved"))
    (folder / name).symlink_to(folder / name)
    with pytest.raises(ValueError, match=f"{name} is.* a link that leads to no"):
        load_pretrained(folder)


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("size", "count", "text", "name"), [(999, 1, 2, ""), (1, 99, 2, INDEX), (1, 1, 9999, "config.json")]
)
def test_a_full_disk_is_named_and_loses_no_model(size, count, text, name, folder):
    before, tensors = contents(folder), [Tensor(str(n), np.ones(size), np.dtype("f4")) for n in range(count)]
    with pytest.raises(OSError, match="File too large") as failure, files_of_at_most(1000):
        write_folder(tensors, {"config.json": b" " * text}, folder, shard_bytes=1)
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(folder / name))
    assert contents(folder) == before


def test_a_killed_save_leaves_no_mix_of_two_models_and_the_next_clears_up(folder):
    model, replace = load_pretrained(folder), Path.replace
    save_pretrained(model, folder, max_shard_bytes=20_000)
    before = contents(folder)

    def die_after_one_file(path, target):
        if len([*path.parent.iterdir()]) < len(before):
            raise KeyboardInterrupt
        return replace(path, target)

    no_cleanup = mock.patch("shutil.rmtree")
    with no_cleanup, mock.patch.object(Path, "replace", die_after_one_file), pytest.raises(KeyboardInterrupt):
        save_pretrained(model, folder, max_shard_bytes=20_000)
    assert any(folder.glob(".*"))
    with pytest.raises(ValueError, match=r"has no config\.json"):
        load_pretrained(folder)
    save_pretrained(model, folder, max_shard_bytes=20_000)
    assert contents(folder) == before
