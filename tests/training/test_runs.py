"""One small run, and all that can follow it: resuming, in any layout and with changes, exporting and plotting."""

import contextlib
import json
import re
import shutil
import struct
from pathlib import Path

import chex
import filelock
import numpy as np
import optax
import pytest
from flax import nnx
from runs import DATA, assert_same_course, read_metrics, saved_weights, train
from steps import save_config
from tensorboardX.proto.event_pb2 import Event

from jaxmuon.cli import main
from jaxmuon.data.files.documents import TextChunk
from jaxmuon.data.text.pair_writer import write_pair
from jaxmuon.data.tokenizers.tokenizer import load_tokenizer
from jaxmuon.models import load_pretrained
from jaxmuon.optim.base.paths import leaves_by_path
from jaxmuon.training.checkpoint.save import CheckpointWriter
from jaxmuon.training.config.files import load_config, stored_config
from jaxmuon.training.monitoring.curves import read_metrics as read_for_plot


@pytest.fixture(scope="module")
def uploads():
    """What a mounted bucket would hold of the metrics at each save: it takes a file only when that is closed."""
    return {}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, uploads):
    folder, closed, open_path, save = tmp_path_factory.mktemp("a run"), {}, Path.open, CheckpointWriter.save

    @contextlib.contextmanager
    def appending(path, *args, **options):
        with open_path(path, *args, **options) as file:
            yield file
        closed[path.name.partition(".")[0]] = path.read_bytes()

    def open_in_bucket(path, mode="r", *args, **options):
        return (appending if mode == "ab" and not options else open_path)(path, mode, *args, **options)

    def noting_uploads(writer, step, *args, **options):
        uploads[step] = dict(closed)
        save(writer, step, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_in_bucket)
        patch.setattr(CheckpointWriter, "save", noting_uploads)
        train(folder)
    return folder


@pytest.fixture
def killed(finished, tmp_path):
    """Killed while it saved step 4, and while it wrote a line."""
    folder = shutil.copytree(finished, tmp_path / "killed")
    shutil.rmtree(folder / "checkpoints" / "6")
    (folder / "checkpoints" / "4").rename(folder / "checkpoints" / "4.orbax-checkpoint-tmp")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    return folder


def test_metrics_have_one_line_a_step(finished):
    lines = read_metrics(finished)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in lines if "eval_loss" in line] == [4, 6]
    health = {"tokens_seen", "max_attention_logit", "update_rms/muon", "update_rms/adamw"}
    assert lines[0].keys() == {"step", "loss", "lm_loss", "grad_norm", "learning_rate", "initial_eval_loss"} | health
    assert [line["tokens_seen"] for line in lines] == [4 * 16 * step for step in range(1, 7)]
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]


def test_the_held_out_loss_is_the_mean_over_its_samples(finished):
    text = np.frombuffer((DATA / "README.md").read_bytes(), np.uint8).astype(int)
    rows = np.lib.stride_tricks.sliding_window_view(text, 17)[::16]
    rows = rows[-round(0.05 * len(rows)) :]
    logits = nnx.jit(lambda model: model(rows[:, :-1]))(load_pretrained(DATA / "llama"))
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()
    lines = read_metrics(finished)
    assert lines[0]["initial_eval_loss"] == pytest.approx(float(expected), rel=1e-5)
    assert lines[-1]["eval_tokens"] == 16 * len(rows)


def test_metrics_reach_a_mounted_bucket_before_their_checkpoint(finished, uploads):
    assert {step: files["metrics"].count(b"\n") for step, files in uploads.items()} == {2: 2, 4: 4, 6: 6}
    assert 0 < len(uploads[2]["events"]) < len(uploads[6]["events"])


