import json
import os
import resource
import shutil

import numpy as np
import pytest

from jaxmuon.data.text.megatron import TokenFile
from jaxmuon.data.text.pair_writer import write_pair


@pytest.fixture
def folder(data_dir, tmp_path):
    return shutil.copytree(data_dir / "megatron", tmp_path / "pairs")


def sequences(folder, name):
    documents = json.loads((folder / f"{name}.expected.json").read_text())["documents"]
    return [np.array(sequence) for document in documents for sequence in document]


@pytest.mark.parametrize("name", ["uint16", "int32"])
def test_reading_what_megatron_wrote(folder, name):
    file, expected = TokenFile(folder / f"{name}.idx"), np.concatenate(sequences(folder, name))
    np.testing.assert_array_equal(file.read(3, file.length), expected[3:])


def test_writing_what_megatron_wrote(folder):
    runs = [run for ids in sequences(folder, "uint16") for run in [(ids[:1], False), (ids[1:], True)]]
    write_pair(folder / "ours.v2", runs, 65000)
    for suffix in ("bin", "idx"):
        assert (folder / f"ours.v2.{suffix}").read_bytes() == (folder / f"uint16.{suffix}").read_bytes()


def test_a_large_vocabulary_keeps_its_tokens(tmp_path):
    write_pair(tmp_path / "wide", [(np.array([70000, 1]), True)], 70001)
    assert TokenFile(tmp_path / "wide.idx").read(0, 2).tolist() == [70000, 1]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("int32.idx", lambda content: content[:-1], "int32.idx is truncated"),
        ("int32.idx", lambda content: content[:5], "int32.idx is truncated"),
        ("int32.idx", lambda content: b"X" + content[1:], "not a Megatron index"),
        ("int32.idx", lambda content: content[:17] + b"\7" + content[18:], "token type 7"),
        ("int32.idx", lambda content: content[:18] + b"\xff" * 8 + content[26:], "int32.idx is truncated"),
        ("int32.bin", lambda content: content[:-4], "int32.bin has 4,784 bytes, but its .idx describes 4,788"),
    ],
)
def test_a_damaged_pair_is_refused(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        TokenFile(folder / "int32.idx")


def test_a_pair_that_is_replaced_during_a_run_is_noticed(folder):
    file = TokenFile(folder / "uint16.idx")
    write_pair(folder / "uint16", [(np.arange(900), True)], 900)
    with pytest.raises(OSError, match="has changed"):
        file.read(0, 2)


def test_a_full_disk_is_named_and_leaves_the_earlier_pair(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: '.*pairs/uint16\.bin'"):
            write_pair(folder / "uint16", [(np.arange(900), True)], 900)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_killed_writer_is_cleared_away_and_a_running_one_is_not(tmp_path):
    out, runs = tmp_path / "out", [(np.arange(9), True)]

    def while_writing():
        shutil.copytree(out, tmp_path / "killed")
        with pytest.raises(ValueError, match="Another process is writing"):
            write_pair(out / "a", runs, 9)
        write_pair(out / "b", runs, 9)
        yield from runs

    write_pair(out / "a", while_writing(), 9)
    assert sorted(os.listdir(out)) == ["a.bin", "a.idx", "a.jaxmuon", "b.bin", "b.idx", "b.jaxmuon"]
    write_pair(tmp_path / "killed" / "a", runs, 9)
    assert sorted(os.listdir(tmp_path / "killed")) == ["a.bin", "a.idx", "a.jaxmuon"]
