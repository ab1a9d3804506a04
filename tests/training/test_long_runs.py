"""What a run of weeks needs: a batch that grows, an average of its weights, a way back, and word of what went wrong."""

import json
import math
import shutil
import signal

import jax
import numpy as np
import pytest
from runs import DATA, arguments, assert_same_course, read_metrics, saved_steps, saved_weights, train
from safetensors.numpy import load_file
from steps import abstract_step_of

from jaxmuon import training
from jaxmuon.cli import main
from jaxmuon.models.ops import Kernels
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.config.files import load_config
from jaxmuon.training.monitoring.divergence import LogitWatch, where_non_finite
from jaxmuon.training.monitoring.plotting import draw_runs
from jaxmuon.training.step.train_step import TrainStep

PLAIN = "mesh.stage=1", "optimizer.name=adamw", "batch.microbatches=2", "checkpoint.keep=9"
MIX = f"data.path={{{DATA / 'README.md'}: 3, {DATA / 'trees.txt'}: 1}}"
LONG = *PLAIN, MIX, "batch.ramp={size: 2, tokens: 96}", "optimizer.ema=0.5", "checkpoint.every=1"


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("long"), *LONG)
    return folder


@pytest.mark.slow
def test_a_ramp_goes_on_after_a_stop_and_a_branch_must_say_what_becomes_of_it(long, tmp_path):
    assert [line["tokens_seen"] for line in read_metrics(long)] == [32, 64, 96, 160, 224, 288]
    with pytest.raises(SystemExit, match="143"):
        training.train(*arguments(tmp_path, *LONG)[1:], on_step=lambda _: signal.raise_signal(signal.SIGTERM))
    assert saved_steps(tmp_path)[-1] < 3
    assert_same_course(train(tmp_path, *LONG), read_metrics(long))
    with pytest.raises(SystemExit, match=r"Set batch\.ramp=null"):
        train(tmp_path / "branch", *LONG, f"init_from={long}", "model.pretrained=null")


@pytest.mark.slow
def test_the_average_is_that_of_the_checkpoints_and_each_command_takes_it(long, tmp_path, capsys):
    shares = 0.5 ** np.arange(5, -1, -1)
    history = [saved_weights(long, step) for step in range(1, 7)]
    average = dict(CheckpointReader(long / "checkpoints/6").weights(ema=True))
    for path, weight in average.items():
        np.testing.assert_allclose(weight, np.average([x[path] for x in history], 0, shares), atol=1e-6)

    main(["export", str(long), str(tmp_path / "out"), "--ema"])
    np.testing.assert_array_equal(
        load_file(tmp_path / "out/model.safetensors")["model.norm.weight"], average["norm/scale"]
    )
    capsys.readouterr()
    losses = []
    for model in ([long, "--ema"], [tmp_path / "out", "batch.size=2"], [long]):
        main(["eval", *map(str, model), f"data.path={DATA / 'layouts.txt'}", "data.seq_len=16", "--json"])
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-6) != losses[2]
    with pytest.raises(SystemExit, match=r"had no optimizer\.ema"):
        main(["export", str(DATA / "run-v2"), str(tmp_path / "none"), "--ema"])


