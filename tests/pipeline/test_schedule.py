import itertools

import numpy as np
import pytest

from pipeline.schedule import IDLE, make_schedule


@pytest.mark.parametrize("name", ["1f1b", "gpipe"])
def test_replaying_a_table_delivers_every_input_on_time(name):
    for stages, per_stage, microbatches in itertools.product([1, 2, 3, 4], [1, 2, 3], [1, 2, 5, 8]):
        schedule, chunks = make_schedule(name, stages, per_stage, microbatches), stages * per_stage
        slots = schedule.buffer_slots(range(chunks))
        buffers, finished = {}, []
        work = schedule.work(backward=True)
        for tick, stage in np.ndindex(work.shape[:2]):
            (chunk, microbatch), (back_chunk, back_microbatch) = work[tick, stage].tolist()
            if chunk != IDLE:
                assert chunk == 0 or work[tick - 1, stage - 1, 0].tolist() == [chunk - 1, microbatch]
                assert buffers.setdefault((stage, slots[chunk, microbatch]), (chunk, microbatch)) == (chunk, microbatch)
            if back_chunk != IDLE:
                sender = work[tick - 1, (stage + 1) % stages, 1].tolist()
                assert back_chunk == chunks - 1 or sender == [back_chunk + 1, back_microbatch]
                finished.append(buffers.pop((stage, slots[back_chunk, back_microbatch])))
                assert finished[-1] == (back_chunk, back_microbatch)
        assert sorted(finished) == list(np.ndindex(chunks, microbatches))
