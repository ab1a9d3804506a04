"""Only a damaged entry leaves the compilation cache."""

import zlib

import filelock
import numpy as np
import pyarrow
import pytest

from jaxmuon.training.cluster import cache_repair

PROGRAM = np.random.default_rng(0).bytes(5000)


@pytest.mark.parametrize("whole", [zlib.compress(PROGRAM), pyarrow.compress(PROGRAM, "zstd", asbytes=True)], ids=len)
def test_of_undated_entries_only_the_cut_ones_go(whole, tmp_path):
    for name, content in {"whole": whole, "cut": whole[:-1], "empty": b""}.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
    cache_repair.settle_undated_entries(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*-*")) == ["whole-atime", "whole-cache"]


def test_an_entry_that_another_run_is_writing_stays(tmp_path, monkeypatch):
    cache = tmp_path
    (cache / "half-cache").write_bytes(zlib.compress(PROGRAM)[:100])
    monkeypatch.setattr(cache_repair, "_SECONDS_FOR_LOCK", 0)
    with filelock.FileLock(cache / ".lockfile"):
        cache_repair.settle_undated_entries(cache)
    assert (cache / "half-cache").exists()
