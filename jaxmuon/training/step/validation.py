"""The samples that a run scores and never trains on."""

from collections.abc import Iterable, Mapping

from jaxmuon.data import OwnRows, Source, WeightedBatch, held_out_batches, share_out
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import TrainStep


class Validation:
    """Scores what is `held_out` of the training sources as `eval_loss`, and each that is `named` as `eval_loss/NAME`.

    In a mix, each source counts by its weight, and has its own loss as `source_loss/NAME`.
    """

    def __init__(
        self, held_out: Mapping[str, Source], named: Mapping[str, Source], size: int, most_batches: int, rows: OwnRows
    ) -> None:
        self._is_mix = len(held_out) > 1
        held_out = {name: source for name, source in held_out.items() if len(source)}
        counts = dict(zip(held_out, share_out(size * most_batches, [*held_out.values()]), strict=True))
        self._held_out = {name: [*held_out_batches(x, size, counts[name], rows)] for name, x in held_out.items()}
        self._named = {name: [*held_out_batches(x, size, size * most_batches, rows)] for name, x in named.items()}
        self._weights = {name: source.weight for name, source in held_out.items()}

    def __bool__(self) -> bool:
        return bool(self._held_out or self._named)

    def score(self, train_step: TrainStep, state: TrainState) -> dict[str, float]:
        metrics = {}
        losses = {name: train_step.weighted_loss(state, batches) for name, batches in self._held_out.items()}
        if losses:
            total_weight = sum(self._weights.values())
            metrics["eval_loss"] = sum(self._weights[name] / total_weight * loss for name, loss in losses.items())
            metrics["eval_tokens"] = sum(map(_targets, self._held_out.values()))
        if self._is_mix:
            metrics |= {f"source_loss/{name}": loss for name, loss in losses.items()}
        for name, batches in self._named.items():
            metrics[f"eval_loss/{name}"] = train_step.weighted_loss(state, batches)
            metrics[f"eval_tokens/{name}"] = _targets(batches)
        return metrics

    def describe(self, metrics: dict[str, float], when: str = "", entropy: float | None = None) -> list[str]:
        """A sentence for each loss. `entropy` is that of the training sources."""

        def sentence(subject: str, suffix: str, end: str = "") -> str:
            loss = metrics[f"eval_loss{suffix}"]
            return f"{subject}{when} {loss:.3f} nats over {metrics[f'eval_tokens{suffix}']:,} tokens{end}."

        baseline = "" if entropy is None else f"; token frequencies alone give {entropy:.3f}"
        lines = [sentence("Held-out loss", "", baseline)] if self._held_out else []
        return lines + [sentence(f"Loss on {name}", f"/{name}") for name in self._named]


def _targets(batches: Iterable[WeightedBatch]) -> int:
    return sum(batch.targets for batch in batches)
