"""Runs of two real processes, on the CPU."""

import contextlib
import shutil
import signal
import socket
import subprocess
import time

import pytest
from mock_hub import NAME, environment, serving
from runs import COMMAND, DATA, arguments, assert_same_course, read_metrics, saved_steps, train

from jaxmuon.training.cluster.exits import LOST_PROCESS

pytestmark = pytest.mark.slow
SETTINGS = "steps=100000", "mesh.stage=1", "mesh.data=auto", "batch.microbatches=1", "checkpoint.every=100000"
CONSTANT_RATE = "optimizer.name=adamw", "optimizer.final_lr_fraction=1", "data.held_out=0"


@contextlib.contextmanager
def two_processes(folder, *overrides, second=(), homes=(None, None)):
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"
    command = [*COMMAND, *arguments(folder, *SETTINGS, *CONSTANT_RATE, *overrides), *flags]
    commands = [*command, "--process-id=0"], [*command, *second, "--process-id=1"]
    with contextlib.ExitStack() as stack:
        processes = []
        for words, home in zip(commands, homes, strict=True):
            process = subprocess.Popen(words, cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def ending(process):
    """Its exit status and its errors, without JAX's warning about the environment's proxies."""
    lines = process.communicate(timeout=240)[1].splitlines()
    return process.returncode, [line for line in lines if "proxy variable" not in line]


def steps_done(folder):
    return sum(path.read_bytes().count(b"\n") for path in folder.glob("metrics.jsonl"))


def wait_for_steps(folder, count, processes):
    deadline = time.monotonic() + 240
    while steps_done(folder) < count:
        assert time.monotonic() < deadline
        assert [process.poll() for process in processes] == [None, None]
        time.sleep(0.01)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run whose second process was sent SIGTERM, and how the two ended."""
    folder = tmp_path_factory.mktemp("stopped")
    with two_processes(folder) as processes:
        wait_for_steps(folder, 3, processes)
        processes[1].send_signal(signal.SIGTERM)
        return folder, [ending(process) for process in processes]


@pytest.fixture
def to_resume(stopped, tmp_path):
    return shutil.copytree(stopped[0], tmp_path / "run")


def test_a_signal_to_one_process_has_both_save_and_stop(stopped):
    folder, endings = stopped
    assert endings == [(128 + signal.SIGTERM, [])] * 2
    assert saved_steps(folder) == [steps_done(folder)]


def test_two_processes_resume_and_one_goes_on_from_them(to_resume, tmp_path):
    last = steps_done(to_resume) + 2
    assert "data: auto" in (to_resume / "config.yaml").read_text()
    sharing_rows = "mesh.stage=1", "mesh.data=1", "mesh.context=2"
    with two_processes(to_resume, f"steps={last}", *sharing_rows) as processes:
        assert [ending(process) for process in processes] == [(0, [])] * 2
    assert saved_steps(to_resume) == [last - 2, last]
    alone = *SETTINGS, *CONSTANT_RATE, f"steps={last + 2}", "mesh.data=1"
    expected = train(tmp_path / "whole", *alone)
    assert_same_course(train(to_resume, *alone), expected)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_ends_and_says_why(to_resume, victim):
    done = steps_done(to_resume)
    with two_processes(to_resume) as processes:
        wait_for_steps(to_resume, done + 3, processes)
        processes[victim].kill()
        status, lines = ending(processes[1 - victim])
    assert status
    assert any(LOST_PROCESS in line or "JAX distributed service detected fatal errors" in line for line in lines)
    assert len(read_metrics(to_resume)) > done


def refusal(processes):
    first, second = map(ending, processes)
    assert first == second
    status, (line,) = first
    assert status == 1
    return line


@pytest.fixture
def homes(tmp_path):
    """A working directory for each process, in which the same relative path is another file."""
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


def test_other_settings_are_refused(tmp_path):
    with two_processes(tmp_path / "run", second=["seed=1"]) as processes:
        assert "seed is 0 in process 0, but 1 in process 1" in refusal(processes)
    assert not (tmp_path / "run").exists()


def test_other_data_under_the_same_name_is_refused(tmp_path, homes):
    text = (DATA / "README.md").read_text("utf-8")
    for home, own in zip(homes, (text, text.replace("e", "E")), strict=True):
        (home / "book.txt").write_text(own, "utf-8")
    with two_processes(tmp_path / "run", "data.path=book.txt", "steps=1", homes=homes) as processes:
        assert "Source 1 of data.path is" in refusal(processes)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_not_shared_is_refused(homes):
    with two_processes("run", "steps=1", homes=homes) as processes:
        assert f"In process 1: {homes[1] / 'run'} is not the folder that process 0 writes to" in refusal(processes)
    assert [list(home.iterdir()) for home in homes] == [[], []]


def test_only_the_main_process_asks_the_hub(tmp_path, monkeypatch):
    files = {name: (DATA / "llama" / name).read_bytes() for name in ("config.json", "model.safetensors")}
    with serving(files) as hub:
        for name, value in environment(hub, tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        overrides = f"model.pretrained={NAME}", "data.tokenizer=bytes", "steps=1"
        with two_processes(tmp_path / "run", *overrides) as processes:
            assert [ending(process)[0] for process in processes] == [0, 0]
    assert hub.requests == ["lookup", "listing", *["file"] * 4]  # A HEAD and a GET for each.
