"""The learning rate's schedules against closed forms, and the one program that serves any rate."""

import os
import subprocess

import jax
import numpy as np
import optax
import pytest
from runs import COMMAND, arguments, read_metrics, train
from steps import schedule_of

from jaxmuon.training.cluster.compilation_cache import caching_programs
from jaxmuon.training.config.files import load_config
from jaxmuon.training.step.schedules import PeakLearningRates

SMALL = ["mesh.stage=1", "batch.microbatches=1", "data.held_out=0"]


def config_of(steps, settings):
    return load_config("glm5-tiny", [f"steps={steps}", *(f"optimizer.{x}" for x in settings.split())])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("schedule=constant warmup_steps=4", [2, 4, 6, 8, 8, 8, 8, 8]),
        ("schedule=linear warmup_steps=2", [4, 8, 7, 6, 5, 4, 3, 2]),
        ("schedule=cosine warmup_steps=5", [1.6, 3.2, 4.8, 6.4, 8, 6.5, 3.5, 2]),
        ("schedule=wsd warmup_steps=2 decay_fraction=0.375", [4, 8, 8, 8, 8, 6, 4, 2]),
        ("schedule=wsd warmup_steps=0 decay_fraction=0.01", [8, 8, 8, 8, 8, 8, 8, 2]),
        ("schedule=wsd warmup_steps=4 decay_fraction=1", [2, 4, 6, 8, 6.5, 5, 3.5, 2]),
        ("schedule=wsd warmup_steps=16", [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4]),
    ],
)
def test_a_schedule_begins_at_its_start_and_holds_its_last_rate(settings, expected):
    schedule = schedule_of(config_of(8, f"learning_rate=8 final_lr_fraction=0.25 {settings}"), start=100)
    np.testing.assert_allclose(schedule(100 + np.arange(11)), expected + 3 * expected[-1:], rtol=1e-6)


@pytest.mark.parametrize(("peak", "warmup"), [(5e-3, 20), (3e-4, 7), (0.016, 1)])
def test_the_default_is_optaxs_warm_up_and_cosine(peak, warmup):
    config, counts = config_of(200, f"learning_rate={peak} warmup_steps={warmup}"), np.arange(200, dtype=np.int32)
    parts = optax.linear_schedule(peak / warmup, peak, warmup - 1), optax.cosine_decay_schedule(peak, 200 - warmup, 0.2)
    ours = jax.jit(lambda count, peak: schedule_of(config, peak=peak)(count))(
        counts, PeakLearningRates.of(config.optimizer).muon
    )
    np.testing.assert_allclose(ours, optax.join_schedules(parts, [warmup - 1])(counts), rtol=2e-6)


@pytest.mark.slow
def test_a_wsd_run_that_is_extended_before_its_decay_is_the_longer_run(tmp_path):
    wsd = *SMALL, "optimizer.schedule=wsd", "optimizer.decay_fraction=0.3", "checkpoint.keep=9"
    train(tmp_path / "extended", *wsd, "steps=6")
    (tmp_path / "extended" / "checkpoints" / "6").rename(tmp_path / "decayed")
    whole = train(tmp_path / "whole", *wsd, "steps=10")
    assert train(tmp_path / "extended", *wsd, "steps=10") == whole
    assert [line["learning_rate"] / 5e-3 for line in whole[5:]] == pytest.approx([1, 1, 11 / 15, 7 / 15, 0.2])


@pytest.mark.slow
def test_a_sweep_of_rates_compiles_once(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def programs_after(folder, *rates):
        subprocess.run(
            [*COMMAND, *arguments(tmp_path / folder, *SMALL, "steps=2", *rates)], check=True, env=environment
        )
        return sorted(path.name for path in (tmp_path / "jaxmuon" / "xla").glob("*-cache"))

    first = programs_after("a", "optimizer.learning_rate=0.01")
    assert any("step" in name for name in first)
    assert programs_after("b", "optimizer.learning_rate=0.02", "optimizer.adam_learning_rate=0.03") == first
    a, b = (read_metrics(tmp_path / folder)[0] for folder in "ab")
    ratios = [b[name] / a[name] for name in ("learning_rate", "update_rms/muon", "update_rms/adamw")]
    assert ratios == pytest.approx([2, 2, 3], rel=1e-5)


@pytest.fixture
def users_cache(tmp_path, monkeypatch):
    """Where the programs of someone who has given JAX no cache go."""
    before = jax.config.values["jax_compilation_cache_dir"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "jaxmuon" / "xla"
    jax.config.update("jax_compilation_cache_dir", before)


def cache_in_use():
    with caching_programs():
        return jax.config.values["jax_compilation_cache_dir"]


def test_the_cache_is_private_and_gives_way_to_the_users_own(users_cache):
    assert cache_in_use() == str(users_cache)
    assert users_cache.stat().st_mode & 0o777 == 0o700
    assert jax.config.values["jax_compilation_cache_dir"] is None
    jax.config.update("jax_compilation_cache_dir", own := str(users_cache.parent / "own"))
    assert cache_in_use() == own


@pytest.mark.parametrize(("depth", "mode"), [(0, 0o770), (0, 0o1777), (1, 0o707)])
def test_a_cache_that_others_can_write_is_not_used(users_cache, depth, mode, caplog):
    cache_in_use()
    (path := [users_cache, *users_cache.parents][depth]).chmod(mode)
    assert cache_in_use() is None
    assert f"others can write to {path}." in caplog.text
