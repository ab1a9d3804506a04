"""A source with too many documents to list is known by its files. Still nothing that is trained on is scored."""

import shutil

import numpy as np
import pytest
from phases import Phase

from jaxmuon.data.text.pair_writer import write_pair

LARGE = "data.path=large", "data.held_out=0.3"


def document(number):
    """Each of its tokens tells its number."""
    return np.full(3 + number % 5, number)


def write(name, numbers):
    write_pair(name, [(document(number), True) for number in numbers], 512)


def documents_in(source):
    rows = map(source.read_packed, range(len(source)))
    return {token for row in rows for token in row.targets[row.weights > 0].tolist()}


@pytest.fixture(autouse=True)
def large(tmp_path, monkeypatch):
    """The last file, which is held out, has copies of documents 3 and 60."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxmuon.data.text.corpus.MOST_LISTED", 100)
    for n, numbers in enumerate(
        [range(50), range(50, 100), range(100, 150), [*range(150, 170), 3, 60, *range(170, 200)]]
    ):
        write(tmp_path / f"large/{n}", numbers)


def test_its_samples_and_their_documents_are_those_of_a_source_that_is_listed(monkeypatch):
    settings = "data.path=large", "data.held_out=0", "data.mask_documents=true"
    (by_file,) = Phase(*settings).data.training
    monkeypatch.setattr("jaxmuon.data.text.corpus.MOST_LISTED", 1000)
    (listed,) = Phase(*settings, name="listed").data.training
    assert (len(by_file.split.catalog), len(listed.split.catalog), len(by_file)) == (4, 202, len(listed))
    for index in range(len(listed)):
        np.testing.assert_equal(by_file.read(index), listed.read(index))


def test_no_copy_of_a_trained_document_is_scored_by_any_source(tmp_path):
    write(tmp_path / "small/a", [190, *range(300, 340), 5, 340, 341])
    write(tmp_path / "test/a", [7, *range(400, 420)])
    data = Phase("data.path={large: 1, small: 1}", "data.held_out=0.3", "eval.data.test=test").data
    trained = set.union(*map(documents_in, data.training))
    large, small, named = map(documents_in, [*data.held_out, data.validation["test"]])
    assert {3, 5, 7, 60, 190} <= trained
    assert (large & trained, small & {5}, named) == (set(), set(), set(range(400, 420)))
    assert (set(range(150, 190)) <= large, 340 in small) == (True, True)


def test_a_later_run_knows_them_too_and_is_refused_once_their_lists_are_lost(tmp_path):
    write(tmp_path / "small/a", range(300, 340))
    write(tmp_path / "test/a", [7, *range(400, 420)])
    between = Phase(*LARGE).branch("data.path=small")
    scoring = "data.path=small", "eval.data.test=test"
    assert 7 not in documents_in(between.branch(*scoring).data.validation["test"])
    shutil.rmtree("large")
    shutil.rmtree("run-branch-branch")
    with pytest.raises(ValueError, match=r"large/\d\.jaxmuon is gone or changed.*data\.assume_unseen=true"):
        between.branch(*scoring)
    assert between.branch(*scoring, "data.assume_unseen=true").data.validation


def test_a_parent_without_its_list_of_files_is_refused(tmp_path):
    parent = Phase(*LARGE)
    (tmp_path / "run/documents/files.json").unlink()
    with pytest.raises(ValueError, match=r"files\.json is missing"):
        parent.branch(*LARGE)