def test_tensorboard_has_the_same_curves(finished):
    (path,), points = (finished / "tensorboard").iterdir(), {}
    records = path.read_bytes()
    while records:
        (size,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        points |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    expected = {(x["step"], name): x[name] for x in read_for_plot(finished) for name in x if name != "step"}
    assert {key: points.pop(key) for key in expected} == pytest.approx(expected)
    layers = ["embed", "layers/0", "layers/1", "layers/2", "layers/3", "norm", "head"]
    assert {name for _, name in points if "_norm/" in name} == {
        f"{kind}_norm/{x}" for kind in ("grad", "weight") for x in layers
    }
    assert np.linalg.norm([points[6, f"grad_norm/{x}"] for x in layers]) == pytest.approx(expected[6, "grad_norm"])
    head = saved_weights(finished, 4)["head/kernel"]
    assert points[5, "weight_norm/head"] == pytest.approx(np.linalg.norm(np.float64(head)))


def test_the_same_command_resumes_to_the_same_numbers(finished, killed, capsys):
    (killed / "metrics.jsonl").write_text((killed / "metrics.jsonl").read_text().partition("\n")[2])
    assert train(killed, "--profile") == read_metrics(finished)[1:]
    assert re.search(r"Resuming from step 2.*\nCompiled and loaded in [\d.]+ s", capsys.readouterr().out)
    assert np.all(np.diff([line["elapsed_seconds"] for line in read_for_plot(killed)]) > 0)
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["2", "4", "6"]
    assert list(killed.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    train(killed, "mesh.stage=2", "checkpoint.keep=9")
    assert "already done" in capsys.readouterr().out


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.stage=2 mesh.data=2 mesh.tensor=2 batch.microbatches=2 pipeline.schedule=gpipe",
        pytest.param("mesh.stage=1", marks=pytest.mark.slow),
    ],
)
def test_resuming_in_another_layout(finished, killed, layout, capsys):
    assert_same_course(train(killed, *layout.split()), read_metrics(finished))
    assert "Changed  mesh.stage from 4 to" in capsys.readouterr().out
    chex.assert_trees_all_close(saved_weights(killed, 6), saved_weights(finished, 6), atol=2e-5)


def test_a_failed_save_says_so_and_leaves_the_earlier_ones(finished, killed, monkeypatch):
    def no_space(path, *arguments, open_file=open, **options):
        if str(path).endswith("commit_success.txt"):  # The last act of a save, long after the run has gone on.
            raise OSError("No space left on device")
        return open_file(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", no_space)
        with pytest.raises(SystemExit, match=r"Saving step 4 .* failed.*No space left"):
            train(killed, "checkpoint.keep=1")
    assert [path.name for path in (killed / "checkpoints").iterdir()] == ["2"]
    chex.assert_trees_all_equal(saved_weights(killed, 2), saved_weights(finished, 2))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed is 1, but the checkpoint .* Set seed to 0"),
        ("model.rms_norm_eps=0.1", "Set model.rms_norm_eps to 1e-06"),
        (f"data.path={__file__}", "other data"),
        ("steps=5", "Set steps to 6 or more"),
        ("optimizer.learning_rate=1", "done its 6 steps with other settings: optimizer.learning_rate is 1.0 and was"),
    ],
    ids=["seed", "model", "data", "steps", "rate"],
)
def test_resuming_as_another_run_is_refused(finished, override, message, no_compiling):
    before = (finished / "config.yaml").read_text(), read_metrics(finished)
    with pytest.raises(SystemExit, match=message):
        train(finished, override)
    assert ((finished / "config.yaml").read_text(), read_metrics(finished)) == before


