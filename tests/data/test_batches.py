import numpy as np

from jaxmuon.data.batches import shuffled_batches, split_samples, spread_batches

TRAINING, HELD_OUT = split_samples(np.arange(103), seq_len=5, held_out=0.2)


def test_every_target_is_trained_on_or_held_out_once():
    assert TRAINING[:, 1:].ravel().tolist() == list(range(1, 81))
    assert HELD_OUT[:, 1:].ravel().tolist() == list(range(81, 101))


def test_each_epoch_has_every_sample_in_a_new_order_that_the_seed_fixes():
    def starts(seed, steps):
        return np.concatenate([shuffled_batches(TRAINING, 4, seed)[step][:, 0] for step in steps]).tolist()

    first, second = starts(0, range(4)), starts(0, range(4, 8))
    assert sorted(first) == sorted(second) == list(range(0, 80, 5))
    assert starts(0, range(4)) == first != second
    assert starts(1, range(4)) != first


def test_a_process_reads_its_own_rows_of_each_batch():
    whole, own = (shuffled_batches(TRAINING, 4, 0, rows)[3] for rows in (slice(None), np.array([1, 3])))
    np.testing.assert_array_equal(own, whole[1::2])


def test_held_out_batches_span_the_samples():
    assert [batch[:, 0].tolist() for batch in spread_batches(TRAINING, 2, most=2)] == [[0, 20], [40, 60]]
    assert [batch[:, 0].tolist() for batch in spread_batches(HELD_OUT[:2], 4, most=9)] == [[80, 80, 85, 85]]
