"""Timing, and Markdown tables of the results."""

import time
from collections.abc import Callable

import jax
import numpy as np


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    print_row(*cells)
    print("|---" * len(cells) + "|")


def temporary_mb(step: jax.stages.Compiled) -> str:
    return f"{step.memory_analysis().temp_size_in_bytes / 1e6:.0f}"


def interleave(runners: dict[str, Callable[[], object]], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Step times, after one step to warm up, for at least so many rounds and seconds."""
    for run in runners.values():
        run()
    times, deadline = {name: [] for name in runners}, time.perf_counter() + seconds
    while min(map(len, times.values())) < rounds or time.perf_counter() < deadline:
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return times


def quartiles_ms(seconds: list[float]) -> str:
    low, median, high = 1e3 * np.quantile(seconds, [0.25, 0.5, 0.75])
    return f"{median:.1f} ({low:.1f} to {high:.1f})"