def test_a_changed_copy_of_the_tokenizer_is_not_exported(killed, tmp_path):
    (killed / "tokenizer" / "tokenizer_config.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"tokenizer_config\.json is not as the run left it"):
        main(["export", str(killed), str(tmp_path / "out")])


def test_a_folder_that_was_there_survives_a_refusal(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(SystemExit, match="does not exist"):
        train(tmp_path / "new" / "..", "data.path=absent")
    assert (tmp_path / "thesis.txt").exists()


def test_a_run_that_was_given_a_url_still_opens(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stray = shutil.copytree(finished, tmp_path / "gs:" / "bucket" / "run")
    config = load_config(stray / "config.yaml").model_copy(update={"output_dir": "gs://bucket/run"})
    save_config(config, stray / "config.yaml")
    with pytest.raises(SystemExit, match=r"before is in the local folder \./gs:/bucket/run"):
        main(["train", "glm5-tiny", "output_dir=gs://bucket/run"])
    moved = stray.rename(tmp_path / "mounted")
    main(["train", str(moved / "config.yaml"), f"output_dir={moved}"])
    assert "already done" in capsys.readouterr().out
    assert stored_config(config.model_dump(mode="json")) == config


def test_a_moved_run_is_found_by_its_own_config(finished, tmp_path):
    config = shutil.copytree(finished, tmp_path / "moved") / "config.yaml"
    (tmp_path / "longer.yaml").write_text("extends: moved/config.yaml\nsteps: 9")
    assert load_config(config).output_dir == load_config(tmp_path / "longer.yaml").output_dir == str(config.parent)
    assert load_config(config, ["output_dir=other"]).output_dir == "other"
    assert load_config(shutil.copy(config, tmp_path)).output_dir == str(finished)
    save_config(load_config(config), config)  # As by a start that saved no checkpoint.
    config = config.parent.rename(tmp_path / "again") / "config.yaml"
    assert load_config(config).output_dir == str(config.parent)
    config.write_text(config.read_text().replace("/moved", "/edited"))
    assert load_config(config).output_dir == str(tmp_path / "edited")
    assert load_config(DATA / "run-v1" / "config.yaml").output_dir == str(DATA / "run-v1")


def test_a_resumed_run_needs_nothing_from_the_hub(finished, tmp_path, monkeypatch):
    snapshots = {name: shutil.copytree(DATA / "llama", tmp_path / (name * 40)) for name in "ab"}
    edited = json.loads((DATA / "llama" / "config.json").read_text()) | {"rms_norm_eps": 0.5}
    (snapshots["b"] / "config.json").write_text(json.dumps(edited))
    folder = shutil.copytree(finished, tmp_path / "run")

    def model(latest, *overrides):
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(snapshots[latest]))
        return load_config(
            "glm5-tiny", ["model.pretrained=lab/model", "data.path=a", f"output_dir={folder}", *overrides]
        )

    save_config(begun := model("a", "model.revision=main"), folder / "config.yaml")
    assert begun.model.revision == "a" * 40
    assert model("b") == model("b", "model.revision=main") == begun
    assert model("b", f"model.revision={'b' * 40}").model.revision == "b" * 40  # Which resuming then refuses.
    assert model("b", "output_dir=new").model.rms_norm_eps == 0.5


def test_a_recipes_later_choice_does_not_change_a_run_under_way(tmp_path):
    folder = shutil.copytree(DATA / "run-v1", tmp_path / "run")

    def mtp_input(*overrides):
        return load_config("glm5-744b-muon", overrides).loss.mtp_input

    assert (mtp_input(), mtp_input(f"output_dir={folder}")) == ("after_norm", "before_norm")
    assert mtp_input(f"output_dir={folder}", "loss.mtp_input=after_norm") == "after_norm"

    def balancing(name, *overrides):
        config = load_config(name, overrides)
        return config.optimizer.learning_rate, config.loss.balance_weight, config.loss.expert_bias_rate

    assert balancing("glm5-tiny", f"output_dir={folder}") == (5e-3, 1e-4, 1e-3)
    save_config(load_config("glm5-tiny"), folder / "config.yaml")  # As by a start that saved no checkpoint.
    assert balancing("glm5-tiny", f"output_dir={folder}") == (5e-3, 1e-4, 1e-3) != balancing("glm5-tiny")
    assert (
        load_config(
            "glm5-744b-muon",
            [
                f"init_from={folder}",
                "mesh={stage: 1, data: 1, tensor: 1, expert: 1}",
                "pipeline.chunks_per_stage=1",
                "loss.mtp_depths=1",
            ],
        ).loss.mtp_input
        == "before_norm"
    )


def test_a_live_run_keeps_its_folder(killed, no_compiling):
    with filelock.FileLock(killed / ".lock"), pytest.raises(SystemExit, match="Another process is running"):
        train(killed)
    assert (killed / "checkpoints" / "4.orbax-checkpoint-tmp").exists()


def test_export(finished, tmp_path):
    main(["export", str(finished), str(tmp_path), "--step", "4"])
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    model, trained = load_pretrained(tmp_path), saved_weights(finished, 4)
    chex.assert_trees_all_equal(leaves_by_path(nnx.state(model)), trained)
    (ids,) = load_tokenizer(str(tmp_path)).encode([TextChunk("", "é <0x41>\n", True)])
    assert bytes(ids.tolist()).decode() == "é <0x41>\n"
    with pytest.raises(SystemExit, match="not an empty folder"):
        main(["export", str(finished), str(tmp_path)])


def test_a_pretrained_model_starts_with_the_loss_and_gradient_of_transformers(tmp_path):
    expected = dict(np.load(DATA / "llama" / "expected.npz"))
    for n, row in enumerate(expected["input_ids"]):
        write_pair(tmp_path / str(n), [(row, True)], 256)
    sources = json.dumps({str(tmp_path / str(n)): 1 for n in range(2)})
    settings = "steps=1 data.seq_len=39 data.held_out=0 batch.size=2 batch.microbatches=1 mesh.stage=2 mesh.data=2"
    (line,) = train(tmp_path / "run", f"data.path={sources}", *settings.split(), "optimizer.name=adamw")
    assert all(line[name] == pytest.approx(float(expected[name]), rel=1e-5) for name in ("loss", "grad_norm"))


def test_plot(finished, killed, tmp_path):
    main(["plot", str(finished), str(killed), "--out", str(tmp_path / "runs.svg")])
    picture = (tmp_path / "runs.svg").read_text()
    assert all(text in picture for text in (str(finished), str(killed), "Held-out loss"))
