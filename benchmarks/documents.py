"""The time and memory that it takes to keep held-out documents out of training, as their number grows.

The documents are 32 random tokens each, in a Megatron pair with no record. One in ten is a copy of another.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import print_header, print_row

from jaxmuon.data.files.kinds import RECORD_SUFFIX
from jaxmuon.data.sampling.holding_out import History
from jaxmuon.data.text.pair_writer import write_pair
from jaxmuon.training.config.files import load_config
from jaxmuon.training.inputs.sampling import Sampler
from jaxmuon.training.inputs.sources import find_sources, open_source

STAGES = "Hashing the pair", "A later start", "A branch's start"


def write_documents(prefix: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    tokens = rng.integers(256, size=(count, 32), dtype=np.uint8)
    tokens[rng.integers(count, size=count // 10)] = tokens[rng.integers(count, size=count // 10)]
    write_pair(prefix, ((document, True) for document in tokens), 256)
    prefix.with_suffix(RECORD_SUFFIX).unlink()


def run_stage(stage: str, prefix: Path) -> None:
    """Prints its seconds, and the megabytes by which the process has grown at its peak."""
    config = load_config("glm5-tiny", [f"data.path={prefix}", "data.seq_len=2048"])
    baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    (found,) = find_sources(config.data)
    source = open_source(found, None, config.data, prefix.parent / "cache", None)
    if stage != STAGES[0]:
        (samples,) = Sampler(config.data).split([source], History())
    if stage == STAGES[2]:
        start = time.perf_counter()
        history = History([samples.training.split.catalog], [samples.held_out.split.catalog], frozenset([0.05]))
        Sampler(config.data).split([source], history)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline) / 1e3
    print(f"{time.perf_counter() - start:.1f} s, {megabytes:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage and arguments.stage[0] in STAGES:
        run_stage(arguments.stage[0], Path(arguments.stage[1]))
    elif arguments.stage:
        write_documents(Path(arguments.stage[1]), int(arguments.stage[0]))
    else:
        print_header("Each in a process of its own, after its imports", "Documents", *STAGES)
        for count in (round(millions * 1e6) for millions in arguments.millions):
            with tempfile.TemporaryDirectory() as folder:
                commands = (
                    [sys.executable, __file__, "--stage", stage, f"{folder}/a"] for stage in (str(count), *STAGES)
                )
                _, *cells = [subprocess.check_output(command, text=True).strip() for command in commands]
            print_row(f"{count:,}", *cells)
