"""A run that goes wrong keeps a checkpoint to go back to, and says so each time. So does one whose disk fills."""

import math
import shutil
import signal
import sys
from pathlib import Path

import pytest
from runs import DATA, arguments, read_metrics, saved_steps, train

from jaxmuon import training
from jaxmuon.cli import main
from jaxmuon.training.checkpoint.health import GoodStep, latest_good
from jaxmuon.training.cluster.logger import log, logging_to_console
from jaxmuon.training.monitoring.tensorboard import TensorBoardTracker
from jaxmuon.training.run_folder import RunFolder

PLAIN = "mesh.stage=1", "optimizer.name=adamw", "checkpoint.keep=1"
FULL = Path("/dev/full")
needs_a_full_device = pytest.mark.skipif(not FULL.exists(), reason="Only Linux has one.")


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("begun"), *PLAIN, "steps=2")
    return folder


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "run")


def train_until_signal(folder, *overrides):
    """Stops after the second step, which has started by when the first is reported."""
    with pytest.raises(SystemExit, match="143"):
        training.train(
            *arguments(folder, *PLAIN, *overrides)[1:], on_step=lambda _: signal.raise_signal(signal.SIGTERM)
        )


def test_a_checkpoint_is_good_unless_its_loss_has_leapt():
    good = GoodStep(10, 2.0)
    assert [latest_good(good, 20, loss).step for loss in (1.5, 2.9, 3.1, math.inf, math.nan)] == [20, 20, 10, 10, 10]
    assert [latest_good(None, 20, loss) for loss in (9.0, math.nan)] == [GoodStep(20, 9.0), None]
    assert latest_good(latest_good(good, 20, 2.9), 30, 3.8).step == 20


@pytest.mark.slow
def test_a_run_that_diverges_stops_and_says_so_ever_after(folder, tmp_path, capsys):
    ruinous = *PLAIN, "optimizer.learning_rate=1e38", "optimizer.weight_decay=1e38", "steps=20", "checkpoint.every=20"
    with pytest.raises(SystemExit, match="not finite in 5 steps in a row, up to step 8"):
        train(folder, *ruinous)
    assert [(line["loss"], line["skipped"]) for line in read_metrics(folder)[3:]] == [(None, True)] * 5
    assert (saved_steps(folder), capsys.readouterr().out.count("skipped")) == ([2], 5)
    with pytest.raises(SystemExit, match="not finite at step 3, so the run stops"):
        train(folder, *ruinous, "checkpoint.every=1")

    train_until_signal(folder, *ruinous)
    assert "checkpoint 4 may be ruined" in capsys.readouterr().out
    for steps in (20, 4):
        with pytest.raises(SystemExit, match="checkpoint 4 may be ruined"):
            train(folder, *PLAIN, f"steps={steps}")
    assert saved_steps(folder) == [2, 4]
    with pytest.raises(SystemExit, match=r"may be ruined.*Choose a checkpoint with --step"):
        main(["export", str(folder), str(tmp_path / "out")])
    main(["export", str(folder), str(tmp_path / "out"), "--step", "2"])


@pytest.mark.slow
def test_a_last_step_that_leaves_the_loss_finite_and_the_weights_huge_is_ruin(folder):
    for _ in range(2):
        with pytest.raises(SystemExit, match="checkpoint 3 may be ruined"):
            train(folder, *PLAIN, "optimizer.learning_rate=1e30", "steps=3")
        assert saved_steps(folder) == [2, 3]


@pytest.mark.slow
def test_a_collapse_with_every_number_finite_keeps_the_last_good_checkpoint(folder, capsys):
    collapsing = *PLAIN, "optimizer.learning_rate=3", "steps=10"
    train_until_signal(folder, *collapsing)
    assert saved_steps(folder) == [2, 4]
    train(folder, *collapsing)
    assert saved_steps(folder) == [2, 10]
    assert "so checkpoint 2 is kept" in capsys.readouterr().out
    train(folder, *collapsing)
    main(["export", str(folder), str(folder / "out")])
    assert capsys.readouterr().out.count("at step 10, so checkpoint 2 is kept") == 2


@needs_a_full_device
def test_a_full_disk_is_named_under_each_of_a_runs_writers(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: FULL.write_bytes(b"more"))
        with pytest.raises(OSError, match=r"No space left on device: .*config\.yaml"):
            folder.save_settings({"output_dir": "run"})
    assert list(tmp_path.iterdir()) == []

    monkeypatch.setattr("jaxmuon.training.monitoring.tensorboard.events_file", lambda _: FULL)
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        TensorBoardTracker(folder.tensorboard, 0).close()

    with FULL.open("w") as full, logging_to_console():
        monkeypatch.setattr(sys, "stdout", full)
        with pytest.raises(OSError, match="No space left on device: 'standard output'"):
            log.info("A line")


@needs_a_full_device
def test_a_full_disk_is_named_under_a_plot(tmp_path):
    (tmp_path / "runs.svg").symlink_to(FULL)
    with pytest.raises(SystemExit, match=r"No space left on device: .*runs\.svg"):
        main(["plot", str(DATA / "run-v1"), "--out", str(tmp_path / "runs.svg")])
