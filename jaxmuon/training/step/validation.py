"""The samples that a run scores and never trains on."""

from collections.abc import Iterable, Mapping, Sequence

from jaxmuon.data import OwnRows, Source, WeightedBatch, held_out_batches
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import TrainStep


class Validation:
    """What is `held_out` of the training sources as `eval_loss`, and each that is `named` as `eval_loss/NAME`."""

    def __init__(
        self, held_out: Sequence[Source], named: Mapping[str, Source], batch_size: int, most_batches: int, rows: OwnRows
    ) -> None:
        sources = {"": held_out} | {f"/{name}": [source] for name, source in named.items()}
        self._batches: dict[str, list[WeightedBatch]] = {}
        for suffix, own in sources.items():
            batches = list(held_out_batches(own, batch_size, most_batches, rows))
            if batches:
                self._batches[suffix] = batches

    def __bool__(self) -> bool:
        return bool(self._batches)

    def score(self, train_step: TrainStep, state: TrainState) -> dict[str, float]:
        metrics = {}
        for suffix, batches in self._batches.items():
            metrics[f"eval_loss{suffix}"] = train_step.weighted_loss(state, batches)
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
