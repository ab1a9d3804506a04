"""What `jaxmuon plot` draws."""

import json
import shutil

import numpy as np
import pytest
from runs import DATA

from jaxmuon.cli import main
from jaxmuon.training.config.files import load_config
from jaxmuon.training.monitoring.curves import read_curves, read_metrics
from jaxmuon.training.monitoring.plotting import draw_runs


def write_run(folder, losses, **last):
    """A branch of 1,000 inherited tokens, with 10 tokens and 2 s a step."""
    lines = [
        {"step": n, "tokens_seen": 1000 + 10 * n, "elapsed_seconds": 2 * n, "lm_loss": loss}
        for n, loss in enumerate(losses, 1)
    ]
    lines[0] |= {f"initial_{name}": 9 for name in last}
    lines[-1] |= last
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


@pytest.mark.parametrize(("axis", "places"), [("step", [0, 3]), ("tokens", [1000, 1030]), ("time", [0, 6])])
def test_a_named_source_gets_a_panel_that_starts_before_training(tmp_path, axis, places):
    plain, named = write_run(tmp_path / "a", [3, 2, 1]), write_run(tmp_path / "b", [3, 2, 1], **{"eval_loss/code": 4})
    training, code = draw_runs([plain, named], axis=axis).axes
    assert code.get_title().startswith("Loss on code")
    (line,) = code.lines
    assert (line.get_xdata().tolist(), line.get_ydata().tolist()) == (places, [9, 4])
    assert line.get_color() == training.lines[1].get_color()


def test_the_legend_tells_of_a_run_without_the_metric(tmp_path):
    (legend,) = draw_runs([write_run(tmp_path / "new", [2, 1]), DATA / "run-v1"], ["elapsed_seconds"]).legends
    assert ["none of these" in text.get_text() for text in legend.texts] == [False, True]


def test_the_first_losses_do_not_flatten_the_tails(tmp_path):
    steps = np.arange(200)
    tails = [floor + 0.2 * (1 - steps / 200) for floor in (2.0, 2.05)]
    losses = [(tail + 50 * np.exp(-steps / 4)).tolist() for tail in tails]
    losses[0][100], losses[1][150] = None, 2.4  # A skipped step, and a spike.
    (axes,) = draw_runs([write_run(tmp_path / str(n), own) for n, own in enumerate(losses)]).axes
    low, high = axes.get_ylim()
    assert 1.9 < low < 2.0
    assert 2.4 < high < 2.5
    x, mean = axes.lines[1].get_data()
    np.testing.assert_allclose(mean[x > 80], np.interp(x, steps + 1, tails[0])[x > 80], rtol=1e-6)


def test_an_old_run_gets_its_tokens_and_time_from_its_config(tmp_path):
    old = shutil.copytree(DATA / "run-v1", tmp_path / "old")
    config, speeds = load_config(old / "config.yaml"), [line["tokens_per_second"] for line in read_metrics(old)]
    tokens = config.batch.size * config.data.seq_len
    assert read_curves(old, "tokens")["loss"][:, 0].tolist() == [tokens, 2 * tokens]
    np.testing.assert_allclose(read_curves(old, "time")["loss"][:, 0], np.cumsum(tokens / np.array(speeds)))
    (old / "config.yaml").unlink()
    with pytest.raises(SystemExit, match=r"has not logged tokens_seen.*Use --x step"):
        main(["plot", str(old), "--x", "tokens", "--out", str(tmp_path / "old.png")])


def test_any_metric_may_be_asked_for(tmp_path):
    command = ["plot", str(DATA / "run-v1"), "--out", str(tmp_path / "a.svg"), "--metric", "mtp_loss", "--metric"]
    main([*command, "balance_loss", "--x", "tokens"])
    picture = (tmp_path / "a.svg").read_text()
    assert [x in picture for x in ("mtp_loss", "balance_loss", "Tokens", "Training")] == [True, True, True, False]
    with pytest.raises(SystemExit, match=r"No run has logged update_rms\. --metric may be balance_loss, grad_norm"):
        main([*command, "update_rms"])
