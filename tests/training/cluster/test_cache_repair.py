"""Only a damaged entry leaves the compilation cache. JAX itself writes the entries and gives the warnings."""

import warnings
import zlib

import filelock
import jax
import numpy as np
import pyarrow
import pytest

from jaxmuon.training.cluster import cache_repair
from jaxmuon.training.cluster.compilation_cache import caching_programs

PROGRAM = np.random.default_rng(0).bytes(5000)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    settings = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 0.0}
    before = {name: jax.config.values[name] for name in settings}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, value in settings.items():
        jax.config.update(name, value)
    yield tmp_path / "jaxmuon" / "xla"
    for name, value in before.items():
        jax.config.update(name, value)


def compile_for(size):
    """Returns the warnings that reach the user."""
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        with caching_programs():
            jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((size,), "float32")).compile()
    return [str(warning.message) for warning in shown]


def entries(cache):
    return {path: path.read_bytes() for path in cache.glob("*-cache")}


def test_a_cut_entry_is_replaced_and_others_of_its_function_stay(cache):
    compile_for(1)
    ((cut, whole),) = entries(cache).items()
    compile_for(2)
    cut.write_bytes(whole[:-20])
    others = {path: content for path, content in entries(cache).items() if path != cut}
    assert compile_for(1) == []
    assert len(others) == 1
    assert others.items() < entries(cache).items()
    assert compile_for(1) == []
    assert cut.read_bytes() != whole[:-20]


@pytest.mark.parametrize("error", [filelock.Timeout("lock"), OSError(5, "Input/output error")])
def test_another_error_costs_no_entry(error, cache, monkeypatch):
    compile_for(1)
    before = entries(cache)

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", fail)
    assert type(error).__name__ in compile_for(1)[0]
    assert entries(cache) == before != {}


@pytest.mark.parametrize("whole", [zlib.compress(PROGRAM), pyarrow.compress(PROGRAM, "zstd", asbytes=True)], ids=len)
def test_of_undated_entries_only_the_cut_ones_go(whole, tmp_path):
    for name, content in {"whole": whole, "cut": whole[:-1], "empty": b""}.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
    with cache_repair.repairing(tmp_path):
        assert sorted(path.name for path in tmp_path.glob("*-*")) == ["whole-atime", "whole-cache"]


def test_an_entry_that_another_run_is_writing_stays(cache, monkeypatch):
    compile_for(1)
    (cache / "half-cache").write_bytes(zlib.compress(PROGRAM)[:100])
    monkeypatch.setattr(cache_repair, "_SECONDS_FOR_LOCK", 0)
    with filelock.FileLock(cache / ".lockfile"), cache_repair.repairing(cache):
        assert (cache / "half-cache").exists()
