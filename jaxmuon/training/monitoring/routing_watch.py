"""Warns when routing has collapsed: the loss hardly shows it, yet other experts idle and one device does their work."""

import collections
import statistics
from collections.abc import Mapping, Sequence

from jaxmuon.models.layers.experts.moe import Router
from jaxmuon.models.settings import LossConfig
from jaxmuon.training.cluster.logger import log

WINDOW = 100  # Steps. A new router is uneven for some tens of them, and so is any on an odd batch.


class RoutingWatch:
    """Warns once, if over `WINDOW` steps after the warm-up the median load is nearer to its ceiling than to even."""

    def __init__(self, routers: Sequence[Router], loss: LossConfig, warmup_steps: int) -> None:
        self._loss = loss
        self._warmup_steps = warmup_steps
        self._has_biases = any(router.scoring == "sigmoid" for router in routers)
        # `max_expert_load` when one expert gets every token.
        self._ceiling = max((router.experts / router.chosen for router in routers), default=1)
        self._is_watching = self._ceiling > 1
        self._loads: collections.deque[float] = collections.deque(maxlen=WINDOW)

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        is_telling = step > self._warmup_steps and not metrics.get("skipped")
        if not (self._is_watching and is_telling and "max_expert_load" in metrics):
            return
        self._loads.append(metrics["max_expert_load"])
        load = statistics.median(self._loads)
        if len(self._loads) == WINDOW and load > (1 + self._ceiling) / 2:
            self._is_watching = False
            log.warning(
                f"Routing has collapsed by step {step}: in most of the last {WINDOW} steps, one expert got "
                f"{load / self._ceiling:.0%} or more of a layer's tokens, where {1 / self._ceiling:.0%} would be even. "
                f"{self._advice()}, or lower the routers' rate with optimizer.lr_ratio. The run may resume with either."
            )

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _advice(self) -> str:
        key = "expert_bias_rate" if self._has_biases else "balance_weight"
        now = getattr(self._loss, key)
        return f"Raise loss.{key} from {now:g} to {max(3 * now, 1e-2):g}"
