"""Runs the pretraining guide's files and commands as they are written, but with a model of one layer."""

import json
import re
import shlex
import sysconfig
from pathlib import Path

import pytest

from jaxmuon.cli import main

GUIDE = (Path(__file__).parents[1] / "docs/pretraining.md").read_text("utf-8")
SMALLER = "model={num_hidden_layers: 1, first_k_dense_replace: 0, num_nextn_predict_layers: 0, hidden_size: 32}"
FASTER = "mesh.stage=1", "batch.microbatches=1", "optimizer.name=adamw", "eval.batches=1"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.mark.slow
def test_the_guide_goes_through_all_phases(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sources = iter(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py")))
    for name in [*(f"{folder}/{n}.txt" for folder in ("web", "code") for n in range(6)), "test/books.txt"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(next(sources).read_bytes()[:20_000].decode(errors="ignore").encode())
    for block in blocks("yaml"):
        Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)
    for line in "".join(blocks("sh")).splitlines():
        _, *words = shlex.split(line)
        main([*words, SMALLER, *FASTER] if words[0] == "train" else words)

    phases = {
        path.parent.name: [*map(json.loads, path.read_text().splitlines())]
        for path in Path().glob("runs/*/metrics.jsonl")
    }
    assert phases["anneal"][-1]["eval_loss/books"] < phases["main"][49]["eval_loss/books"]
    first, *_, last = phases["warmup"]
    assert last["eval_loss/books"] == pytest.approx(first["initial_eval_loss/books"], rel=1e-6)
    assert phases["sparse"][0]["initial_eval_loss/books"] != pytest.approx(last["eval_loss/books"], rel=1e-6)
    assert capsys.readouterr().out.count("Changed  data.path") == 1  # Step 3 does, and no later one undoes it.
    assert Path("my-model/model.safetensors").exists()
