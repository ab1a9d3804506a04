"""How many steps Muon needs for AdamW's final held-out loss, and what each variant gives.

Every run's schedule ends at its own last step. Each contender gets its best rate, found by doubling and halving until
both neighbours are worse with the first seed. Contenders are then compared by the mean over two seeds.
"""

import argparse
import functools
import json
import math
import tempfile
from pathlib import Path

import jax
import numpy as np
from measuring import interleave, print_header, print_row

from jaxmuon.data.sampling.batches import held_out_batches, shuffled_batches
from jaxmuon.data.sampling.sizes import BatchSizes
from jaxmuon.training.cluster.mesh import build_mesh
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.specs import data_spec, step_spec
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.train_step import TrainStep

SEEDS, BATCH = (0, 1), 32
SETTINGS = (
    f"model.model_type=llama model.hidden_size=96 model.intermediate_size=256 data.seq_len=64 batch.size={BATCH} "
    "batch.microbatches=1 mesh.stage=1 pipeline.recompute=none optimizer.final_lr_fraction=0.1"
)
# Settings under `optimizer`.
CONTENDERS = {
    "AdamW": "name=adamw",
    "Muon": "name=muon",
    "NorMuon": "name=normuon",
    "Cautious decay": "cautious_decay=true",
    "AdamW's weights at twice the rate": "adam_learning_rate={twice}",
    "Momentum from 0.85, over half the run": "momentum_warmup_steps={half}",
    "Decay falling to 0": "final_weight_decay_fraction=0",
    "bfloat16 first moments": "mu_dtype=bfloat16",
    "QK-Clip at 10": "qk_clip=10",
    "NorMuon, with that rate and that momentum": "name=normuon adam_learning_rate={twice} momentum_warmup_steps={half}",
}


class Runs:
    """Final held-out losses. They are kept in `record`, so that a benchmark that was stopped goes on."""

    def __init__(self, text: str, cache: str, record: Path) -> None:
        self._settings, self._record = [*SETTINGS.split(), f"data.path={text}"], record
        self._data = Dataset(data_spec(load_config("glm5-tiny", self._settings)), RunFolder(cache))
        self._held_out = list(held_out_batches(self._data.held_out[0], BATCH))
        self._losses = json.loads(record.read_text()) if record.exists() else {}
        self._train_step = functools.lru_cache(3)(self._make_step)  # A second seed then compiles nothing.
        self._initial = {seed: self._train_step("AdamW", 10, 0.0, f"seed={seed}").init().params for seed in SEEDS}

    def best_rate(self, name: str, steps: int, rate: float) -> float:
        while True:
            best = min((rate, rate / 2, rate * 2), key=lambda rate: self.loss(name, steps, rate, SEEDS[0]))
            if best == rate:
                return rate
            rate = best

    def mean_loss(self, name: str, steps: int, rate: float) -> float:
        return float(np.mean([self.loss(name, steps, rate, seed) for seed in SEEDS]))

    def loss(self, name: str, steps: int, rate: float, seed: int) -> float:
        if (key := f"{name}, {steps} steps, rate {rate:g}, seed {seed}") not in self._losses:
            self._losses[key] = self._train(self._train_step(name, steps, rate), seed)
            self._record.write_text(json.dumps(self._losses, indent=1))
        return math.inf if math.isnan(self._losses[key]) else self._losses[key]

    def stepper(self, name: str, steps: int, rate: float) -> functools.partial:
        train_step, batch = (
            self._train_step(name, steps, rate),
            shuffled_batches(self._data.training, BatchSizes(BATCH), 0)[0],
        )

        def step(states: list) -> None:
            states[0], _ = jax.block_until_ready(train_step.step(states[0], batch))

        return functools.partial(step, [train_step.init()])

    def _make_step(self, name: str, steps: int, rate: float, *overrides: str) -> TrainStep:
        own = CONTENDERS[name].format(twice=2 * rate, half=steps // 2)
        optimizer = [f"optimizer.{x}" for x in (*own.split(), f"learning_rate={rate}", f"warmup_steps={steps // 10}")]
        config = load_config("glm5-tiny", [*self._settings, f"steps={steps}", *optimizer, *overrides])
        return TrainStep(step_spec(config), *build_mesh(config.layout))

    def _train(self, train_step: TrainStep, seed: int) -> float:
        state = train_step.start(jax.tree.map(jax.numpy.copy, self._initial[seed]), {})
        batches = shuffled_batches(self._data.training, BatchSizes(BATCH), seed)
        for step in range(train_step.spec.schedule.total_steps):
            state, _ = train_step.step(state, batches[step])
        return train_step.weighted_loss(state, self._held_out)


def report(runs: Runs, name: str, steps: int, rate: float) -> float:
    """Prints a row for the best rate near `rate`, and returns that."""
    best = runs.best_rate(name, steps, rate)
    seeds = ", ".join(f"{runs.loss(name, steps, best, seed):.3f}" for seed in SEEDS)
    neighbours = ", ".join(f"{runs.loss(name, steps, x, SEEDS[0]):.3f}" for x in (best / 2, best * 2))
    print_row(name, steps, f"{best:g}", f"**{runs.mean_loss(name, steps, best):.3f}** ({seeds})", neighbours)
    return best


def fewest_steps(runs: Runs, name: str, steps: int, rate: float, target: float, stride: int) -> int:
    """The shortest run that ends at or below `target`, to within `stride`. It starts from `steps` and its best rate."""
    reaches = runs.mean_loss(name, steps, rate) <= target
    direction = -stride if reaches else stride
    while stride <= steps + direction <= 10 * stride:
        steps += direction
        rate = report(runs, name, steps, rate)
        if (runs.mean_loss(name, steps, rate) <= target) != reaches:
            return steps + stride if reaches else steps
    return steps if reaches else 0


def main(runs: Runs, steps: int) -> None:
    print_header(
        "Final held-out loss", "Optimizer", "Steps", "Best rate", "Mean (each seed)", "First seed, at half and twice it"
    )
    half, rates = steps // 2, {"AdamW": report(runs, "AdamW", steps, 4e-3)}
    target = runs.mean_loss("AdamW", steps, rates["AdamW"])
    for name in [*CONTENDERS][1:]:
        rates[name] = report(runs, name, half, rates.get("Muon", 8e-3))
    best = min([*CONTENDERS][1:], key=lambda name: runs.mean_loss(name, half, rates[name]))
    needed = {
        name: fewest_steps(runs, name, half, rates[name], target, steps // 10) for name in dict.fromkeys(["Muon", best])
    }

    times = interleave(
        {name: runs.stepper(name, steps, rates[name]) for name in ["AdamW", *needed]}, rounds=50, seconds=3
    )
    print_header("The shortest run that reaches AdamW's loss", "Optimizer", "Steps", "Of AdamW's", "Of its time")
    for name, count in needed.items():
        slowdown = np.median(times[name]) / np.median(times["AdamW"])
        print_row(
            name, *((count, f"{count / steps:.0%}", f"{slowdown * count / steps:.0%}") if count else ["none"] * 3)
        )
    print(f"\n{jax.devices()[0].device_kind}, jax {jax.__version__}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file of about a megabyte")
    parser.add_argument("--steps", type=int, default=400, choices=range(100, 10001, 100), metavar="HUNDREDS")
    parser.add_argument("--record", type=Path, default="convergence.json", help="delete it to start again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        main(Runs(arguments.text, cache, arguments.record), arguments.steps)
