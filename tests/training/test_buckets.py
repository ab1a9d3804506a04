"""A run with everything in a bucket. Clients read their environment once, so all that touches one is a child."""

import json
import subprocess
import sys

import pytest
from emulators import emulated_bucket
from runs import DATA, SMALL, assert_same_course, train

from jaxmuon.io import lease

SETTINGS = [
    *SMALL.split(),
    "mesh.stage=1",
    "optimizer.name=adamw",
    "checkpoint.keep=2",
    "data.mask_documents=true",
    "data.tokenizer=bytes",
]
PRELUDE = """
import json, os, pathlib, signal, sys, pytest
from jaxmuon.cli import main
from jaxmuon.io import buckets, lease
from jaxmuon.io.paths import as_path
url, data, settings = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3:]
lease.BEAT_SECONDS, lease.PATIENCE_SECONDS = 0.2, 2
command = ["train", f"{url}/configs/run.yaml", *settings]
"""
UNTIL_KILLED = """
from jaxmuon.training.checkpoint import save

buckets.upload_folder(data / "llama", as_path(f"{url}/model"), "config.json")
buckets.upload(data / "README.md", as_path(f"{url}/texts/a.txt"))
main(["prepare", f"{url}/texts", "--tokenizer=bytes", f"--out={url}/tokens/a"])
as_path(f"{url}/base.yaml").write_text("extends: glm5-tiny")
own = {"model": {"pretrained": f"{url}/model"}, "data": {"path": f"{url}/tokens"}, "output_dir": f"{url}/run"}
own |= {"extends": "../base.yaml", "eval": {"data": {"other": f"{url}/other/*.txt"}}}
as_path(f"{url}/configs/run.yaml").write_text(json.dumps(own))
buckets.upload(data / "trees.txt", as_path(f"{url}/other/b.txt"))
with pytest.raises(SystemExit, match="The bucket .*://absent cannot be read"):
    main([*command, f"output_dir={url.replace('bucket', 'absent')}/run"])

def die_before_the_commit(writer, step, manifest, take_up=save.CheckpointWriter._take_up):
    if step == 2:
        with pytest.raises(SystemExit, match="Another process is running"):
            main(command)
        return take_up(writer, step, manifest)
    as_path(f"{url}/run/checkpoints/{step}/commit_success.txt").unlink(missing_ok=True)
    as_path(f"{url}/run/checkpoints/{step}/state/half").write_text("")
    os.kill(os.getpid(), signal.SIGKILL)

save.CheckpointWriter._take_up = die_before_the_commit
main(command)
"""
TO_THE_END = """
main(command)
main(["export", f"{url}/run", f"{url}/export"])
main(["plot", f"{url}/run", f"--out={url}/run.png"])
main(["compare", f"{url}/run"])
names = [*buckets.files_in(as_path(url))]
pathlib.Path("found.json").write_text(json.dumps([names, as_path(f"{url}/run/metrics.jsonl").read_text()]))
"""


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("local"), *SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_run_that_is_killed_during_a_save_goes_on_from_another_machine(scheme, local_run, tmp_path):
    pytest.importorskip({"gs": "gcp_storage_emulator", "s3": "moto"}[scheme])
    with emulated_bucket(scheme, tmp_path) as environment:

        def run(script, machine):
            command = [sys.executable, "-c", PRELUDE + script, f"{scheme}://bucket", DATA, *SETTINGS]
            own = environment | {"XDG_CACHE_HOME": str(tmp_path / machine)}
            own["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path.parent / "programs")
            return subprocess.run(command, env=own, cwd=tmp_path, capture_output=True, text=True, timeout=300)

        killed = run(UNTIL_KILLED, "first")
        assert killed.returncode == -9, killed.stderr
        resumed = run(TO_THE_END, "second")
        assert resumed.returncode == 0, resumed.stderr
    assert "Resuming from step 2" in resumed.stdout
    names, metrics = json.loads((tmp_path / "found.json").read_text())
    assert_same_course([json.loads(line) for line in metrics.splitlines()], local_run)
    assert {name.split("/")[2] for name in names if name.startswith("run/checkpoints/")} == {"4", "6"}
    assert {"export/model.safetensors", "run.png", "run/layers.jsonl"} <= set(names)
    assert [name for name in names if "half" in name or "lease" in name] == []
    assert any(name.startswith("run/tensorboard/events") for name in names)
    assert not (tmp_path / f"{scheme}:").exists()


def test_a_writer_that_stood_still_finds_that_it_has_lost_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.03)
    monkeypatch.setattr(lease.Lease, "_beat", lambda _: None)
    first, second = lease.Lease(tmp_path), lease.Lease(tmp_path)
    with first.held():
        first.check()
        with second.held(), pytest.raises(OSError, match="Another process has taken"):
            first.check()
