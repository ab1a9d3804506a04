"""When each chunk of layers runs, and where its inputs wait for the backward pass."""

import dataclasses
import heapq
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

IDLE = -1
_BACKWARD_COST = 3  # Forward passes: one to recompute, and one each for the gradients of the input and the weights.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A tick runs one chunk forward and one backward on every stage. Chunk k lives on stage k mod `stages`.

    A chunk's output is always consumed at the next tick, so nothing is queued between stages.
    """

    stages: int
    microbatches: int
    forward_tick: Int[np.ndarray, "chunks microbatches"]
    backward_tick: Int[np.ndarray, "chunks microbatches"]

    def work(self, *, backward: bool) -> Int[np.ndarray, "ticks stages direction=2 chunk_and_microbatch=2"]:
        """What each stage does at each tick, forward and then backward. `IDLE` stands for no chunk."""
        directions = [self.forward_tick, self.backward_tick] if backward else [self.forward_tick]
        table = np.full((directions[-1].max() + 1, self.stages, 2, 2), (IDLE, 0), np.int32)
        for direction, ticks in enumerate(directions):
            for (chunk, microbatch), tick in np.ndenumerate(ticks):
                table[tick, chunk % self.stages, direction] = chunk, microbatch
        return table

    def durations(self, costs: Float[np.ndarray, " chunks"]) -> Float[np.ndarray, "ticks stages direction=2"]:
        """How long each entry of `work` takes, given the cost of each chunk's forward pass."""
        chunks = self.work(backward=True)[..., 0]
        return np.where(chunks == IDLE, 0, costs[chunks]) * (1, _BACKWARD_COST)

    def idle_fraction(self, costs: Float[np.ndarray, " chunks"]) -> float:
        """The pipeline bubble, if a tick lasts as long as its busiest stage needs and communication is free."""
        busy = self.durations(costs).sum(-1)
        return float(1 - busy.mean(-1).sum() / busy.max(-1).sum())

    def buffer_slots(
        self, chunks: Sequence[int] | Int[np.ndarray, " layers"]
    ) -> Int[np.ndarray, "layers microbatches"]:
        """Allocates a buffer on each stage for what layers save between their two passes, reusing slots when free.

        Args:
            chunks: The chunk of each layer that uses the buffer.

        Returns:
            The slot in which each of those layers saves each microbatch.
        """
        saved_at = self.forward_tick[list(chunks)]
        needed_at = self.backward_tick[list(chunks)]
        slots = np.zeros_like(saved_at)
        heaps: list[list[tuple[int, int]]] = [[] for _ in range(self.stages)]  # Of (last tick in use, slot).
        for layer, microbatch in sorted(np.ndindex(saved_at.shape), key=lambda entry: saved_at[entry]):
            heap = heaps[chunks[layer] % self.stages]
            has_free_slot = heap and heap[0][0] < saved_at[layer, microbatch]
            slot = heapq.heappop(heap)[1] if has_free_slot else len(heap)
            heapq.heappush(heap, (int(needed_at[layer, microbatch]), slot))
            slots[layer, microbatch] = slot
        return slots


def make_schedule(name: str, stages: int, chunks_per_stage: int, microbatches: int) -> Schedule:
    """Builds `1f1b` or `gpipe`, interleaved when a stage has several chunks."""
    if name not in ("1f1b", "gpipe"):
        raise ValueError(f"schedule must be '1f1b' or 'gpipe', but is {name!r}.")
    chunks = stages * chunks_per_stage
    # Microbatches enter in groups of one per stage, and a group circles the stages once per chunk that they hold.
    group, member = np.divmod(np.arange(microbatches), stages)
    forward = group * chunks + member + np.arange(chunks)[:, None]
    # Backward passes mirror them. In 1F1B they start in the tick in which a microbatch reaches the last chunk, and in
    # GPipe only once the last microbatch has.
    wait = 0 if name == "1f1b" else forward[0, -1]
    backward = forward[::-1] + chunks - 1 + wait
    return Schedule(stages, microbatches, forward, backward)
