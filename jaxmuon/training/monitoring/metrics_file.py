"""A run's `metrics.jsonl`, with a line for each step, and its `layers.jsonl`."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from jaxmuon.io.writing import writing
from jaxmuon.training.migrate import seconds_of_step


class JsonLinesTracker:
    """Drops any lines that are there for steps after those that are `done`.

    Attributes:
        elapsed_seconds: The time that the steps which are kept had taken.
    """

    def __init__(self, path: Path, done: int, step_tokens: int = 0) -> None:
        self._path = path
        self.elapsed_seconds = 0.0
        with path.open("a+b") as file:
            file.seek(0)
            size = 0
            for line in file:
                if not line.endswith(b"\n") or _number(line, b"step") > done:  # A kill may have cut it short.
                    break
                size += len(line)
                estimate = self.elapsed_seconds + seconds_of_step(step_tokens, _number(line, b"tokens_per_second"))
                self.elapsed_seconds = _number(line, b"elapsed_seconds") or estimate
            file.truncate(size)
        self._file = path.open("ab", buffering=0)  # Closing a buffer would try again what a full disk has refused.

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN.
        line = json.dumps(finite).encode() + b"\n"
        with writing(self._path):
            while line:
                line = line[self._file.write(line) :]

    def flush(self) -> None:
        upload(self._path)

    def close(self) -> None:
        self._file.close()


class LayersTracker(JsonLinesTracker):
    """The details. They are long, so it has every step up to 100, every tenth up to 1,000, and then every 100th."""

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        every = 1 if step <= 100 else 10 if step <= 1000 else 100
        if step % every == 0 or metrics.get("skipped"):
            super().log(step, {"step": step, **details}, {})


def upload(path: Path) -> None:
    """A mounted bucket uploads a file when it is closed, and may ignore fsync."""
    with writing(path), path.open("ab") as again:
        os.fsync(again.fileno())


def _number(line: bytes, name: bytes) -> float:
    """0 if the line has none. A line that is not valid JSON must not keep a run from resuming."""
    found = re.search(rb'"%s": ?(\d+(?:\.\d+)?(?:e[+-]?\d+)?)' % name, line)
    return float(found[1]) if found else 0
