import re
from pathlib import Path

import jax
import pytest
from ruamel.yaml import YAML
from steps import save_config

from jaxmuon.models import family
from jaxmuon.training.cluster.layout import Layout, resolve_layout
from jaxmuon.training.cluster.mesh import build_mesh
from jaxmuon.training.config import suggestions
from jaxmuon.training.config.files import dotted, load_config
from jaxmuon.training.config.settings import Config, NewtonSchulzConfig

MANUAL = (Path(__file__).parents[3] / "docs" / "config.md").read_text("utf-8")
ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def test_overrides_beat_the_file_which_beats_its_base(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: glm5-tiny\nseed: 1\nsteps: 7\noptimizer: {lr_ratio: {'layers/*': 2}}")
    path = tmp_path / "my run.yaml"
    path.write_text("extends: base.yaml\n\nseed: 2 # Café\nsteps: 8\n", encoding="utf-8-sig", newline="\r\n")
    overrides = ["steps=9", "optimizer.learning_rate=1e-3", "optimizer.lr_ratio.layers/0/*=0", "data.path=draft #2: 10"]
    config = load_config(str(path), overrides)
    assert (config.steps, config.seed, config.model.hidden_size, config.output_dir) == (9, 2, 96, "runs/my run")
    assert (config.optimizer.learning_rate, config.data.path) == (0.001, "draft #2: 10")
    assert list(config.optimizer.lr_ratio.items()) == [("layers/0/*", 0), ("layers/*", 2)]


def test_a_model_or_a_source_replaces_the_one_before(tmp_path, data_dir):
    (path := tmp_path / "run.yaml").write_text("extends: glm5-tiny\ndata: {tokenizer: bytes, path: {a.txt: 1}}")
    overrides = [f"model.pretrained={data_dir / 'llama'}", "model.rms_norm_eps=0.5", "data.path={b.txt: 1, c d: 2}"]
    config = load_config(str(path), overrides)
    assert (config.model.hidden_size, config.model.rms_norm_eps, config.data.tokenizer) == (32, 0.5, None)
    assert config.data.path == {"b.txt": 1, "c d": 2}
    assert load_config("glm5-tiny", ["model.model_type=llama"]).model.hidden_size == 96


def test_a_saved_config_loads_as_it_was(tmp_path):
    config = load_config("glm5-tiny", ['optimizer.lr_ratio={"norm/*": 0, "*": 0.5}', "output_dir=2024"])
    save_config(config, tmp_path / "config.yaml")
    loaded = load_config(str(tmp_path / "config.yaml"))
    assert loaded == config
    assert list(loaded.optimizer.lr_ratio) == ["norm/*", "*"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("steps: 1\nsteps: 2", "line 2: found duplicate key"),
        ("model:\n\tvocab_size: 3", "line 2"),
        ("steps: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("extends: run.yaml", "cycle"),
        ("extends: glm5-tiny\ndata.path: a.txt", "indent `path:` under `data:`"),
        ("optimizer:\n  lr_ratio:\n    */scale: 0", "line 3.*Quote a glob"),
        ("extends: glm5-huge", "neither a file nor a recipe.*glm5-tiny"),
        ("steps: 1", "model is missing.*extends: glm5-tiny"),
        ("extends: glm5-tiny\nbatch: 4", "batch is 4, but should hold settings.*batch.size=16"),
        pytest.param("#" * 100_000, "larger than", id="huge"),
        pytest.param(ALIASES, "aliases that stand for more than", id="aliases"),
        pytest.param(ALIASES.replace("[", "{<<: [").replace("]", "]}"), "aliases that stand for", id="merges"),
        pytest.param("steps: " + "[" * 40 + "]" * 40, "nested more than 32 deep", id="deep"),
        ("steps: &a [*a]", "nested more than 32 deep"),
        ("steps: !!bool 3", "not valid YAML"),
        ("extends: glm5-tiny\noptimizer: {warmup_steps: 3000000000}", "should be less than 2147483648"),
        ("extends: glm5-tiny\nmesh: {data: 1000000000000}", "mesh.data is 1000000000000"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_config(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ("lr optimizer.lr optimizer.learning-rate learnign_rate optimizer.lerning_rat", "optimizer.learning_rate"),
        ("max_steps step", "steps"),
        ("num_epochs", "epochs"),
        ("batch_size data.batch_size batch.sizes", "batch.size"),
        ("grad_clip optimizer.max_grad_norm", "optimizer.clip_norm"),
        ("resume_from checkpoint.init_from", "init_from"),
        ("scheduler schedule", "optimizer.schedule"),
        ("optimizer.betas", "optimizer.adam_b1 or optimizer.adam_b2"),
        ("model.num_experts", "model.n_routed_experts"),
        ("mesh.size optimizer.min_lr optimizer.min_learning_rate optimizer.decay_steps warmup_ratio", None),
        ("loss.kl_weight data.shuffle data.tokens model.head_dim batch.micro_batch_size optimizer.steps", None),
    ],
)
def test_a_wrong_key_gets_a_real_synonym_or_none(keys, meant):
    for key in keys.split():
        with pytest.raises(ValueError, match=f"^{key} is not a setting") as raised:
            load_config("glm5-tiny", [f"{key}=1"])
        assert re.findall(r"Did you mean (.*)\?", str(raised.value)) == ([meant] if meant else [])


def test_every_synonym_is_of_a_setting():
    of_other_families = {"model.num_experts", "model.num_key_value_heads"}
    assert suggestions._SYNONYMS.keys() - dotted(load_config("glm5-tiny").model_dump()).keys() == of_other_families


@pytest.mark.parametrize(
    "override",
    [
        "init_from=",
        "tokens=10B",
        "epochs=0",
        "eval.data=a.txt",
        "eval.data.a.b=c",
        "data.format=json",
        "data.mask_documents=yes",
        "checkpoint.keep_every=0",
        "optimizer.schedule=cos",
        "optimizer.decay_fraction=20",
    ],
)
def test_a_bad_value_gets_an_example_that_works_and_sets_something(override, data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "base").symlink_to(data_dir / "run-v2")
    with pytest.raises(ValueError, match="would work") as raised:
        load_config("glm5-tiny", [override])
    (example,) = re.findall(r"For example, (\S+) would work", str(raised.value))
    assert example.startswith(override[:6])
    assert "null" not in example
    load_config("glm5-tiny", [example])


def test_a_loop_of_links_is_no_config(tmp_path):
    (tmp_path / "run.yaml").symlink_to("run.yaml")
    with pytest.raises(ValueError, match="neither a file nor a recipe"):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(("devices", "stages"), [(1, 1), (4, 2)])
def test_the_recipe_fits_the_devices_there_are(monkeypatch, devices, stages):
    available = jax.devices("cpu")[:devices]
    monkeypatch.setattr(jax, "devices", lambda: available)
    assert dict(build_mesh(load_config("glm5-tiny").layout)[1].shape) == {
        "stage": stages,
        "data": 1,
        "expert": 1,
        "tensor": 1,
    }
    with pytest.raises(ValueError, match=f"make 5 devices, but there are {devices} .cpu.. Set them to multiply"):
        build_mesh(load_config("glm5-tiny", ["mesh.stage=5"]).layout)


@pytest.mark.parametrize(
    ("overrides", "devices", "stages", "replicas"),
    [("", 8, 2, 4), ("", 1, 1, 1), ("batch.size=12", 3, 1, 3), ("mesh.stage=1 mesh.tensor=2", 8, 1, 4)],
)
def test_automatic_replicas_take_the_devices_that_are_left(monkeypatch, overrides, devices, stages, replicas):
    config = load_config("glm5-tiny", ["mesh.data=auto", "batch.microbatches=2", *overrides.split()])
    mesh = resolve_layout(config.layout, devices)
    assert (mesh.stage, mesh.data) == (stages, replicas)
    available = jax.devices("cpu")[:devices]
    monkeypatch.setattr(jax, "devices", lambda: available)
    assert build_mesh(config.layout)[1].axis_sizes == (stages, replicas, 1, mesh.tensor)


@pytest.mark.parametrize(
    ("override", "devices", "message"),
    [
        ("mesh.stage=2", 3, "3 devices do not divide into replicas of mesh.stage = 2"),
        ("mesh.stage=1", 3, "On 3 devices mesh.data=auto is 3, and then batch.size is 16"),
        ("mesh.expert=4", 2, "On 2 devices mesh.data=auto is 2, and then mesh.expert is 4"),
    ],
)
def test_automatic_replicas_are_checked(override, devices, message):
    with pytest.raises(ValueError, match=message):
        resolve_layout(load_config("glm5-tiny", ["mesh.data=auto", override]).layout, devices)


def test_automatic_replicas_are_at_least_what_the_experts_need():
    config = load_config("glm5-tiny", ["mesh.data=auto", "mesh.stage=1", "mesh.tensor=2", "mesh.expert=4"])
    assert Layout.smallest(config.layout).shape == (1, 1, 2, 2)


def test_the_manual_names_every_setting():
    manual = set(re.findall(r"`([\w.]+)`", MANUAL))
    built_in = [own for own in family._families.values() if own.__module__.startswith("jaxmuon.")]
    keys = dotted(load_config("glm5-tiny").model_dump()) | {
        f"model.{key}": 0 for own in built_in for key in own.model_fields
    }
    assert [key for key in keys if (key.rpartition(".")[2] if key.startswith("model.") else key) not in manual] == []


def test_the_manual_gives_the_defaults_of_the_code():
    sections = {f"{name}.": field.annotation for name, field in Config.model_fields.items()} | {"": Config}
    sections["optimizer.newton_schulz."] = NewtonSchulzConfig
    table = MANUAL.partition("## Settings")[2].partition("## The model")[0]
    for names, defaults in re.findall(r"^\| (`.*?`) \| ?(.*?) ?\|", table, re.MULTILINE):
        keys = re.findall(r"`(.*?)`", names)
        for key, default in zip(keys, (defaults.split(", ") * len(keys))[: len(keys)], strict=True):
            section, dot, name = key.rpartition(".")
            field = sections[section + dot].model_fields[name]
            if key != "output_dir":  # Its default comes from the config's name.
                expected = (
                    "required"
                    if field.is_required()
                    else field.get_default(call_default_factory=True, validated_data={})
                )
                assert YAML(typ="safe").load(default) == expected, key
