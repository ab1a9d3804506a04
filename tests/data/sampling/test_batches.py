import numpy as np
import pytest
from corpora import corpus_of, split_samples

from jaxmuon.data.sampling.batches import held_out_batches, read_ahead, share_out, shuffled_batches
from jaxmuon.data.sampling.order import samples_drawn
from jaxmuon.data.sampling.sizes import BatchSizes


@pytest.fixture
def corpus(tmp_path):
    return lambda *runs: corpus_of(tmp_path, *([run] for run in runs))


@pytest.fixture
def samples(corpus):
    return split_samples(corpus(range(42), range(42, 44), range(44, 103)), seq_len=5, share=0.2)


def test_every_target_is_trained_on_or_held_out_once(samples):
    training, held_out = (np.concatenate([x.read(n)[1:] for n in range(len(x))]).tolist() for x in samples)
    assert (training, held_out) == ([*range(1, 81)], [*range(81, 101)])


def test_each_epoch_has_every_sample_in_a_new_order_that_the_seed_fixes(samples):
    def starts(seed, *steps):
        return np.concatenate([*read_ahead(shuffled_batches(samples[:1], BatchSizes(4), seed), *steps)])[:, 0].tolist()

    first, second = starts(0, 0, 4), starts(0, 4, 8)
    assert sorted(first) == sorted(second) == list(range(0, 80, 5))
    assert starts(0, 0, 8) == first + second
    assert second != first != starts(1, 0, 4)


def test_batches_of_one_row_are_read_ahead_too(samples):
    one, four = (
        np.concatenate([*read_ahead(shuffled_batches(samples[:1], BatchSizes(n), 0), 0, 4 // n)]) for n in (1, 4)
    )
    np.testing.assert_array_equal(one, four)


def test_a_process_reads_its_own_rows_of_each_batch(samples):
    whole, own = (
        shuffled_batches(samples[:1], BatchSizes(4), 0, rows)[3] for rows in (np.arange, lambda _: np.array([1, 3]))
    )
    np.testing.assert_array_equal(own, whole[1::2])


def held_out_rows(source, size, most):
    """The first token and the weight of each row."""
    batches = list(held_out_batches(source, size, most))
    weights = [share * rows.weights.sum(1) / rows.weights.sum() for rows, share, _ in batches]
    return np.concatenate([batch.rows.tokens[:, 0] for batch in batches]), np.concatenate(weights).round(7)


def test_held_out_batches_span_the_samples(samples):
    starts, weights = held_out_rows(samples[0], 2, most=4)
    assert (starts.tolist(), weights.tolist()) == ([0, 20, 40, 60], [0.25] * 4)


@pytest.mark.parametrize("size", [1, 3, 4, 6])
def test_each_held_out_sample_counts_once(samples, size):
    starts, weights = held_out_rows(samples[1], size, most=9)
    assert (starts[weights > 0].tolist(), weights[weights > 0].tolist()) == ([80, 85, 90, 95], [0.25] * 4)


def test_sources_mix_by_weight_and_not_by_size(corpus):
    small, large = split_samples(corpus(range(50)), 2, 0.5, 0.3), split_samples(corpus(range(1000, 1900)), 2, 0.5, 0.1)
    training, held_out = zip(small, large, strict=True)
    assert np.mean(np.concatenate([*read_ahead(shuffled_batches(training, BatchSizes(8), 0), 0, 25)]) < 1000) == 0.75
    assert [share_out(samples, held_out) for samples in (8, 200, 800, 1)] == [[6, 2], [12, 188], [12, 224], [1, 1]]


def test_a_ramp_takes_the_same_samples_in_the_same_order_and_a_skip_leaves_out_a_run_of_them(samples):
    def starts(sizes, steps, skipped=0):
        return [
            x[:, 0].tolist() for x in read_ahead(shuffled_batches(samples[:1], sizes, 0, skipped=skipped), 0, steps)
        ]

    ramp = BatchSizes.doubling(1, 5, samples=12)
    (whole,), ramped = starts(BatchSizes(27), 1), starts(ramp, 10)
    assert list(map(len, ramped)) == [1, 1, 1, 1, 2, 2, 4, 5, 5, 5]
    assert [start for batch in ramped for start in batch] == whole
    assert [ramp.steps_for(count) for count in (4, 5, 12, 12.5, 27)] == [4, 5, 7, 8, 10]
    assert starts(ramp, 8, skipped=3)[-1] == whole[15:20]


def test_each_sources_place_is_the_number_of_samples_that_it_has_given(corpus):
    weights = [0.3, 5, 0.04]
    sources = [split_samples(corpus(range(100 * n, 100 * n + 50)), 2, 0, w)[0] for n, w in enumerate(weights)]
    origins = np.concatenate([*read_ahead(shuffled_batches(sources, BatchSizes(10), 0), 0, 30)])[:, 0] // 100
    for total in (0, 1, 7, 140, 300):
        assert samples_drawn(weights, total) == np.bincount(origins[:total], minlength=3).tolist()
