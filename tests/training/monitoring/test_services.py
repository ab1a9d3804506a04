"""Weights & Biases and MLflow, offline."""

import contextlib
import threading

import pytest

from jaxmuon.training.monitoring import trackers
from jaxmuon.training.monitoring.services import SERVICES, TrackedRun, check_installed
from jaxmuon.training.monitoring.trackers import BackgroundTracker, CallbackTracker


@pytest.fixture
def offline(tmp_path, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    settings |= dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path / "wandb-home"))
    settings |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (settings | {"MLFLOW_ALLOW_FILE_STORE": "true", "DO_NOT_TRACK": "true"}).items():
        monkeypatch.setenv(name, value)


def run_and_resume(name, folder):
    for done in (0, 2):
        run = TrackedRun(folder, folder, done, {"optimizer.lr_ratio.*/embed": 0.5})
        with contextlib.closing(BackgroundTracker(name, lambda run=run: SERVICES[name](run))) as tracker:
            for step in (done + 1, done + 2):
                tracker.log(step, {"step": step, "loss": 10.25 - step, "source_loss/../a b/*.txt": 1.0}, {})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_resumed_run_continues_its_curve_in_mlflow(offline, tmp_path, caplog):
    client = pytest.importorskip("mlflow").MlflowClient()
    run_and_resume("mlflow", tmp_path)
    assert "will lack" not in caplog.text
    (run,) = client.search_runs([client.get_experiment_by_name("jaxmuon").experiment_id])
    curve = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")]
    assert (curve, run.info.status) == ([(n, 10.25 - n) for n in range(1, 5)], "FINISHED")
    assert list(run.data.params.values()) == ["0.5"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_resumed_run_continues_its_curve_in_wandb(offline, tmp_path, caplog):
    wandb = pytest.importorskip("wandb")
    run_and_resume("wandb", tmp_path)
    wandb.teardown()
    assert "will lack" not in caplog.text
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{(tmp_path / 'wandb-id').read_text().strip()}.wandb"}
    assert b"6.25" in logs[-1].read_bytes()


def test_a_tracker_that_fails_or_hangs_costs_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_SECONDS_TO_CATCH_UP", 0.2)
    steps, released = [], threading.Event()

    class Flaky(CallbackTracker):
        def log(self, step, metrics, details):
            steps.append(1 // (step % 2) * step)

    for name, opening in {"flaky": lambda: Flaky(None), "broken": lambda: 1 // 0, "stuck": released.wait}.items():
        with contextlib.closing(BackgroundTracker(name, opening)) as tracker:
            for step in range(1, 6):
                tracker.log(step, {}, {})
    assert steps == [1, 3, 5]
    assert [text.split()[2] for text in caplog.messages] == ["flaky", "broken", "stuck"]
    released.set()


def test_a_tracker_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(ValueError, match=r"pip install 'jaxmuon\[wandb\]'"):
        check_installed(["tensorboard", "wandb"])
