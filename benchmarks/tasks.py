"""Tasks of lm-evaluation-harness, beside its own transformers back end, which needs `pip install torch transformers`.

Both sides run in float32 in one process, on tasks that are already loaded. Their scores must be the same. Our time
includes compiling.
"""

import argparse
import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share of a GPU.

import jax
import lm_eval
import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from measuring import print_header, print_row

from jaxmuon.harness import JaxmuonLM


def compare(models: dict[str, object], task: str, manager: TaskManager, limit: int | None, chat: bool) -> list[object]:
    scores, answers, seconds = {}, {}, {}
    for name, model in models.items():
        loaded = list(manager.load(task)["tasks"].values())
        jax.clear_caches()
        start = time.perf_counter()
        outcome = lm_eval.simple_evaluate(
            model=model, tasks=loaded, task_manager=manager, limit=limit, apply_chat_template=chat, bootstrap_iters=0
        )
        seconds[name] = time.perf_counter() - start
        scores[name] = {key: x for key, x in outcome["results"][task].items() if "," in key and "stderr" not in key}
        answers[name] = np.array([sample["resps"] for sample in outcome["samples"][task]])
    ours, theirs = answers.values()
    if ours.dtype.kind == "U":
        agreement = f"{np.mean(ours == theirs):.0%} of the texts"
    else:
        agreement = f"{np.max(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)):.0e} of a log-probability"
    shown = ["; ".join(f"{key} {x:.6g}" for key, x in own.items()) for own in scores.values()]
    times = [f"{x:.1f}" for x in seconds.values()]
    return [task, *shown, agreement, *times, f"{seconds['jaxmuon'] / seconds['transformers']:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", help="each as NAME, or as NAME:LIMIT")
    parser.add_argument("--include-path")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batch-size", type=int, default=16, help="for both sides")
    parser.add_argument("--chat", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")  # As PyTorch's float32 is. A GPU would use TF32.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    contenders = {
        "jaxmuon": JaxmuonLM(arguments.model, batch_size=arguments.batch_size),
        "transformers": HFLM(arguments.model, dtype="float32", device=device, batch_size=arguments.batch_size),
    }
    task_manager = TaskManager(include_path=arguments.include_path)
    print_header("", "Task", "jaxmuon", "transformers", "Agreement", "Our seconds", "Theirs", "Ratio")
    for word in arguments.tasks:
        task_name, _, count = word.partition(":")
        print_row(*compare(contenders, task_name, task_manager, int(count) if count else None, arguments.chat))
