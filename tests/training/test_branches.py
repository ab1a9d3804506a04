"""Runs in phases: budgets, milestones, named validation sources, and branches with `init_from`."""

import json
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from runs import COMMAND, DATA, assert_same_course, read_metrics, saved_steps

from jaxmuon.cli import main
from jaxmuon.data.text.megatron import TokenFile
from jaxmuon.data.text.pair_writer import write_pair
from jaxmuon.training.config.files import load_config
from jaxmuon.training.trainer import open_trainer

MODEL = "model.model_type=llama model.hidden_size=16 model.num_hidden_layers=1 model.vocab_size=1024"
RUN = "steps=6 mesh.stage=1 data.seq_len=8 batch.size=4 batch.microbatches=1 optimizer.warmup_steps=2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Sources in which no token comes twice."""
    root = tmp_path_factory.mktemp("phases")
    for name, tokens in {"a": range(401), "b": range(401, 802), "c": range(802, 1024)}.items():
        write_pair(root / name, [(np.array(tokens), True)], 1024)
    return root


def settings(root, folder, *overrides):
    return [*RUN.split(), f"data.path={{{root}/a: 2, {root}/b: 1}}", f"output_dir={folder}", *overrides]


@pytest.fixture(scope="module")
def parent(root):
    saving = "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.keep_every=2", f"eval.data.other={root}/c"
    main(["train", "glm5-tiny", *MODEL.split(), *settings(root, root / "parent", *saving)])
    return root / "parent"


def targets_of(overrides):
    """Those of all a run's steps. Nothing is compiled."""
    with open_trainer(load_config("glm5-tiny", overrides)) as run:
        batches = run._data.batches(np.arange)
        return [x for step in range(run._total_steps) for x in batches[step][:, 1:].ravel().tolist()]


def test_milestones_are_never_dropped(parent):
    assert saved_steps(parent) == [2, 4, 6]


def test_a_named_source_is_scored_apart_and_as_eval_scores_it(root, parent, capsys):
    last = read_metrics(parent)[-1]
    main(["eval", str(parent), f"data.path={root}/c", "--json"])
    score = json.loads(capsys.readouterr().out)
    assert last["eval_tokens/other"] == score["tokens"] == 221
    assert last["eval_loss/other"] == pytest.approx(score["loss"], rel=1e-6)
    assert score["trained_fraction"] == 0
    assert last["eval_loss/other"] != pytest.approx(last["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_eval_makes_the_devices_for_a_mesh(root, parent):
    """It takes a process in which nothing has started JAX yet."""
    command = [*COMMAND, "eval", str(parent), f"data.path={root}/c", "mesh.data=3", "--json"]
    score = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert score["loss"] == pytest.approx(read_metrics(parent)[-1]["eval_loss/other"], rel=1e-6)


def test_with_nothing_changed_a_branch_goes_on_as_its_parent_did(root, parent, tmp_path):
    """It also resumes once the parent is gone, and keeps its milestones without being asked again."""
    copy, branch = shutil.copytree(parent, tmp_path / "copy"), tmp_path / "branch"
    saving = "checkpoint.keep=1", "checkpoint.keep_every=3"
    main(["train", "glm5-tiny", *settings(root, branch, f"init_from={copy}/checkpoints/2", *saving)])
    lines = read_metrics(branch)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert_same_course(lines[:4], read_metrics(parent)[2:])

    shutil.rmtree(copy)
    shutil.rmtree(branch / "checkpoints" / "6")
    main(["train", str(branch / "config.yaml"), "checkpoint.keep_every=null"])
    assert_same_course(read_metrics(branch), lines)
    assert saved_steps(branch) == [3, 6]


@pytest.mark.parametrize(
    "changes",
    [
        "batch.size=6 steps=4",
        "data.seq_len=4 steps=12",
        "data.seq_len=16 steps=2 model.rope_parameters.rope_theta=1e5",
        "seed=1",
        "data.path={{{0}/c: 1, {0}/b: 1, {0}/a: 1}}",
    ],
)
def test_a_branch_repeats_no_token_of_its_parents(root, parent, tmp_path, changes):
    changes = [changes.format(root)] if "path" in changes else changes.split()
    before = targets_of(settings(root, tmp_path / "again", *MODEL.split()))
    after = targets_of(settings(root, tmp_path / "branch", f"init_from={parent}", *changes))
    assert len(set(before + after)) == len(before) + len(after) > len(before)


@pytest.mark.slow
def test_a_third_phase_goes_back_to_a_source_that_the_second_left_out(root, parent, tmp_path):
    second = f"init_from={parent}", f"data.path={root}/a", "data.seq_len=4", "optimizer.schedule=linear", "steps=4"
    main(["train", "glm5-tiny", *settings(root, tmp_path / "second", *second, "optimizer.warmup_steps=0")])
    rates = [line["learning_rate"] for line in read_metrics(tmp_path / "second")]
    assert (rates[0], rates[-1]) == pytest.approx((5e-3, 1e-3))
    phases = [MODEL.split(), second, [f"init_from={tmp_path}/second", "data.seq_len=4"]]
    targets = [x for own in phases for x in targets_of(settings(root, tmp_path / "unused", *own))]
    assert len(set(targets)) == len(targets) == 192 + 64 + 96


@pytest.mark.slow
def test_a_branch_of_the_first_release_goes_on_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "run-v1", tmp_path / "run"))
    tokens = TokenFile(DATA / "megatron" / "uint16.idx")
    write_pair(tmp_path / "tokens", [(tokens.read(0, tokens.length) % 256, True)], 256)
    main(["train", "config.yaml", "mesh.stage=1", "init_from=.", "output_dir=../branch"])
    with open("continued.jsonl") as file:
        expected = [*map(json.loads, file)]
    assert_same_course(read_metrics(tmp_path / "branch")[: len(expected)], expected)


