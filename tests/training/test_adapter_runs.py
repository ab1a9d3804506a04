"""Runs with adapters: what they store, and how they resume, branch and are exported."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from runs import DATA, assert_same_course, read_metrics, saved_weights

from jaxmuon.cli import main
from jaxmuon.data import ByteTokenizer
from jaxmuon.models import load_pretrained
from jaxmuon.models.weights import variables_by_path

SETTINGS = "steps=4 checkpoint.every=2 mesh.stage=1 data.seq_len=16 batch.size=4 optimizer.warmup_steps=0 trackers=[]"


def train(folder, *overrides):
    main(["train", "glm5-tiny", *SETTINGS.split(), f"data.path={DATA}/layouts.txt", f"output_dir={folder}", *overrides])
    return read_metrics(folder)


def weights_of(folder):
    return {path: np.asarray(x[...]) for path, x in variables_by_path(load_pretrained(folder)).items()}


def change_a_weight(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    base = shutil.copytree(DATA / "llama", root / "base")
    for name, content in ByteTokenizer().files.items():
        (base / name).write_bytes(content)
    train(root / "run", f"model.pretrained={base}", "lora.rank=4")
    return root / "run"


@pytest.mark.slow
def test_both_exports_are_the_base_plus_what_the_checkpoint_holds(tuned, tmp_path):
    factors = saved_weights(tuned, 4)
    assert {path[-6:] for path in factors} == {"lora_a", "lora_b"}
    expected = weights_of(DATA / "llama")
    for path in (path for path in factors if path.endswith("lora_a")):
        change = 2 * factors[path] @ factors[path.replace("lora_a", "lora_b")]
        assert np.abs(change).max() > 1e-4
        expected[path.replace("adapter/lora_a", "kernel")] = expected[path.replace("adapter/lora_a", "kernel")] + change
    main(["export", str(tuned), f"{tmp_path}/merged"])
    main(["export", str(tuned), f"{tmp_path}/adapter", "--adapter"])
    assert not (tmp_path / "adapter" / "config.json").exists()
    for name in ("merged", "adapter"):
        for path, weight in weights_of(tmp_path / name).items():
            np.testing.assert_allclose(weight, expected[path], atol=1e-6, err_msg=path)

    other = shutil.copytree(DATA / "llama", tmp_path / "other")
    change_a_weight(other)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(other)}))
    with pytest.raises(ValueError, match="an adapter of another base"):
        load_pretrained(config.parent)


@pytest.mark.slow
def test_a_run_finds_a_base_that_has_moved_and_refuses_another(tuned, tmp_path):
    run, base = shutil.copytree(tuned, tmp_path / "run"), tuned.with_name("base")
    shutil.rmtree(run / "checkpoints" / "4")
    settings = f"model.pretrained={base}", "lora.rank=4"
    moved = base.rename(tuned.with_name("moved"))
    try:
        with pytest.raises(SystemExit, match=r"holds only adapters, and their base .* is gone"):
            train(run, *settings)
        change_a_weight(shutil.copytree(moved, run / "base"))
        with pytest.raises(SystemExit, match="adapters are of another base"):
            train(run, *settings)
        shutil.rmtree(run / "base")
        (run / "base").symlink_to(moved)
        with pytest.raises(SystemExit, match=r"lora\.rank is 8, but the checkpoint"):
            train(run, *settings, "lora.rank=8")
        assert_same_course(train(run, *settings), read_metrics(tuned))
    finally:
        moved.rename(base)


@pytest.mark.slow
def test_branches_add_keep_change_and_merge_adapters(tuned, tmp_path, capsys):
    """Each starts from the very model with which its parent ended."""
    parent = tuned
    for name, overrides in {
        "same": ["mesh.stage=2"],
        "other": ["lora.rank=2", "optimizer.name=muon"],
        "full": ["lora.rank=null"],
        "new": ["lora.rank=2"],
    }.items():
        lines = train(tmp_path / name, f"init_from={parent}", "steps=1", *overrides)
        assert lines[0]["initial_eval_loss"] == pytest.approx(read_metrics(parent)[-1]["eval_loss"], rel=1e-5), name
        assert (tmp_path / name / "base").exists() == (name in ("other", "new"))
        parent = tmp_path / name
    shutil.rmtree(tmp_path / "full")
    main(["export", str(parent), f"{tmp_path}/adapter", "--adapter"])
    losses = []
    for model in (parent, tmp_path / "adapter"):
        capsys.readouterr()
        main(["eval", str(model), f"data.path={DATA}/layouts.txt", "data.seq_len=16", "batch.size=16", "--json"])
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("", "no trained weights to adapt"), (f"model.pretrained={DATA}/llama model.vocab_size=300", "leave untrained")],
)
def test_mistakes_are_named_before_anything_compiles(tmp_path, overrides, message, no_compiling):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path / "run", "lora.rank=2", *overrides.split())


def test_a_run_without_adapters_exports_none(tmp_path):
    with pytest.raises(SystemExit, match="has no adapters"):
        main(["export", str(shutil.copytree(DATA / "run-v2", tmp_path / "run")), f"{tmp_path}/out", "--adapter"])
