"""The samples that a run scores and never trains on."""

from collections.abc import Callable, Iterator, Mapping

from jaxmuon.data import OwnRows, Packed, Source, WeightedBatch, held_out_batches, share_out, spaced_indices
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import TrainStep


class Validation:
    """Scores what is `held_out` of the training sources as `eval_loss`, and each that is `named` as `eval_loss/NAME`.

    In a mix, each source counts by its weight, and has its own loss as `source_loss/NAME`. The `unit` is what a loss is
    the mean over: tokens, or pairs, which have rewards too.
    """

    def __init__(
        self,
        held_out: Mapping[str, Source],
        named: Mapping[str, Source],
        size: int,
        most_batches: int,
        rows: OwnRows,
        unit: str = "tokens",
    ) -> None:
        self._unit = unit
        self._is_mix = len(held_out) > 1
        held_out = {name: source for name, source in held_out.items() if len(source)}
        counts = dict(zip(held_out, share_out(size * most_batches, [*held_out.values()]), strict=True))
        self._held_out = {name: [*held_out_batches(x, size, counts[name], rows)] for name, x in held_out.items()}
        self._named = {name: [*held_out_batches(x, size, size * most_batches, rows)] for name, x in named.items()}
        self._weights = {name: source.weight for name, source in held_out.items()}
        self._counted = [(x, counts[name]) for name, x in held_out.items()]
        self._counted += [(x, size * most_batches) for x in named.values()]

    def __bool__(self) -> bool:
        return bool(self._held_out or self._named)

    def samples(self) -> Iterator[Packed]:
        """All that are scored, in any process."""
        return (source.read_packed(index) for source, most in self._counted for index in spaced_indices(source, most))

    def map_rows(self, change: Callable[[Packed], Packed]) -> None:
        for batches in (*self._held_out.values(), *self._named.values()):
            batches[:] = [batch._replace(rows=change(batch.rows)) for batch in batches]

    def score(self, train_step: TrainStep, state: TrainState) -> dict[str, float]:
        metrics = {}
        total_weight = sum(self._weights.values())
        for name, batches in self._held_out.items():
            scores = train_step.weighted_metrics(state, batches)
            share = self._weights[name] / total_weight
            for key, value in scores.items():
                metrics[f"eval_{key}"] = metrics.get(f"eval_{key}", 0) + share * value
            if self._is_mix:
                metrics[f"source_loss/{name}"] = scores["loss"]
        if self._held_out:
            metrics[f"eval_{self._unit}"] = sum(map(_targets, self._held_out.values()))
        for name, batches in self._named.items():
            scores = train_step.weighted_metrics(state, batches) | {self._unit: _targets(batches)}
            metrics |= {f"eval_{key}/{name}": value for key, value in scores.items()}
        return metrics

    def describe(self, metrics: dict[str, float], when: str = "", entropy: float | None = None) -> list[str]:
        """A sentence for each loss. `entropy` is that of the training sources."""

        def sentence(subject: str, suffix: str, end: str = "") -> str:
            accuracy = metrics.get(f"eval_reward_accuracy{suffix}")
            if accuracy is not None:
                end = f", with a preference accuracy of {accuracy:.3f}"
            count = metrics[f"eval_{self._unit}{suffix}"]
            return f"{subject}{when} {metrics[f'eval_loss{suffix}']:.3f} nats over {count:,} {self._unit}{end}."

        baseline = "" if entropy is None else f"; token frequencies alone give {entropy:.3f}"
        lines = [sentence("Held-out loss", "", baseline)] if self._held_out else []
        return lines + [sentence(f"Loss on {name}", f"/{name}") for name in self._named]


def _targets(batches: list[WeightedBatch]) -> int:
    return sum(batch.targets for batch in batches)
