"""Real signals to real processes."""

import signal
import subprocess
import time

import pytest
from runs import COMMAND, arguments, read_metrics, saved_steps

from jaxmuon.training.checkpoint import storage

pytestmark = pytest.mark.slow
LONG = "steps=60", "mesh.stage=2", "checkpoint.every=7", "checkpoint.keep=2", "eval.every=1", "eval.batches=1"


def interrupt(folder, number, is_time):
    with subprocess.Popen([*COMMAND, *arguments(folder, *LONG)], stdout=subprocess.PIPE) as process:
        while not is_time():
            assert process.poll() is None
            time.sleep(0.001)
        process.stdout.close()  # As when Ctrl-C ends a `tee`.
        process.send_signal(number)
        return process.wait(timeout=120)


def test_a_run_survives_every_signal(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    whole, folder = tmp_path / "whole", tmp_path / "interrupted"
    subprocess.run([*COMMAND, *arguments(whole, *LONG)], check=True)

    def steps_done():
        return sum(path.read_bytes().count(b"\n") for path in folder.glob("metrics.jsonl"))

    assert interrupt(folder, signal.SIGKILL, lambda: any(folder.glob("checkpoints/14/*"))) == -signal.SIGKILL
    assert storage.saved_steps(folder / "checkpoints").keys() == {7}
    for number, after in ((signal.SIGTERM, 23), (signal.SIGINT, 37)):
        assert interrupt(folder, number, lambda after=after: steps_done() >= after) == 128 + number
        assert saved_steps(folder)[-1] == steps_done()
    subprocess.run([*COMMAND, *arguments(folder, *LONG)], check=True)
    assert read_metrics(folder) == read_metrics(whole)
    assert saved_steps(folder)[1:] == [60]
    assert any((tmp_path / "jaxmuon" / "xla").iterdir())
