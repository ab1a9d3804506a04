"""`prepare` on several cores and hosts gives the tokens of one, and goes on after a failure."""

import json

import numpy as np
import pytest

from jaxmuon.cli import main
from jaxmuon.data import find_files
from jaxmuon.data.text.pair_record import read_record


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    for n in range(5):
        documents = [None] if n == 2 else [f"Text {k} of file {n}." for k in range(10 * n + 1)]
        (tmp_path / f"texts/{n}.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
    prepare("whole")
    return tmp_path / "texts"


def prepare(out, *flags):
    main(["prepare", "texts", "--tokenizer", "bytes", "--out", out, *flags])


@pytest.mark.slow
def test_parts_give_the_same_pair_and_those_that_were_done_are_not_made_again(texts, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jaxmuon.data.text.parts.PART_BYTES", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)  # So that the parts come in order.
    sound = (texts / "4.jsonl").read_text()
    (texts / "4.jsonl").write_text(f"{sound}{{")
    with pytest.raises(SystemExit, match=r"4\.jsonl"):
        prepare("parts")
    done = sorted(tmp_path.glob(".parts-of-parts/*.nulls"))
    assert len(done) == 4
    for note in done:  # Only a part that is kept still says so.
        note.write_text(str(int(note.read_text()) + 100))
    (texts / "4.jsonl").write_text(sound)
    prepare("parts")
    assert "skipped 401 whose text is null" in capsys.readouterr().out
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"parts{suffix}").read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()
    assert read_record(tmp_path / "parts.jaxmuon")[1:-1] == read_record(tmp_path / "whole.jaxmuon")[1:-1]
    assert not list(tmp_path.glob(".part*"))


def test_the_pairs_of_hosts_have_the_same_tokens_and_none_may_be_missing(texts, tmp_path):
    prepare("shared/a", "--processes=2", "--process-id=1")
    with pytest.raises(ValueError, match=r"a-host-00000-of-00002\.idx is missing"):
        find_files(["shared"])
    prepare("shared/a", "--processes=2", "--process-id=0")
    tokens = [np.fromfile(path.with_suffix(".bin"), np.uint16) for path in find_files(["shared"]).files]
    np.testing.assert_array_equal(np.concatenate(tokens), np.fromfile("whole.bin", np.uint16))
    prepare("shared/a")
    with pytest.raises(ValueError, match="different numbers of hosts"):
        find_files(["shared"])
    with pytest.raises(SystemExit, match="only 5 files"):
        prepare("shared/b", "--processes=6", "--process-id=0")
