"""Times `train glm5-tiny` to its first step, and `plan` on ever deeper models, beside another checkout if one is named.

Each command runs in a new process and a new folder, so it finds nothing compiled.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import print_header, print_row

THIS_CHECKOUT = Path(__file__).parents[1]
LAYERS = 120, 480, 960


def start(checkout: Path, folder: str, *arguments: str) -> subprocess.Popen:
    command = [sys.executable, "-c", "from jaxmuon.cli import main; main()", *arguments]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute()), "JAX_COMPILATION_CACHE_DIR": f"{folder}/xla"}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)


def first_step_seconds(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics, began = Path(folder, "runs/glm5-tiny/metrics.jsonl"), time.perf_counter()
        with start(checkout, folder, "train", "glm5-tiny") as process:
            while not (metrics.exists() and metrics.stat().st_size):
                if process.poll() is not None:
                    raise RuntimeError(f"Training failed in {checkout}.")
                time.sleep(0.05)
            seconds = time.perf_counter() - began
            process.kill()
        return seconds


def plan_seconds(layers: int, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        if start(checkout, folder, "plan", "glm5-tiny", f"model.num_hidden_layers={layers}").wait():
            raise RuntimeError(f"Planning failed in {checkout}.")
        return time.perf_counter() - began


def compare(name: str, measure: Callable[[Path], float], checkouts: list[Path], rounds: int) -> None:
    seconds = np.array([[measure(checkout) for checkout in checkouts] for _ in range(rounds)]).T
    ours, *others = np.median(seconds, axis=1)
    cells = (f"{np.median(times):.1f} ({times.min():.1f} to {times.max():.1f})" for times in seconds)
    print_row(name, *cells, *(f"{ours / other:.2f}" for other in others))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", metavar="CHECKOUT", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = [THIS_CHECKOUT, arguments.other] if arguments.other else [THIS_CHECKOUT]
    print_header("Median seconds (range)", "", "This checkout", *(["The other", "Ratio"] if arguments.other else []))
    compare("first step", first_step_seconds, checkouts, arguments.rounds)
    for layers in LAYERS:
        compare(f"plan, {layers} layers", functools.partial(plan_seconds, layers), checkouts, arguments.rounds)
