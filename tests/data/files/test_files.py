"""Which files of a folder or a glob are read, and in what order."""

import json
import os
from pathlib import Path

import pytest

from jaxmuon.data.files.finding import find_files


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names, content=""):
    for path in map(Path, names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def found(*names):
    return " ".join(map(str, find_files(names).files))


def test_folders_and_globs():
    make("b.txt a/z.jsonl c.py .hidden/d.txt p/x.bin p/x.idx")
    assert found("p/x", ".", "**/*.py") == "p/x.idx a/z.jsonl b.txt c.py"
    assert find_files(["."]).skipped == [Path("c.py")]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("README.md LICENSE.txt dataset_infos.json data/a.parquet", "data/a.parquet"),
        ("README.md README_zh.md LICENSE.txt a.txt metadata.csv", "a.txt"),
        ("README.md testing.md training.md", "README.md testing.md training.md"),
        ("README.md", "README.md"),
        ("a.txt test-pilot.txt the-train.txt", "a.txt test-pilot.txt the-train.txt"),
        ("a.txt test.txt", "a.txt test.txt"),
        ("blood_test.jsonl test_drives.jsonl web.jsonl", "blood_test.jsonl test_drives.jsonl web.jsonl"),
        ("contest.csv train-0.csv train-1.csv", "contest.csv train-0.csv train-1.csv"),
    ],
)
def test_only_documents_are_read(names, expected):
    make(names)
    assert found(".") == found("**") == expected


def test_a_card_among_markdown_is_read_only_if_it_is_named():
    make("a.md README.md", "---\nlicense: mit\n---\n# Title\n")
    assert (found("."), found("README.md")) == ("a.md", "README.md")


def test_a_card_does_not_stand_in_for_data_that_is_not_read():
    make("README.md data.jsonl.xz")
    with pytest.raises(ValueError, match=r"has metadata, such as README\.md, but no data"):
        found(".")


def test_a_saved_folder_is_read_as_its_state_lists_it():
    make("a.arrow b.arrow cache-1f.arrow stale.arrow dataset_info.json")
    make("state.json", json.dumps({"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}))
    assert found(".") == found("*.arrow") == "b.arrow a.arrow"
    os.remove("a.arrow")
    with pytest.raises(ValueError, match=r"lists 'a\.arrow', which is not in its folder"):
        found(".")


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("data/test-00000-of-00001.parquet data/train-00000-of-00001.parquet", "test, train"),
        ("data/spare-00000-of-00001.parquet data/train-00000-of-00001.parquet", "spare, train"),
        ("test.jsonl train.jsonl", "test, train"),
        ("corpus.jsonl test.jsonl", "test, train"),
        ("test_hard.csv train.csv", "test, train"),
        ("gsm8k_test.jsonl train_large.jsonl", "test, train"),
        ("holdout.jsonl trainset.jsonl", "test, train"),
        ("testData.jsonl trainData.jsonl", "test, train"),
        ("train.txt valid.en.txt", "validation, train"),
        ("train/00.jsonl.zst val.jsonl.zst", "train, validation"),
        ("wiki.train.txt wiki.valid.txt", "train, validation"),
        ("en/c4-train.00000-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz", "train, validation"),
        ("dataset_dict.json later/data-0.arrow sooner/data-0.arrow", "later, sooner"),
    ],
)
def test_splits_are_not_mixed_in_silence(names, splits):
    make(names)
    for source in (".", "**"):
        with pytest.raises(ValueError, match=f"has the splits {splits}, which would be mixed"):
            found(source)
    assert f"mixing the splits {splits}" in find_files(["**/"]).describe()


def test_a_catalogue_beside_texts_is_skipped():
    make("a.txt titles.csv")
    assert (found("."), find_files(["."]).skipped) == ("a.txt", [Path("titles.csv")])
    make("data.csv", "id;text\n")
    with pytest.raises(ValueError, match=r"plain text, and the table data\.csv with a column 'text'"):
        found(".")


def test_data_that_is_still_packed_is_not_skipped():
    make("a.jsonl a.jsonl.xz pictures.zip")
    assert found(".") == "a.jsonl"
    make("b.jsonl.bz2")
    with pytest.raises(ValueError, match=r"b\.jsonl\.bz2, which is packed"):
        found(".")


def test_loops_of_links_are_entered_once():
    make("set/a.txt set/sub/b.txt elsewhere/c.txt beside.txt")
    for link, target in {"one": ".", "two": ".", "sub/up": "..", "out": "..", "z": "../elsewhere"}.items():
        os.symlink(target, f"set/{link}")
    assert found("set") == found("set/**/*.txt") == found("set/**/**/*.txt") == "set/a.txt set/sub/b.txt set/z/c.txt"


@pytest.mark.parametrize("create", [os.mkfifo, lambda name: os.symlink(name, name)])
@pytest.mark.parametrize("source", [".", "*.txt"])
def test_what_cannot_be_read_is_refused_before_it_is_opened(create, source):
    create("a.txt")
    with pytest.raises(ValueError, match=r"a\.txt is a broken link, a pipe or a device"):
        found(source)
