"""How many samples each step of a run takes."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

__all__ = ["BatchSizes"]


class BatchSizes(NamedTuple):
    """First the `ramp`, as each size with its number of steps, and then the `full` size for ever."""

    full: int
    ramp: tuple[tuple[int, int], ...] = ()

    @classmethod
    def doubling(cls, first: int, full: int, samples: float) -> Self:
        """Each size below the full one gets an equal share of the `samples`. Doubling keeps the sizes few."""
        sizes = [first * 2**n for n in range(full.bit_length()) if first * 2**n < full]
        return cls(full, tuple((size, math.ceil(samples / len(sizes) / size)) for size in sizes))

    @property
    def ramp_steps(self) -> int:
        return sum(count for _, count in self.ramp)

    def of_step(self, step: int) -> int:
        """The first step is 1."""
        return self.samples(step) - self.samples(step - 1)

    def samples(self, steps: int) -> int:
        return sum(size * count for size, count in self._stages(steps))

    def steps_for(self, samples: float) -> int:
        """The fewest that take so many."""
        steps = 0
        for size, count in self.ramp:
            if samples <= size * count:
                return steps + math.ceil(round(samples / size, 9))
            samples -= size * count
            steps += count
        return steps + math.ceil(round(samples / self.full, 9))

    def _stages(self, steps: int) -> Iterator[tuple[int, int]]:
        for size, count in self.ramp:
            yield size, min(count, steps)
            steps = max(steps - count, 0)
        yield self.full, steps
