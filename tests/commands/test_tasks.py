"""`eval --tasks` and the harness's own command, on the example's tasks, against the plain model."""

import json
import math
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from runs import COMMAND, DATA

from jaxmuon.data import ByteTokenizer
from jaxmuon.models import generate, load_pretrained

pytestmark = pytest.mark.slow
POSITIONS = 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("lm_eval")
    folder = tmp_path_factory.mktemp("tasks")
    model = shutil.copytree(DATA / "llama", folder / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": POSITIONS}
    (model / "config.json").write_text(json.dumps(config))
    spec = json.loads(ByteTokenizer().files["tokenizer.json"])
    spec["model"] |= {"vocab": {chr(n): n for n in range(256)}, "byte_fallback": False}  # So any tokens are a text.
    (model / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "make_tasks.py"))
    return folder


def run(folder, *command):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    return subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True)


def test_both_commands_give_the_plain_models_scores_and_texts(folder):
    model = load_pretrained(folder / "model")
    records = [json.loads(line) for line in (folder / "tasks" / "sums.jsonl").read_text().splitlines()][:3]
    forward = nnx.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens)))

    def log_prob(tokens, scored):
        padded = np.pad([tokens[:-1]], [(0, 0), (0, POSITIONS + 1 - len(tokens))])
        return np.asarray(forward(model, padded))[0, np.arange(len(tokens) - 1), tokens[1:]][-scored:].sum()

    flags = "--tasks", "sums_choice,sums_text,sums_written", "--limit", "3"
    ours = run(folder, *COMMAND, "eval", "model", *flags, "--include-path", "tasks", "--json")
    assert ours.returncode == 0, ours.stderr
    results = json.loads(ours.stdout)["results"]
    texts = [f"{record['question']} {record['choices'][0]}".encode() for record in records]
    nats = -sum(log_prob([model.config.eos_token_id, *text], len(text)) for text in texts)
    assert results["sums_text"]["bits_per_byte,none"] == pytest.approx(
        nats / math.log(2) / sum(map(len, texts)), rel=1e-5
    )

    own = "--model jaxmuon --model_args pretrained=model,mesh.tensor=2"
    own += " --include_path tasks --log_samples --output_path out"
    theirs = run(folder, sys.executable, "-m", "jaxmuon.harness", *flags, *own.split())
    assert theirs.returncode == 0, theirs.stderr

    def responses(task):
        (path,) = folder.glob(f"out/*/samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in path.read_bytes().splitlines()]

    correct = []
    for record, scores, (text,) in zip(records, responses("sums_choice"), responses("sums_written"), strict=True):
        question = record["question"].encode()
        expected = [log_prob([*question, *f" {x}".encode()], len(x) + 1) for x in record["choices"]]
        np.testing.assert_allclose([float(score) for score, _ in scores], expected, rtol=1e-5)
        correct.append(np.argmax(expected) == 0)
        written = generate(model, [[*question]], 24)[0, len(question) :].tolist()
        assert text == bytes(written).decode("latin-1").partition("\n")[0].removesuffix("\x02")
    assert results["sums_choice"]["acc,none"] == pytest.approx(np.mean(correct))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tasks sums_choise --include-path tasks", "sums_choise is no task. Did you mean sums_choice"),
        ("--tasks sums_choice --include-path nowhere", "--include-path is nowhere, which is no folder"),
        ("--limit 3", "--limit goes with --tasks"),
    ],
)
def test_mistakes_are_named(folder, flags, message):
    result = run(folder, *COMMAND, "eval", "model", *flags.split())
    assert (result.returncode, message in result.stderr.splitlines()[-1]) == (1, True), result.stderr