def test_a_branch_does_not_take_a_recipes_demonstration_data(parent, tmp_path):
    with pytest.raises(SystemExit, match=r"data\.path is not set"):
        main(["train", "glm5-tiny", f"init_from={parent}", f"output_dir={tmp_path}/branch"])


def test_a_longer_budget_after_the_decay_gives_the_command_that_branches_from_before_it(root, parent, tmp_path):
    with pytest.raises(SystemExit, match=r"decayed to 0\.001, and a budget of 60 steps would make it jump") as raised:
        main(["train", str(parent / "config.yaml"), "steps=60"])
    advice, _, command = str(raised.value).partition(": jaxmuon train ")
    assert advice.endswith("Branch from step 2, before the decay")
    config, *overrides = shlex.split(command)
    with open_trainer(load_config(config, [*overrides, f"output_dir={tmp_path}/longer"])) as run:
        assert (run._total_steps, run._start.parent_checkpoint.step, run._train_step.spec.optimizer.warmup_steps) == (
            58,
            2,
            0,
        )
    with pytest.raises(SystemExit, match="In place of its budget, give this command: init_from="):
        main(["train", str(parent / "config.yaml"), "steps=60", "optimizer.weight_decay=0"])


@pytest.mark.slow
def test_the_last_stable_step_and_the_end_of_a_finished_run_are_kept(root, tmp_path):
    schedule = "optimizer.schedule=wsd optimizer.decay_fraction=0.5 checkpoint.keep=1 checkpoint.every=1"
    command = ["train", "glm5-tiny", *MODEL.split(), *settings(root, tmp_path, *schedule.split())]
    main(command)
    assert saved_steps(tmp_path) == [3, 6]
    main([*command, "steps=9", "optimizer.schedule=constant", "optimizer.learning_rate=1e-3"])
    assert saved_steps(tmp_path) == [3, 6, 9]


@pytest.mark.parametrize(
    ("budget", "steps"), [("tokens=1e2", 4), ("tokens=96", 3), ("epochs=1", 24), ("epochs=0.1", 3)]
)
def test_a_budget_takes_the_fewest_steps_that_cover_it(root, tmp_path, budget, steps):
    overrides = [x for x in settings(root, tmp_path / "run", *MODEL.split(), budget) if x != "steps=6"]
    assert len(targets_of(overrides)) == 32 * steps


def test_a_branch_keeps_its_parents_tokenizer(root, parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "copy")
    shutil.copytree(DATA / "tokenizers" / "byte_level", copy / "tokenizer", dirs_exist_ok=True)
    branch = settings(root, tmp_path / "branch", f"init_from={copy}")
    with pytest.raises(ValueError, match=r"data.tokenizer is bytes, but its token \d+ is not the one"):
        targets_of([*branch, "data.tokenizer=bytes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.hidden_size=32", "model.hidden_size is 32, but the checkpoint of init_from has 16"),
        ("optimizer.name=adamw", "init_from carries over the state of muon"),
        ("output_dir={}", "which is output_dir too"),
        ("init_from={}/checkpoints/3", "no checkpoint of step 3, only of 2, 4, 6"),
        ("model.vocab_size=2000", "To grow the vocabulary, export"),
        ("init_from={}/tensorboard", "neither a run's folder nor one of its checkpoints"),
        (f"model.pretrained={DATA}/llama", "but the checkpoint of init_from has|the weights come from init_from"),
        ("epochs=1", "steps and epochs each say how long the run is"),
    ],
)
def test_mistakes_are_refused_before_anything_compiles(root, parent, tmp_path, change, message, no_compiling):
    with pytest.raises(SystemExit, match=message):
        main(["train", "glm5-tiny", *settings(root, tmp_path / "run", f"init_from={parent}", change.format(parent))])
    assert not (tmp_path / "run").exists()
