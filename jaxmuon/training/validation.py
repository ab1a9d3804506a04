"""The samples that a run scores and never trains on."""

from collections.abc import Iterable

from jaxmuon.data import OwnRows, WeightedBatch, held_out_batches
from jaxmuon.training.config.settings import Config
from jaxmuon.training.inputs.dataset import Dataset
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import Trainer


class Validation:
    """The held-out ends of the training sources as `eval_loss`, and each of `eval.data` as `eval_loss/NAME`."""

    def __init__(self, config: Config, data: Dataset, rows: OwnRows) -> None:
        sources = {"": data.held_out} | {f"/{name}": [source] for name, source in data.validation.items()}
        batches = {
            x: [*held_out_batches(own, config.batch.size, config.eval.batches, rows)] for x, own in sources.items()
        }
        self._batches = {suffix: own for suffix, own in batches.items() if own}

    def __bool__(self) -> bool:
        return bool(self._batches)

    def score(self, trainer: Trainer, state: TrainState) -> dict[str, float]:
        metrics = {}
        for suffix, batches in self._batches.items():
            metrics[f"eval_loss{suffix}"] = trainer.weighted_loss(state, batches)
            metrics[f"eval_tokens{suffix}"] = _targets(batches)
        return metrics

    def describe(self, metrics: dict[str, float], when: str = "", entropy: float | None = None) -> list[str]:
        """A sentence for each loss. `entropy` is that of the training sources."""
        lines = []
        for suffix, batches in self._batches.items():
            subject = f"Loss on {suffix.removeprefix('/')}" if suffix else "Held-out loss"
            baseline = "" if suffix or entropy is None else f"; token frequencies alone give {entropy:.3f}"
            loss = metrics[f"eval_loss{suffix}"]
            lines.append(f"{subject}{when} {loss:.3f} nats over {_targets(batches):,} tokens{baseline}.")
        return lines


def _targets(batches: Iterable[WeightedBatch]) -> int:
    return sum(batch.targets for batch in batches)
