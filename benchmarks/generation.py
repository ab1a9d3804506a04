"""Greedy generation beside transformers in PyTorch, which needs `pip install torch transformers`.

Both sides load the same model in float32, and continue the same prompts through their own `generate`, with a key-value
cache. They must write the same tokens. A time includes the prompt's, and the first call's includes compiling.
"""

import argparse
import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share of a GPU.

import jax
import numpy as np
import torch
import transformers
from measuring import interleave, print_header, print_row, quartiles_ms

from jaxmuon.models import generate, load_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = "The old lighthouse keeper climbed the stairs, lit the lamp, and wrote the day's weather in his book. "
CASES = {"short": (1, 32, 128), "long": (1, 512, 64), "batch": (8, 32, 64)}  # Rows, prompt tokens and new tokens.


def compare(ours: object, theirs: transformers.PreTrainedModel, prompts: np.ndarray, count: int, rounds: int) -> None:
    def run_theirs() -> np.ndarray:
        ids = torch.from_numpy(prompts).to(DEVICE)
        result = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return result.cpu().numpy()

    runners = {"jaxmuon": lambda: np.asarray(generate(ours, prompts, count)), "transformers": run_theirs}
    results, first_calls = {}, {}
    for name, run in runners.items():
        start = time.perf_counter()
        results[name] = run()
        first_calls[name] = time.perf_counter() - start
    np.testing.assert_array_equal(*results.values())
    (rows, length), new = prompts.shape, results["jaxmuon"].shape[1] - prompts.shape[1]
    times = interleave(runners, rounds, seconds=0)
    peer = np.median(times["transformers"])
    title = f"{rows} x {length} tokens of prompt, and {new} new ones. Load average {os.getloadavg()[0]:.1f}"
    print_header(title, "", "First call, s", "Median call, ms (quartiles)", "New tokens/s", "To transformers")
    for name, seconds in times.items():
        median = np.median(seconds)
        rate, ratio = rows * new / median, peer / median
        print_row(name, f"{first_calls[name]:.1f}", quartiles_ms(seconds), f"{rate:.1f}", f"{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often each side is timed, in turns")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    jax.config.update("jax_default_matmul_precision", "highest")  # As PyTorch's float32 is. A GPU would use TF32.
    peer_model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    our_model, text = load_pretrained(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL).encode(64 * TEXT)
    for rows, length, count in map(CASES.get, arguments.cases):
        prompts = np.array([text[row : row + length] for row in range(rows)])
        compare(our_model, peer_model, prompts, count, arguments.rounds)
    print(f"\n{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}, transformers", end=" ")
    print(transformers.__version__)
