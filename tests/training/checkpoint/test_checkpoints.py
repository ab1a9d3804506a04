"""The stored formats: each version opens and continues, and damage shows."""

import json
import shutil

import jax
import jax.numpy as jnp
import pytest
from runs import DATA, assert_same_course, read_metrics

from jaxmuon.cli import main
from jaxmuon.data.text.megatron import TokenFile
from jaxmuon.data.text.pair_writer import write_pair
from jaxmuon.training.checkpoint.checksums import checksums
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.config.files import stored_config


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stored_run_opens_and_continues(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / f"run-v{version}", tmp_path / "run"))
    tokens = TokenFile(DATA / "megatron" / "uint16.idx")
    write_pair(tmp_path / "tokens", [(tokens.read(0, tokens.length) % 256, True)], 256)
    main(["train", "config.yaml", "mesh.stage=1"])
    with open("continued.jsonl") as file:
        assert_same_course(read_metrics(tmp_path / "run")[2:], [*map(json.loads, file)])


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(DATA / "run-v2" / "checkpoints" / "2", tmp_path / "2")


@pytest.mark.parametrize(
    ("old", "new"), [('"updates": 2', '"updates": 3'), ('"format_version": 2', '"format_version": 1')]
)
def test_a_changed_manifest_is_noticed(checkpoint, old, new):
    path = checkpoint / "_CHECKPOINT_METADATA"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(OSError, match="manifest does not match its checksum"):
        CheckpointReader(checkpoint)


def test_the_manifest_has_each_sources_place(checkpoint):
    manifest = CheckpointReader(checkpoint).manifest
    ((reading,),), config = [source["read"] for source in manifest.data], stored_config(manifest.config)
    assert (reading["drawn"], reading["seq_len"]) == (2 * config.batch.size, config.data.seq_len)


def test_a_checksum_sees_order_and_not_sharding():
    x = jnp.arange(48.0).reshape(4, 12)
    mesh = jax.make_mesh((2, 4), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    assert checksums(jax.device_put(x, jax.NamedSharding(mesh, jax.P("b", "a")))) == checksums(x)
    assert len(set(checksums([x, x[::-1], x.at[0, 0].set(-0.0), x.astype("bfloat16"), x > 3, jax.random.key(0)]))) == 6