@pytest.mark.slow
def test_each_source_and_each_layer_is_logged_drawn_and_compared(long, tmp_path, capsys):
    last = read_metrics(long)[-1]
    prose, trees = (last[f"source_loss/{DATA / name}"] for name in ("README.md", "trees.txt"))
    assert last["eval_loss"] == pytest.approx(0.75 * prose + 0.25 * trees) != prose
    layers = json.loads((long / "layers.jsonl").read_text().splitlines()[-1])
    assert max(layers[f"max_attention_logit/layers/{n}"] for n in range(4)) == last["max_attention_logit"]
    titles = [axes.get_title() for axes in draw_runs([long]).axes]
    assert (titles.count("Largest attention logit"), sum("Held-out loss of" in x for x in titles)) == (2, 2)

    other = shutil.copytree(long, tmp_path / "other")
    (other / "config.yaml").write_text((long / "config.yaml").read_text().replace("ema: 0.5", "ema: 0.9"))
    main(["compare", str(long), str(other), "--json"])
    comparison = json.loads(capsys.readouterr().out)
    assert comparison["settings"] == {"optimizer.ema": [0.5, 0.9]}
    assert comparison["results"]["eval_loss"] == [last["eval_loss"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("factor", [30, math.nan], ids=["a spike", "not finite, and stopped by a signal"])
def test_a_run_goes_back_and_skips_the_batches_that_ruined_it(tmp_path, monkeypatch, capsys, no_type_checks, factor):
    """The third batch that the run is given does the harm, whenever it comes."""
    batches = []
    compile_step = TrainStep.compile_step

    def fragile(train_step):
        program = compile_step(train_step)

        def step(state, batch):
            batches.append(np.asarray(batch).tolist())
            state, metrics = program(state, batch)
            if batches.index(batches[-1]) == 2:
                state = state._replace(params=jax.tree.map(lambda x: factor * x, state.params))
            if len(batches) == 4 and math.isnan(factor):
                signal.raise_signal(signal.SIGTERM)
            return state, metrics

        return step

    monkeypatch.setattr(TrainStep, "compile_step", fragile)
    settings = *PLAIN, "checkpoint.rollbacks=1", "optimizer.schedule=constant"
    if math.isnan(factor):
        with pytest.raises(SystemExit, match="143"):
            train(tmp_path, *settings)
    lines = train(tmp_path, *settings)
    out = capsys.readouterr().out
    assert "by step 4. Going back to checkpoint 2, and skipping the batches since: rollback 1 of 1" in out
    assert ("first in the weights of embed" in out) == math.isnan(factor)
    assert [(line["step"], line["loss"] < lines[0]["loss"] + 1) for line in lines] == [(n, True) for n in range(1, 7)]
    train(tmp_path, *settings, "steps=7")
    assert len({str(batch) for batch in batches}) == len(batches) == 9
    assert CheckpointReader(tmp_path / "checkpoints/7").manifest.data[0]["read"][0]["drawn"] == 9 * 4


@pytest.mark.slow
def test_a_run_that_has_ended_badly_keeps_its_last_checkpoint_when_it_may_go_back(tmp_path, capsys):
    settings = *PLAIN, "optimizer.schedule=constant"
    train(tmp_path, *settings, "steps=2")
    train(tmp_path, *settings, "steps=4", "optimizer.learning_rate=3")
    train(tmp_path, *settings, "steps=6", "optimizer.learning_rate=3", "checkpoint.rollbacks=1")
    assert (saved_steps(tmp_path), "so checkpoint 2 is kept" in capsys.readouterr().out) == ([2, 4, 6], True)


def test_a_change_of_lr_ratio_gives_the_same_program():
    def program(*overrides):
        config = load_config("glm5-tiny", arguments("unused", *PLAIN, *overrides)[2:])
        train_step = abstract_step_of(config, kernels=Kernels(None))
        return train_step.trace_step().lower(lowering_platforms=("cpu",)).as_text(), train_step.rates.ratios

    (plain, ones), (changed, ratios) = (
        program(),
        program("optimizer.lr_ratio={'layers/1/*': 0.5}", "optimizer.layer_decay=0.9"),
    )
    assert plain == changed
    assert set(ones) == {1} != set(ratios)


def test_the_first_layer_that_is_not_finite_is_named():
    def where(loss, **faulty):
        metrics = "weight_norm", "activation_rms", "grad_norm"
        details = {f"{x}/layers/{n}": math.nan if n in faulty.get(x, ()) else 1.0 for x in metrics for n in range(4)}
        return where_non_finite({"loss": loss}, details)

    assert where(math.nan, activation_rms=[2, 3], grad_norm=range(4)) == ", first in the output of layers/2"
    assert where(1.0, grad_norm=[0, 1]) == ", first in the gradient of layers/1"
    assert where(math.nan, grad_norm=range(4)) == ""


@pytest.mark.parametrize(("is_pretrained", "steps"), [(False, [1, 4]), (True, [3])])
def test_logits_that_grow_get_a_warning_with_their_layer_and_the_cure(is_pretrained, steps, caplog):
    watch = LogitWatch(is_pretrained=is_pretrained)
    for step, logit in enumerate([1100.0, 2000.0, 2300.0, 12000.0], 1):
        watch.log(step, {}, {"max_attention_logit/layers/0": 5.0, "max_attention_logit/layers/1": logit})
    assert len(caplog.messages) == len(steps)
    for text, step in zip(caplog.messages, steps, strict=True):
        assert f"in layers/1 at step {step}," in text
        assert "optimizer.qk_clip=100" in text
