"""The time and memory with which a run opens a corpus of up to a trillion prepared tokens.

Each file has 250,000 documents of 1,000 tokens. Its `.bin` and `.idx` are sparse. Its record is real, with random
hashes, and a start reads those to keep copies out of what is scored. So a trillion tokens take 16 GB of disk.
"""

import argparse
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import print_header, print_row

from jaxmuon.data import Catalog, TokenizerId, read_ahead
from jaxmuon.data.files.kinds import RECORD_SUFFIX
from jaxmuon.data.text.megatron import HEADER, MAGIC
from jaxmuon.data.text.pair_record import PairRecord, pair_stamps
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import data_spec
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.validation import Validation

DOCUMENTS, LENGTH, INT32_CODE = 250_000, 1000, 4


def write_sparse_pair(index: Path, seed: int) -> None:
    """Of the index, only what opening it reads: its header, and the last sequence's length and offset."""
    with index.with_suffix(".bin").open("wb") as file:
        file.truncate(4 * DOCUMENTS * LENGTH)
    with index.open("wb") as file:
        file.write(HEADER.pack(MAGIC, 1, INT32_CODE, DOCUMENTS, DOCUMENTS + 1))
        file.seek(HEADER.size + 4 * (DOCUMENTS - 1))
        file.write(struct.pack("<i", LENGTH))
        file.seek(HEADER.size + 4 * DOCUMENTS + 8 * (DOCUMENTS - 1))
        file.write(struct.pack("<q", 4 * LENGTH * (DOCUMENTS - 1)))
        file.truncate(file.tell() + 8 * (DOCUMENTS + 1))
    hashes = np.random.default_rng(seed).integers(2**64, size=DOCUMENTS, dtype=np.uint64)
    record = PairRecord.of(Catalog(hashes, np.full(DOCUMENTS, LENGTH)), 0, TokenizerId(), pair_stamps(index))
    record.write(index.with_suffix(RECORD_SUFFIX))


def forget_cached_pages(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(corpus: Path, run: Path) -> None:
    """Prints the seconds to the first batch, and the megabytes by which the process has grown at its peak."""
    config = load_config("glm5-tiny", [f"data.path={corpus}", "data.seq_len=4096"])
    baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began = time.perf_counter()
    data = Dataset(data_spec(config), RunFolder(run))
    Validation(data.held_out_by_name, data.validation, config.batch.size, config.eval.batches, slice(None))
    list(read_ahead(data.batches(np.arange), 0, 1))
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline) / 1e3
    print(f"{time.perf_counter() - began:.1f} s, {megabytes:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[400, 4000])
    parser.add_argument("--start", type=Path, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        return start(*arguments.start)
    print_header("From a cold disk, after the imports", "Tokens", "Files", "The first start", "A later start")
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        written = 0
        for count in sorted(arguments.files):
            for number in range(written, count):
                write_sparse_pair(corpus / f"{number:05d}.idx", number)
            written = count
            cells = []
            for _ in range(2):
                forget_cached_pages(corpus)
                command = [sys.executable, __file__, "--start", corpus, f"{folder}/run-{count}"]
                cells.append(subprocess.check_output(command, text=True).strip())
            print_row(f"{count * DOCUMENTS * LENGTH:.0e}", f"{count:,}", *cells)


if __name__ == "__main__":
    main()
