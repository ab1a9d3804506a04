"""The tables themselves, without running any layer."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from pipeline.execution.schedule import IDLE, make_schedule


@pytest.mark.parametrize("name", ["1f1b", "gpipe"])
@hypothesis.settings(max_examples=150)
@hypothesis.given(st.integers(1, 8), st.integers(1, 5), st.integers(1, 20), st.data())
def test_replaying_a_table_delivers_every_input_on_time(name, stages, per_stage, microbatches, data):
    schedule, chunks = make_schedule(name, stages, per_stage, microbatches), stages * per_stage
    chunk_of = np.array(sorted(data.draw(st.lists(st.integers(0, chunks - 1), min_size=1, max_size=2 * chunks))))
    slots, work = schedule.buffer_slots(chunk_of), schedule.work(backward=True)
    for direction in (0, 1):
        ran = [tuple(entry) for entry in work[:, :, direction].reshape(-1, 2).tolist() if entry[0] != IDLE]
        assert sorted(ran) == list(np.ndindex(chunks, microbatches))
    live = {}
    for tick, stage in np.ndindex(work.shape[:2]):
        (chunk, microbatch), (back_chunk, back_microbatch) = work[tick, stage].tolist()
        assert {chunk, back_chunk} <= {IDLE, *range(stage, chunks, stages)}
        assert chunk in (IDLE, 0) or work[tick - 1, stage - 1, 0].tolist() == [chunk - 1, microbatch]
        sender = work[tick - 1, (stage + 1) % stages, 1].tolist()
        assert back_chunk in (IDLE, chunks - 1) or sender == [back_chunk + 1, back_microbatch]
        for layer in np.flatnonzero(chunk_of == chunk):
            assert live.setdefault((stage, slots[layer, microbatch]), (layer, microbatch)) == (layer, microbatch)
        for layer in np.flatnonzero(chunk_of == back_chunk):
            assert live.pop((stage, slots[layer, back_microbatch])) == (layer, back_microbatch)
    assert not live


@pytest.mark.parametrize(("per_stage", "limit"), [(1, 0.18), (5, 0.045)])
def test_equal_chunks_idle_no_more_than_an_ideal_pipeline(per_stage, limit):
    idle = make_schedule("1f1b", 8, per_stage, 32).idle_fraction(np.ones(8 * per_stage))
    assert idle == pytest.approx(7 / (32 * per_stage + 7))
    assert idle <= limit
