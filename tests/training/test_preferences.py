"""DPO against results recorded from TRL, and runs on pairs."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
from runs import DATA, assert_same_course, read_metrics, saved_weights, saved_with_noise

from jaxmuon.cli import main
from jaxmuon.data import ByteTokenizer
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import data_spec
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.run_folder import RunFolder

CASE = DATA / "dpo"
EXPECTED = dict(np.load(CASE / "expected.npz"))
METRICS = ("chosen_reward", "rejected_reward", "reward_margin", "reward_accuracy")


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = shutil.copytree(CASE / "policy", tmp_path_factory.mktemp("models") / "policy")
    shutil.copytree(DATA / "tokenizers" / "byte_level", folder, dirs_exist_ok=True)
    shutil.copy(CASE / "chat_template.jinja", folder)
    return folder


def train(folder, *overrides):
    main(["train", "smollm2-dpo", f"output_dir={folder}", "data.seq_len=128", "trackers=[]", *map(str, overrides)])
    return read_metrics(folder)


def scored(capsys, *arguments):
    capsys.readouterr()
    main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def write_pairs(path, numbers):
    path.write_text(
        "".join(json.dumps({"prompt": f"{n} is", "chosen": " good", "rejected": " bad"}) + "\n" for n in numbers)
    )
    return path


def test_eval_gives_the_loss_and_rewards_of_trl_in_every_form(policy, capsys):
    paths = {form: str(CASE / f"{form}.jsonl") for form in ("text", "implied_text", "chat", "implied_chat")}
    data = f"data.path={json.dumps(dict.fromkeys(paths.values(), 1))}", "data.format=preference", "data.seq_len=128"
    score = scored(capsys, policy, *data, "batch.size=2", "loss.dpo_beta=0.3", f"loss.reference={CASE}/reference")
    assert score["pairs"] == 19
    for form, path in paths.items():
        for name in ("loss", *METRICS):
            assert score["sources"][path][name] == pytest.approx(EXPECTED[f"{form}/{name}"], abs=2e-5), (form, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "batch.microbatches=3",
        "mesh.stage=2 mesh.context=2 mesh.tensor=2 batch.microbatches=3",
        "mesh.data=3 mesh.context=2 batch.microbatches=1",
    ],
)
def test_a_step_has_the_loss_and_gradients_of_trl(policy, tmp_path, layout):
    """Its three rows have two pairs, two and one."""
    data = f"data.path={CASE}/chat.jsonl", "data.held_out=0", "batch.size=3", "steps=1", *layout.split()
    keeping_the_gradient = "optimizer={name: adamw, adam_b1: 0, clip_norm: null}"
    loss = "loss.dpo_beta=0.3", f"loss.reference={CASE}/reference"
    (line,) = train(tmp_path, f"model.pretrained={policy}", *data, *loss, keeping_the_gradient)
    for name in ("loss", *METRICS):
        assert line[name] == pytest.approx(EXPECTED[f"chat/{name}"], abs=2e-5)
    saved = CheckpointReader(tmp_path / "checkpoints" / "1")
    config = load_config(tmp_path / "config.yaml")
    for path, place in saved._places.items():
        slot = () if place.stage is None else (place.stage, place.slot)
        grad = saved._open("optimizer/muon/mu", place.stack).read(slot)
        expected = EXPECTED[f"grad/{config.model.tensor_name(path)}"]
        expected = expected.T if path.endswith("/kernel") else expected
        np.testing.assert_allclose(grad, expected, atol=1e-4 * np.abs(expected).max(), err_msg=path)


@pytest.mark.slow
def test_a_run_learns_a_preference_and_keeps_its_reference_when_it_resumes(policy, tmp_path, capsys):
    model = shutil.copytree(policy, tmp_path / "model")
    run = tmp_path / "run"
    settings = [f"model.pretrained={model}", f"data.path={write_pairs(tmp_path / 'a.jsonl', range(200))}"]
    settings += ["steps=6", "checkpoint={every: 3}", "optimizer.learning_rate=1e-2"]
    lines = train(run, *settings)
    assert (lines[0]["dpo_loss"], lines[0]["initial_eval_loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert (lines[-1]["eval_reward_accuracy"], lines[-1]["eval_pairs"]) == (pytest.approx(1), 10)
    held_out = f"data.path={write_pairs(tmp_path / 'b.jsonl', range(190, 200))}"
    unseen = f"data.path={write_pairs(tmp_path / 'c.jsonl', range(300, 310))}"
    assert scored(capsys, run, unseen)["reward_margin"] > 0

    shutil.copy(CASE / "reference" / "model.safetensors", model)  # Now only the stored scores are right.
    assert scored(capsys, run, held_out)["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)
    with pytest.raises(SystemExit, match="not those with which the run began"):
        scored(capsys, run, unseen)
    shutil.rmtree(run / "checkpoints" / "6")
    with pytest.raises(SystemExit, match="not those with which the run began"):
        train(run, *settings, f"loss.reference={model}")
    assert_same_course(train(run, *settings), lines)

    shutil.rmtree(run / "checkpoints" / "6")
    (run / "reference.npz").unlink()
    shutil.copy(policy / "model.safetensors", model)
    assert_same_course(train(run, *settings), lines)


@pytest.mark.slow
def test_eval_gives_what_a_run_with_adapters_did_in_bfloat16(policy, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(policy.parent)
    pairs, others = write_pairs(tmp_path / "a.jsonl", range(20)), write_pairs(tmp_path / "b.jsonl", range(30, 40))
    settings = "model.pretrained=policy", "lora.rank=2", "dtype=bfloat16", "steps=2", "optimizer.learning_rate=1e-3"
    *_, last = train(tmp_path / "run", *settings, f"data.path={pairs}", f"eval.data.b={others}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run" / "reference.npz").unlink()
    margin = scored(capsys, "run", f"data.path={others}")["reward_margin"]
    assert margin == pytest.approx(last["eval_reward_margin/b"], rel=1e-3)


def test_no_source_trains_on_a_prompt_or_a_side_that_another_holds_out(policy, tmp_path):
    sources = {
        "given": [{"prompt": f"{n} is", "chosen": " good", "rejected": " bad"} for n in range(40)],
        "same_prompts": [{"prompt": f"{n} is", "chosen": " fine", "rejected": " poor"} for n in range(39, -1, -1)],
        "implied": [
            {"chosen": f"x {n} is good", "rejected": f"x {n} {end}"} for end in ("no", "is bad") for n in range(20)
        ],
    }
    for name, records in sources.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    paths = json.dumps({f"{tmp_path}/{name}.jsonl": 1 for name in sources})
    config = load_config("smollm2-dpo", [f"model.pretrained={policy}", f"data.path={paths}"])
    data = Dataset(data_spec(config), RunFolder(tmp_path / "run"))
    assert [len(source.members) // 2 for source in data.held_out] == [2, 2, 2]
    assert [len(source.members) // 2 for source in data.training] == [36, 36, 36]


@pytest.mark.slow
def test_a_layer_for_further_tokens_keeps_its_bits(tmp_path):
    config = load_config("glm5-tiny", ["model.num_hidden_layers=1", "mesh.stage=1"])
    before = saved_with_noise(config, tmp_path / "model")
    data = f"data.path={write_pairs(tmp_path / 'a.jsonl', range(20))}", f"data.tokenizer={tmp_path}/model"
    for name, content in ByteTokenizer().files.items():
        (tmp_path / "model" / name).write_bytes(content)
    sizes = "steps=2", "data.seq_len=32", "data.held_out=0", "optimizer.weight_decay=0.1"
    train(tmp_path / "run", f"model.pretrained={tmp_path}/model", *data, *sizes)
    after = saved_weights(tmp_path / "run", 2)
    np.testing.assert_array_equal(after["mtp/projection/eh_proj/kernel"], before.mtp.projection.eh_proj.kernel[...])
    np.testing.assert_array_equal(after["mtp/block/mlp/router/bias"], before.mtp.block.mlp.router.bias[...])
    assert not np.array_equal(after["norm/scale"], jax.device_get(before.norm.scale[...]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.format=chat loss.dpo_beta=0.5", "only data.format=preference reads it"),
        ("data.format=chat", "set data.format=preference"),
        ("loss.z_weight=0.1", "no such term"),
        ("data.seq_len=40", "no pair .* with both its sides.* Set it to 6\\d"),
        (f"loss.reference={DATA}/llama", "cannot be the reference model.*only 256 tokens"),
        ("data.path=null", "records with `prompt`"),
    ],
)
def test_mistakes_are_named_before_anything_compiles(policy, tmp_path, overrides, message, no_compiling):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path / "run", f"model.pretrained={policy}", f"data.path={CASE}/chat.jsonl", *overrides.split())
