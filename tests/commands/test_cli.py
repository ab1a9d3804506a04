import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pytest
from runs import read_metrics

from jaxmuon.cli import main

ROOT = Path(__file__).parents[2]
SMALL = "mesh.stage=2 model.num_hidden_layers=1 model.first_k_dense_replace=0 data.seq_len=128 batch.microbatches=2"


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
        ("mesh.tensor=3", "data.seq_len is 128, which does not divide among mesh.tensor = 3"),
        ("mesh.expert=2", "mesh.expert is 2, but must be 1, or mesh.tensor = 1 times a divisor of mesh.data = 1"),
        ("optimizer.frozen.*=true", "freezes every weight"),
        ("--processes=2", "--coordinator, --processes and --process-id go together"),
        ("optimizer.lr_ratio.head/*=-1", "optimizer.lr_ratio.head/* is -1"),
        ("optimizer.lr_ratio.layer/0/*=0", "matches no parameter. The closest that does is 'layers/0/*'."),
        ("data.path={a.txt: -1}", "paths with positive weights"),
        ("data.tokenizer=absent.json", "data.tokenizer: absent.json does not exist."),
        ("model.pretrained=/absent/model", "/absent/model is not a folder"),
        ("model.model_type=gpt2", "model.model_type is 'gpt2', but only "),
        ("data.path=absent.txt", "data.path: absent.txt does not exist."),
        (f"data.path={ROOT / '.gitignore'}", "or set data.seq_len to"),
        ("data.path=hf://a/b.txt", "hf://a/b.txt is a URL, but only those of gs:// and s3:// are read"),
        ("mesh.context=5", "does not divide among mesh.context = 5 devices. Set it to"),
        ("batch.ramp={size: 99, tokens: 1e4}", "batch.ramp.size is 99, but must be below batch.size"),
        ("trackers=[comet]", "'tensorboard', 'wandb' or 'mlflow'"),
        ("batch.size=5", "Set batch.size to 6."),
        ("mesh.stage=5", "Set mesh.stage to 4"),
        ("model.n_group=3", "model.n_routed_experts is 8, which does not divide into n_group = 3"),
        ("model.vocab_size=100", "Set it to 256."),
    ],
)
def test_a_mistake_gets_one_line_before_anything_compiles(tmp_path, override, message, no_compiling):
    with pytest.raises(SystemExit) as stopped:
        main(["train", "glm5-tiny", *SMALL.split(), f"output_dir={tmp_path / 'run'}", override])
    (line,) = stopped.value.code.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_file_that_the_user_wrote_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("extends: glm5-tiny")
    with pytest.raises(SystemExit, match="would overwrite"):
        main(["train", "glm5-tiny", f"output_dir={tmp_path}"])


@pytest.mark.parametrize(
    "command",
    [
        "train glm5-tiny output_dir=az://bucket/run",
        "train glm5-tiny output_dir=file:///run",
        f"prepare {ROOT / 'README.md'} --tokenizer bytes --out az://bucket/corpus",
        "export run az://bucket/model",
        "export az://bucket/run model",
        "plot run --out az://bucket/runs.png",
        "plot az://bucket/run --out runs.png",
    ],
)
def test_a_url_of_another_kind_is_refused(tmp_path, monkeypatch, command, no_compiling):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"://.* is a URL, but only those of"):
        main(command.split())
    assert list(tmp_path.iterdir()) == []


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert (
        capsys.readouterr().out
        == f"jaxmuon {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )


@pytest.mark.slow
def test_the_recipe_learns_more_than_byte_frequencies(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    command = [Path(sys.executable).with_name("jaxmuon"), "train", "glm5-tiny", "steps=100"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    text = b"".join(path.read_bytes() for path in Path(sysconfig.get_path("stdlib")).glob("*.py"))
    frequencies = np.unique_counts(np.frombuffer(text, np.uint8)).counts / len(text)
    entropy = -np.sum(frequencies * np.log(frequencies))
    assert f"token frequencies alone give {entropy:.3f}" in output
    assert read_metrics(tmp_path / "runs" / "glm5-tiny")[-1]["eval_loss"] < entropy - 0.5
