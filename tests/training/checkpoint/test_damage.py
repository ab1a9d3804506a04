"""Whatever happens to a checkpoint's files, it gives the same numbers or one line that says how to go on."""

import gc
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import DATA
from steps import step_of

from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.config.files import revised, stored_config
from jaxmuon.training.state import to_parts

WHOLE = DATA / "run-v2" / "checkpoints" / "2"
FILES = sorted(path.relative_to(WHOLE) for path in WHOLE.rglob("*") if path.is_file())
ARRAYS = max(FILES, key=lambda name: (WHOLE / name).stat().st_size)


@pytest.fixture(scope="module")
def readers():
    """What `export` reads of a checkpoint and what resuming does, each with its result for the whole one."""
    config = stored_config(CheckpointReader(WHOLE).manifest.config)
    train_step = step_of(config)

    def export(path):
        return dict(CheckpointReader(path).weights())

    def resume(path):
        saved = CheckpointReader(path)
        saved.check_matches(train_step.state_spec)
        return saved.manifest, jax.device_get(to_parts(saved.restore(train_step.state_spec)))

    return [(read, read(WHOLE)) for read in (export, resume)]


def test_a_weight_whose_rule_has_changed_names_the_setting_that_keeps_it():
    saved = CheckpointReader(WHOLE)
    config = revised(
        stored_config(saved.manifest.config).model_dump(), {"optimizer": {"rules": {"*/o_proj/*": "adamw"}}}
    )
    with pytest.raises(ValueError, match=r"""set 'optimizer.rules=\{"layers/0/self_attn/o_proj/kernel": "(nor)?muon"""):
        saved.check_matches(step_of(config).state_spec)


def damage(path, kind, place, bit):
    content = bytearray(path.read_bytes())
    at = place % len(content)
    if kind == "delete":
        path.unlink()
    elif kind == "truncate":
        path.write_bytes(content[:at])
    else:
        content[at] ^= 1 << bit
        path.write_bytes(content)


def refusal(read, checkpoint, expected):
    try:
        np.testing.assert_equal(read(checkpoint), expected)
    except OSError as error:
        return str(error)


@pytest.mark.slow
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_any_damage_is_named_or_changes_nothing(readers, tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    name = random.choice([*FILES, ARRAYS, ARRAYS, ARRAYS])
    kind = random.choice(["flip", "flip", "truncate", "delete"])
    checkpoint = shutil.copytree(WHOLE, tmp_path_factory.mktemp("damaged") / "2")
    damage(checkpoint / name, kind, random.integers(2**20), random.integers(8))
    for read, expected in readers:
        if line := refusal(read, checkpoint, expected):
            assert line.startswith(f"{checkpoint} cannot be read. To use the one before, move it away.")
            assert "\n" not in line
            gc.collect()  # What a failed read leaves must not speak up later.
