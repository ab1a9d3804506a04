"""The speed of `jaxmuon prepare` beside its tokenizer's own, and the memory of preparing and of training's reader.

The corpus is a given text, repeated to each size as JSON Lines of 4,000 characters. The peer's time is for encoding
batches that are already in memory, with the fastest call that the tokenizer has, with and without taking their ids.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
from measuring import print_header, print_row

from jaxmuon.data.tokenizers.tokenizer import load_tokenizer

PREPARE = "from jaxmuon.cli import main; main()"
READ = """
import sys
from jaxmuon.data import read_ahead
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import data_spec
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.run_folder import RunFolder
settings = f"data.path={sys.argv[1]}", "data.seq_len=2048", "batch.size=32", "model.vocab_size=1048576"
data = Dataset(data_spec(load_config("glm5-tiny", settings)), RunFolder(sys.argv[1] + "-run"))
for _ in read_ahead(data.batches(lambda _: slice(None)), 0, 500): pass
"""


def seconds_and_peak_mb(code: str, *arguments: str) -> tuple[float, float]:
    start, process = time.perf_counter(), subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The measured command failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def own_speed(spec: bytes, documents: list[str], *, with_ids: bool) -> float:
    core = tokenizers.Tokenizer.from_str(spec.decode())
    encode = core.compile().encode_batch if hasattr(core, "compile") else core.encode_batch_fast
    batch, start, done = [*itertools.islice(itertools.cycle(documents), 1000)], time.perf_counter(), 0
    while time.perf_counter() - start < 3:
        done += sum(
            len(text) for text, encoding in zip(batch, encode(batch), strict=True) if not with_ids or encoding.ids
        )
    return done / (time.perf_counter() - start) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8")
    documents = [text[start : start + 4000] for start in range(0, len(text) - 4000, 4000)]
    columns = "MB", "prepare, MB/s", "With ids (ratio)", "Without (ratio)", "Peak MB, preparing", "Peak MB, reading"
    print_header(f"{arguments.tokenizer}, tokenizers {tokenizers.__version__}, start-up included", *columns)
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/a.jsonl", "w") as file:
                chosen = itertools.islice(itertools.cycle(documents), megabytes * 250)
                file.writelines(json.dumps({"text": document}) + "\n" for document in chosen)
            options = "--tokenizer", arguments.tokenizer, "--out", f"{folder}/a"
            seconds, peak = seconds_and_peak_mb(PREPARE, "prepare", file.name, *options)
            _, reading = seconds_and_peak_mb(READ, f"{folder}/a.idx")
        speed, spec = megabytes / seconds, load_tokenizer(arguments.tokenizer).files["tokenizer.json"]
        peers = [own_speed(spec, documents, with_ids=with_ids) for with_ids in (True, False)]
        ratios = (f"{peer:.1f} ({speed / peer:.2f})" for peer in peers)
        print_row(megabytes, f"{speed:.1f}", *ratios, f"{peak:.0f}", f"{reading:.0f}")
