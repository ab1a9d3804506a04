"""Small runs through the command line, and what they leave behind."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jaxmuon.cli import main
from jaxmuon.models import save_pretrained
from jaxmuon.training.checkpoint.restore import CheckpointReader

DATA = Path(__file__).parents[1] / "fixtures"
COMMAND = [sys.executable, "-c", "from jaxmuon.cli import main; main()"]
# Llama, which compiles in a fraction of GLM-5's time.
SMALL = "steps=6 checkpoint.every=2 eval.every=4 mesh.stage=4 data.seq_len=16 batch.size=4 optimizer.warmup_steps=2"


def arguments(folder, *overrides):
    settings = f"model.pretrained={DATA / 'llama'}", f"data.path={DATA / 'README.md'}", f"output_dir={folder}"
    return ["train", "glm5-tiny", *SMALL.split(), *settings, *overrides]


def train(folder, *overrides):
    main(arguments(folder, *overrides))
    return read_metrics(folder)


def read_metrics(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert all(line.pop("tokens_per_second") > 0 for line in lines)
    for line in lines:  # These vary too, and a stored run may lack them.
        assert all(line.pop(name, 1) > 0 for name in ("elapsed_seconds", "peak_memory_bytes"))
    return lines


def saved_steps(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir() if path.name.isdecimal())


def saved_weights(folder, step):
    return dict(CheckpointReader(folder / "checkpoints" / str(step)).weights())


def saved_with_noise(config, folder):
    """Initial weights are so small, and norms so alike, that a wrong formula could pass."""
    model, rng = config.model.build(nnx.Rngs(0)), np.random.default_rng(1)
    nnx.update(model, jax.tree.map(lambda w: w + rng.normal(0, 0.1, w.shape).astype(w.dtype), nnx.state(model)))
    save_pretrained(model, folder)
    return model


def assert_same_course(lines, expected):
    for name in ("loss", "grad_norm", "learning_rate"):
        np.testing.assert_allclose([line[name] for line in lines], [line[name] for line in expected], rtol=2e-5)
