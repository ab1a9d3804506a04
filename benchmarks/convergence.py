"""How soon Muon reaches AdamW's final held-out loss, each at the best of the same learning rates, over two seeds."""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from measuring import interleave, print_header, print_row, quartiles_ms

from jaxmuon.data.batches import held_out_batches, shuffled_batches
from jaxmuon.training.config.files import load_config
from jaxmuon.training.config.settings import Config
from jaxmuon.training.dataset import Dataset
from jaxmuon.training.folder import RunFolder
from jaxmuon.training.mesh import build_mesh
from jaxmuon.training.step import Trainer

NAMES = {"adamw": "AdamW", "muon": "Muon"}
RATES, SEEDS, EVAL_EVERY = (2e-3, 4e-3, 8e-3, 16e-3), (0, 1), 10
SETTINGS = (
    "model.model_type=llama model.hidden_size=96 model.intermediate_size=256 data.seq_len=64 batch.size=32 "
    "batch.microbatches=1 mesh.stage=1 pipeline.recompute=none optimizer.warmup_steps=40 "
    "optimizer.final_lr_fraction=0.1"
)


class Contender:
    """One optimizer's held-out losses, as [rate, seed, evaluation]."""

    def __init__(self, overrides: list[str], data: Dataset) -> None:
        def trainer(override: str) -> Trainer:
            config = load_config("glm5-tiny", [*overrides, override])
            return Trainer(config, build_mesh(config))

        self.data, self.seeded = data, [trainer(f"seed={seed}") for seed in SEEDS]
        self.trainers = [trainer(f"optimizer.learning_rate={rate}") for rate in RATES]
        self.losses = np.array([[self._train(trainer, seed) for seed in SEEDS] for trainer in self.trainers])
        self.best = int(np.nanargmin(self.losses[..., -1].mean(1)))
        self.state, self.batch = self.seeded[0].init(), shuffled_batches(data.training, self._config.batch.size, 0)[0]

    @property
    def _config(self) -> Config:
        return self.seeded[0].config

    def _train(self, trainer: Trainer, seed: int) -> list[float]:
        size, state, losses = self._config.batch.size, self.seeded[seed].init(), []
        batches, held_out = (
            shuffled_batches(self.data.training, size, seed),
            held_out_batches(self.data.held_out, size, 8),
        )
        for step in range(self._config.steps):
            state, _ = trainer.step(state, batches[step])
            if (step + 1) % EVAL_EVERY == 0:
                losses.append(self.seeded[0].weighted_loss(state, held_out))
        return losses

    def __call__(self) -> None:
        self.state, _ = jax.block_until_ready(self.trainers[self.best].step(self.state, self.batch))


def draw(contenders: dict[str, Contender], seconds: dict[str, float], out: Path) -> None:
    figure = Figure((9, 3.4), layout="constrained", dpi=110)
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    target = contenders["adamw"].losses[contenders["adamw"].best, :, -1].mean()
    for axes, label, scales in ((by_step, "Steps", dict.fromkeys(NAMES, 1)), (by_time, "Seconds of training", seconds)):
        for name, contender in contenders.items():
            curves = contender.losses[contender.best]
            x = scales[name] * EVAL_EVERY * np.arange(1, curves.shape[1] + 1)
            axes.plot(x, curves.mean(0), label=f"{NAMES[name]}, rate {RATES[contender.best]:g}")
            axes.fill_between(x, curves.min(0), curves.max(0), alpha=0.25)
        axes.axhline(target, color="gray", linestyle="--", linewidth=1, label="AdamW's final loss")
        axes.set(xlabel=label, xlim=0)
        axes.grid(alpha=0.3)
    by_step.set(
        ylabel="Held-out loss, nats a byte", ylim=(contenders["muon"].losses[..., -1].min() - 0.1, target + 0.8)
    )
    by_step.legend()
    figure.savefig(out)


def report(contenders: dict[str, Contender], times: dict[str, list[float]], steps: int) -> None:
    print_header("Final held-out loss, for each seed", "Rate", *(f"{rate:g}" for rate in RATES))
    for name, contender in contenders.items():
        print_row(NAMES[name], *(", ".join(f"{x:.3f}" for x in seeds) for seeds in contender.losses[..., -1]))
    print("\nMedian step, ms:", ", ".join(f"{NAMES[name]} {quartiles_ms(times[name])}" for name in NAMES))
    print_header("Muon's way to AdamW's final loss", "Seed", "Steps", "Of AdamW's", "Seconds", "Of AdamW's")
    (adamw, muon), (adamw_step, muon_step) = (
        (c.losses[c.best] for c in contenders.values()),
        map(np.median, times.values()),
    )
    for seed in SEEDS:
        reached = np.flatnonzero(muon[seed] <= adamw[seed, -1])
        needed = EVAL_EVERY * (reached[0] + 1) if reached.size else np.inf
        share = needed / steps
        print_row(seed, needed, f"{share:.0%}", f"{needed * muon_step:.2f}", f"{share * muon_step / adamw_step:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file of about a megabyte")
    parser.add_argument("--steps", type=int, default=400, choices=range(100, 10001, 100), metavar="HUNDREDS")
    parser.add_argument("--out", type=Path, default="convergence.png")
    arguments = parser.parse_args()
    overrides = [*SETTINGS.split(), f"steps={arguments.steps}", f"data.path={arguments.text}"]
    with tempfile.TemporaryDirectory() as cache:
        data = Dataset(load_config("glm5-tiny", overrides), RunFolder(cache))
        contenders = {name: Contender([*overrides, f"optimizer.name={name}"], data) for name in NAMES}
    times = interleave(contenders, rounds=50, seconds=3)
    report(contenders, times, arguments.steps)
    draw(contenders, {name: np.median(seconds) for name, seconds in times.items()}, arguments.out)
    print(f"\n{data.descriptions[0]}. {jax.devices()[0].device_kind}, jax {jax.__version__}")
