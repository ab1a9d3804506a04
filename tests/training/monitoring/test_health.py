"""What a run tells of its health: norms, logits, routing and time."""

import contextlib
import json
import logging
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from numpy_glm5 import NumpyGlm5
from rich.console import Console
from runs import DATA, saved_with_noise
from steps import abstract_model_of, model_of, step_of

from jaxmuon.models import Batch
from jaxmuon.models.batch import Documents
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.cluster.logger import logging_to_console
from jaxmuon.training.config.files import load_config
from jaxmuon.training.monitoring.console import ConsoleTracker, timing_compilation
from jaxmuon.training.monitoring.metrics_file import JsonLinesTracker
from jaxmuon.training.monitoring.routing_watch import RoutingWatch
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.norms import Norms

TOKENS = np.random.default_rng(0).integers(256, size=(2, 9), dtype=np.int32)
ONE_PASS = "mesh.stage=1 batch.size=2 batch.microbatches=1 data.seq_len=8 optimizer.name=adamw"


@pytest.mark.parametrize("mesh", ["mesh.stage=1", "mesh.stage=2 mesh.data=2 mesh.tensor=2"])
def test_norms_count_each_real_weight_once(mesh):
    model = "model.model_type=llama model.num_hidden_layers=3 model.tie_word_embeddings=true"
    rules = "optimizer.rules.*/mlp/*=normuon optimizer.frozen.layers/1/*=true optimizer.lr_ratio.norm/*=0"
    config = load_config("glm5-tiny", f"{mesh} {model} {rules}".split())
    staged, rng = model_of(config), np.random.default_rng(0)
    norms, (shapes, _) = Norms(config.optimizer, staged), staged.pipe.abstract_stacks()
    # The padding slots have noise too.
    trees = [{stack: np.float32(rng.normal(size=x.shape)) for stack, x in shapes.items()} for _ in range(3)]
    got = jax.jit(norms.measure)(*jax.device_put(trees, [{stack: x.sharding for stack, x in shapes.items()}] * 3))

    def numbers(tree, is_member):
        places = [place for path, place in staged.pipe.places.items() if is_member(path)]
        weights = [tree[stack] if stage is None else tree[stack][stage, slot] for stack, stage, slot in places]
        return np.concatenate([np.float64(weight).ravel() for weight in weights])

    def rule(path):
        if path.startswith(("layers/1/", "norm/")):
            return None
        return "normuon" if "/mlp/" in path else "muon" if path.endswith("/kernel") else "adamw"

    layers = got["grad_norm/by_layer"].layers
    assert layers == ("embed", "layers/0", "layers/1", "layers/2", "norm")
    params, grads, updates = trees
    expected = {
        f"{kind}_norm/by_layer": [np.linalg.norm(numbers(tree, lambda x: x.startswith(name))) for name in layers]  # noqa: B023
        for kind, tree in (("weight", params), ("grad", grads))
    }
    for name in ("muon", "normuon", "adamw"):
        expected[f"update_rms/{name}"] = np.sqrt(np.mean(numbers(updates, lambda x, name=name: rule(x) == name) ** 2))
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(got[name].tolist(), value, rtol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_step_tells_its_largest_logit_and_how_far_it_moved_the_weights(tmp_path):
    sizes = "model.num_hidden_layers=2 model.index_topk=5 model.index_n_heads=16 optimizer.warmup_steps=0"
    config = load_config("glm5-tiny", f"{ONE_PASS} {sizes}".split())
    model, reference = saved_with_noise(config, tmp_path), NumpyGlm5(tmp_path)
    for row in TOKENS:
        reference.terms(row)
    before = jax.tree.map(np.float64, leaves_by_path(nnx.state(model, nnx.Param)))
    train_step = step_of(config)
    state, metrics = train_step.step(
        train_step.start(*map(train_step.pipe.stack, nnx.state(model, nnx.Param, ...))), TOKENS
    )
    assert metrics["max_attention_logit"] == pytest.approx(np.max([*reference.largest_logits.values()]), rel=1e-5)
    after = leaves_by_path(train_step.pipe.unstack(state.params))
    moved = np.concatenate([(np.float64(after[path]) - weight).ravel() for path, weight in before.items()])
    assert metrics["update_rms/adamw"] == pytest.approx(np.sqrt(np.mean(moved**2)), rel=1e-4)


@pytest.mark.slow
def test_a_step_on_chats_counts_its_trained_tokens():
    config = load_config("glm5-tiny", f"{ONE_PASS} model.model_type=llama model.num_hidden_layers=1".split())
    config = config.model_copy(update={"data": config.data.model_copy(update={"format": "chat"})})
    train_step, weights = step_of(config), np.float32([[0, 0, 1, 1, 0, 1, 0, 0], [0] * 7 + [1]])
    documents = Documents(np.tile(np.arange(8, dtype=np.int32), (2, 1)), np.zeros((2, 8), np.int32))
    _, metrics = train_step.step(train_step.init(), Batch(TOKENS[:, :-1], TOKENS[:, 1:], weights, documents))
    assert metrics["trained_tokens"] == 4


@pytest.fixture(scope="module")
def tiny():
    """Of its 8 experts a token gets 2, so the load lies between 1 and 4. It warms up for 20 steps."""
    config = load_config("glm5-tiny", ["model.num_hidden_layers=2", "loss.expert_bias_rate=1e-3"])
    return abstract_model_of(config).routers, config.loss, config.optimizer.warmup_steps


@pytest.mark.parametrize(
    ("loads", "step"),
    [
        ([3.0] * 400, 120),
        ([1.2] * 300 + [4.0] * 100, 350),
        ([2.4] * 400, None),
        ([4.0] * 60 + [1.5] * 340, None),
        ([1.5] * 200 + [4.0] * 40 + [1.5] * 160, None),
    ],
    ids=["from the start", "late", "uneven", "the first steps", "a blip"],
)
def test_a_lasting_collapse_of_routing_gets_one_warning(tiny, loads, step, caplog):
    watch = RoutingWatch(*tiny)
    for number, load in enumerate(loads, 1):
        watch.log(number, {"max_expert_load": load}, {})
    assert [text.partition(":")[0] for text in caplog.messages] == [f"Routing has collapsed by step {step}"] * bool(
        step
    )
    assert all("Raise loss.expert_bias_rate from 0.001 to 0.01" in text for text in caplog.messages)


def test_time_goes_on_from_the_last_step_that_is_kept(tmp_path):
    folder = RunFolder(shutil.copytree(DATA / "run-v1", tmp_path / "run"))
    speeds = [json.loads(line)["tokens_per_second"] for line in folder.metrics.read_text().splitlines()]
    with folder.metrics.open("a") as file:
        file.write('{"step": 3, "elapsed_seconds": 41.5}\n{"step": 4, "elapsed_seconds": 50}\n')
    for done, expected in ((3, 41.5), (2, sum(32 / speed for speed in speeds)), (0, 0)):
        with contextlib.closing(JsonLinesTracker(folder.metrics, done, 32)) as records:
            assert records.elapsed_seconds == pytest.approx(expected)


def test_a_progress_line_has_every_validation_loss(caplog):
    caplog.set_level(logging.INFO, "jaxmuon")
    step = {"step": 1, "lm_loss": 3.0, "grad_norm": 1.0, "tokens_per_second": 9.0, "initial_eval_loss/code": 9.0}
    with contextlib.closing(ConsoleTracker(0, 2)) as console:
        console.log(1, step | {"eval_loss": 1.0, "eval_loss/code": 2.0, "eval_tokens/code": 64}, {})
    assert caplog.messages[0].endswith("left  held-out loss 1.000  code loss 2.000")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_has_a_clock_while_compiling(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(force_terminal=is_terminal, force_interactive=is_terminal)
    monkeypatch.setattr("rich.progress.get_console", lambda: console)
    with logging_to_console(), timing_compilation():
        pass
    shown = capsys.readouterr().out
    assert ("0:00:00" in shown, "Compiled and loaded in 0." in shown) == (is_terminal, True)
