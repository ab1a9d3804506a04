"""Rows of documents, and the order of samples after another run's."""

import collections
import struct

import numpy as np
import pytest
from corpora import all_samples, corpus_of, split_samples

from jaxmuon.data.sampling.batches import held_out_batches, shuffled_batches
from jaxmuon.data.sampling.order import Cursor
from jaxmuon.data.sampling.packed import best_fit
from jaxmuon.data.sampling.sizes import BatchSizes
from jaxmuon.data.text.pairs import open_pair


@pytest.fixture
def corpus(tmp_path):
    """Each token is its own place. Each argument is the lengths of a file's documents."""

    def of(*files):
        tokens = iter(range(2000))
        return corpus_of(tmp_path, *([[next(tokens) for _ in range(n)] for n in lengths] for lengths in files))

    return of


def test_a_row_has_each_document_with_its_own_positions_and_targets(corpus):
    source = all_samples(corpus([3, 0, 1, 4], [5, 0]), seq_len=9, has_documents=True)
    first, last = (source.read_packed(place) for place in range(2))
    assert first.tokens.tolist() == [0, 1, 4, 5, 6, 8, 0, 0, 0]
    assert first.targets.tolist() == [1, 2, 5, 6, 7, 9, 0, 0, 0]
    assert first.weights.tolist() == [1] * 6 + [0] * 3
    assert first.positions.tolist() == [0, 1, 0, 1, 2, 0, 0, 1, 2]
    assert first.segment_ids.tolist() == [0, 0, 2, 2, 2, 3, -1, -1, -1]
    assert last.targets[last.weights > 0].tolist() == [10, 11, 12]
    assert [source.target_count(place) for place in range(2)] == [6, 3]


def test_a_document_may_be_several_of_megatrons_sequences(corpus, tmp_path):
    corpus([2, 3, 4, 5])
    path = tmp_path / "0-0.idx"
    index = path.read_bytes()
    header, sequences = index[:26] + struct.pack("<Q", 3), index[34 : 34 + 4 * 12]
    path.write_bytes(header + sequences + struct.pack("<3q", 0, 3, 4))
    catalog, expected = open_pair(path, tmp_path).record.read_catalog(), corpus([9, 5]).catalog
    assert (catalog.lengths.tolist(), catalog.hashes.tolist()) == ([9, 5], expected.hashes.tolist())


@pytest.mark.parametrize("has_documents", [False, True])
def test_scoring_counts_every_target_once_and_alike(corpus, has_documents):
    source = all_samples(corpus([7, 2, 30], [4]), 5, has_documents)
    weights = collections.Counter()
    for rows, share, targets in held_out_batches(source, size=4):
        assert targets == np.count_nonzero(rows.weights)
        for target, weight in zip(rows.targets.flat, (share * rows.weights / rows.weights.sum()).flat, strict=True):
            weights[int(target)] += weight
    expected = set(range(1, 43)) - ({7, 9, 39} if has_documents else set())
    assert +weights == pytest.approx(dict.fromkeys(expected, 1 / len(expected)))


def test_best_fit_fills_rows_without_overflowing_them():
    sizes = np.random.default_rng(0).integers(1, 41, size=500)
    filled = np.bincount(best_fit(sizes, 64), sizes)
    assert 0 < filled.min() <= filled.max() <= 64
    assert filled.mean() > 0.97 * 64
    # A run's place in its data counts these rows.
    assert best_fit(np.array([5, 3, 3, 4, 1, 2, 6]), 8).tolist() == [1, 2, 1, 2, 2, 0, 0]


def read_in_phases(corpus, phases):
    """The targets of each phase, which is a `seq_len`, a seed and a number of samples."""
    cursors, targets = [], []
    for seq_len, seed, count in phases:
        source, _ = split_samples(corpus, seq_len, 0)
        if not cursors or (cursors[-1].split.seq_len, cursors[-1].seed) != (seq_len, seed):
            cursors.append(Cursor(source.split, seed, 0))
        batches = shuffled_batches([source], BatchSizes(1), seed, cursors=[cursors])
        targets.append([target for n in range(count) for target in batches[n][0, 1:].tolist()])
        cursors[-1] = cursors[-1]._replace(drawn=cursors[-1].drawn + count)
    return targets


@pytest.mark.parametrize(
    "phases",
    [
        [(8, 0, 20), (8, 0, 40)],
        [(8, 0, 45), (8, 1, 15)],
        [(8, 0, 20), (4, 0, 30), (2, 0, 100)],
        [(8, 0, 60 + 45), (4, 0, 30)],
    ],
)
def test_phases_finish_the_epoch_without_repeating_a_token(corpus, phases):
    counts = collections.Counter(target for phase in read_in_phases(corpus([481]), phases) for target in phase)
    assert counts.keys() == set(range(1, 481))
    assert len(set(counts.values())) == 1


def test_longer_samples_come_in_the_order_of_how_little_was_read(corpus):
    short, long = read_in_phases(corpus([481]), [(4, 0, 30), (10, 0, 96)])
    overlaps = np.isin(long[:480], short).reshape(48, 10).sum(1).tolist()
    assert overlaps == sorted(overlaps)
    assert overlaps[10] == 0 < overlaps[-1]
    assert sorted(long[:480]) == sorted(long[480:]) == list(range(1, 481))
