"""Muon against AdamW on the adapters of SmolLM2-135M-Instruct, each at its best rate, on a file of chats.

A rate is doubled and halved until both neighbours are worse. Further seeds then run at the best.
"""

import argparse
import functools
import logging
import tempfile

from measuring import print_header, print_row

from jaxmuon.training import train

SETTINGS = "lora.rank=16 steps=32 batch={size:1,microbatches:1} eval.batches=8 pipeline.recompute=selective trackers=[]"
FIRST_RATES = {"muon": 4e-3, "adamw": 2e-3}


def held_out_loss(overrides: list[str], name: str, rate: float, seed: int = 0) -> float:
    steps = []
    with tempfile.TemporaryDirectory() as folder:
        own = f"optimizer.name={name}", f"optimizer.learning_rate={rate}", f"seed={seed}", f"output_dir={folder}"
        train("smollm2-chat", *(x.replace(":", ": ") for x in SETTINGS.split()), *overrides, *own, on_step=steps.append)
    print(
        f"{name} at {rate:g}, seed {seed}: {steps[0]['initial_eval_loss']:.4f} to {steps[-1]['eval_loss']:.4f}",
        flush=True,
    )
    return steps[-1]["eval_loss"]


def tuned(overrides: list[str], name: str, seeds: int) -> list[str]:
    loss_at = functools.cache(functools.partial(held_out_loss, overrides, name))
    rate = None
    best = FIRST_RATES[name]
    while best != rate:
        rate = best
        best = min(rate, rate / 2, rate * 2, key=loss_at)
    losses = [loss_at(best), *(loss_at(best, seed) for seed in range(1, seeds))]
    return [
        name,
        f"{best:g}",
        ", ".join(f"{x:.4f}" for x in losses),
        f"{loss_at(best / 2):.4f}, {loss_at(best * 2):.4f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="a file of them")
    parser.add_argument("overrides", nargs="*", help="such as steps=1000")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    logging.getLogger("jaxmuon").setLevel(logging.ERROR)
    rows = [
        tuned([f"data.path={arguments.chats}", *arguments.overrides], name, arguments.seeds) for name in FIRST_RATES
    ]
    print_header("Held-out loss", "Optimizer", "Best rate", "Each seed", "First seed, at half and twice it")
    for row in rows:
        print_row(*row)
