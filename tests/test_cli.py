import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from jaxmuon.cli import main
from jaxmuon.data.text import byte_entropy, read_standard_library

TEXT = Path(__file__)
SMALL = (
    "steps=6 checkpoint.every=2 eval.every=4 mesh.stage=2 model.num_hidden_layers=1 model.first_k_dense_replace=0 "
    "data.seq_len=16 batch.size=4 batch.microbatches=2 optimizer.lr_ratio.embed/*=0"
)


def train(folder, *overrides):
    main(["train", "glm5-tiny", *SMALL.split(), f"output_dir={folder}", f"data.path={TEXT}", *overrides])


def read_metrics(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert all(line.pop("tokens_per_second") > 0 for line in lines)
    return lines


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a run")
    train(folder)
    return folder


def test_metrics_have_one_line_a_step(finished):
    lines = read_metrics(finished)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in lines if "eval_loss" in line] == [4, 6]
    assert lines[0].keys() >= {"loss", "lm_loss", "mtp_loss", "grad_norm", "learning_rate"}


def test_the_manifest_finds_each_weight_and_a_ratio_of_zero_keeps_one(finished):
    with ocp.training.Checkpointer(finished / "checkpoints") as checkpointer:
        places = checkpointer.metadata(6).custom_metadata["places"]
        early, late = (jax.device_get(checkpointer.load(step)["params"]) for step in (2, 6))
    assert places["embed/embedding"] == {"stack": "tied/embed/embedding", "stage": None, "slot": None}
    assert early["tied/embed/embedding"].tobytes() == late["tied/embed/embedding"].tobytes()
    place = places["mtp/projection/eh_proj/kernel"]
    assert np.all((early[place["stack"]] != late[place["stack"]])[place["stage"], place["slot"]])
    assert not late[place["stack"]][1 - place["stage"]].any()  # Padding.


def test_the_same_command_resumes_to_the_same_numbers(finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "killed")
    for step in (4, 6):
        shutil.rmtree(folder / "checkpoints" / str(step))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train(folder)
    assert "Resuming from step 2" in capsys.readouterr().out
    assert read_metrics(folder) == read_metrics(finished)
    train(folder)
    assert "already done" in capsys.readouterr().out


@pytest.fixture
def no_compiling():
    def refuse(event, duration, **_):
        assert "backend_compile" not in event

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(refuse)
    yield
    jax.monitoring.unregister_event_duration_listener(refuse)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed is 1, but the checkpoint .* Set seed to 0"),
        ("mesh.stage=1", "Set mesh.stage to 2"),
        ("model.index_topk=3", "Set model.index_topk to 32"),
        ("data.path=null", "other text"),
        ("steps=5", "Set steps to 6 or more"),
    ],
)
def test_resuming_as_another_run_is_refused(finished, override, message, no_compiling):
    before = (finished / "config.yaml").read_text(), read_metrics(finished)
    with pytest.raises(SystemExit, match=message):
        train(finished, override)
    assert ((finished / "config.yaml").read_text(), read_metrics(finished)) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.learnig_rate=1", "optimizer.learnig_rate is not a setting. Did you mean optimizer.learning_rate?"),
        ("optimiser.name=muon", "Did you mean optimizer?"),
        ("seq_len=8", "Did you mean data.seq_len?"),
        ("lr=1", "Did you mean optimizer.learning_rate?"),
        ("extends=other", "extends cannot be overridden"),
        ("data.path=~nobody-here/book.txt", "does not exist"),
        ("steps", "must be KEY=VALUE"),
        ("steps=ten", "steps is 'ten', but should be a valid integer. For example, steps=200 would work."),
        ("mesh.stage=two", "mesh.stage is 'two'"),
        ("mesh.tensor=3", "data.seq_len is 16, which does not divide among mesh.tensor = 3"),
        ("mesh.expert=2", "mesh.expert is 2, but must be 1, or mesh.tensor = 1 times a divisor of mesh.data = 1"),
        ("optimizer.frozen.*=true", "freezes every weight"),
        ("--processes=2", "--coordinator, --processes and --process-id go together"),
        ("optimizer.lr_ratio.head/*=-1", "optimizer.lr_ratio.head/* is -1"),
        ("optimizer.lr_ratio.layer/0/*=0", "matches no parameter. The closest that does is 'layers/0/*'."),
        ("data.path=absent.txt", "data.path: absent.txt does not exist."),
        ("data.seq_len=100000", "or set data.seq_len to"),
        ("batch.size=5", "Set batch.size to 6."),
        ("mesh.stage=3", "Set mesh.stage to 2"),
        ("model.n_group=3", "model.n_routed_experts is 8, which does not divide into n_group = 3"),
        ("model.vocab_size=100", "Set it to 256."),
    ],
)
def test_a_mistake_gets_one_line_before_anything_compiles(tmp_path, override, message, no_compiling):
    with pytest.raises(SystemExit) as stopped:
        train(tmp_path / "run", override)
    (line,) = stopped.value.code.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_file_that_the_user_wrote_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("extends: glm5-tiny")
    with pytest.raises(SystemExit, match="would overwrite"):
        train(tmp_path)


@pytest.mark.slow
def test_a_run_that_diverges_stops_and_saves_nothing_bad(tmp_path):
    with pytest.raises(SystemExit, match="is nan at step"):
        train(tmp_path, "optimizer.learning_rate=1e30", "optimizer.name=adamw")
    assert not list((tmp_path / "checkpoints").glob("[0-9]*"))


@pytest.mark.slow
def test_the_recipe_learns_more_than_byte_frequencies(tmp_path):
    command = [Path(sys.executable).with_name("jaxmuon"), "train", "glm5-tiny"]
    assert "standard library" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert read_metrics(tmp_path / "runs" / "glm5-tiny")[-1]["eval_loss"] < byte_entropy(read_standard_library()) - 0.5
