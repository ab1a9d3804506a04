"""Warns when routing has collapsed: the loss hardly shows it, yet other experts idle and one device does their work."""

import collections
import statistics
from collections.abc import Mapping, Sequence

from jaxmuon.models.layers.experts.moe import Router
from jaxmuon.training.config.settings import Config
from jaxmuon.training.monitoring.console import log

WINDOW = 100  # Steps. A new router is uneven for some tens of them, and so is any on an odd batch.


class RoutingWatch:
    """Warns once, if over `WINDOW` steps after the warm-up the median load is nearer to its ceiling than to even."""

    def __init__(self, config: Config, routers: Sequence[Router]) -> None:
        self._config, self._has_biases = config, any(router.scoring == "sigmoid" for router in routers)
        # `max_expert_load` when one expert gets every token.
        self._ceiling = max((router.experts / router.chosen for router in routers), default=1)
        self._is_watching = self._ceiling > 1
        self._loads: collections.deque[float] = collections.deque(maxlen=WINDOW)

    def observe(self, metrics: Mapping[str, float]) -> None:
        is_telling = metrics["step"] > self._config.optimizer.warmup_steps and not metrics.get("skipped")
        if not (self._is_watching and is_telling and "max_expert_load" in metrics):
            return
        self._loads.append(metrics["max_expert_load"])
        if len(self._loads) == WINDOW and (load := statistics.median(self._loads)) > (1 + self._ceiling) / 2:
            self._is_watching = False
            log.warning(
                f"Routing has collapsed by step {metrics['step']}: in most of the last {WINDOW} steps, one expert got "
                f"{load / self._ceiling:.0%} or more of a layer's tokens, where {1 / self._ceiling:.0%} would be even. "
                f"{self._advice()}, or lower the routers' rate with optimizer.lr_ratio. The run may resume with either."
            )

    def _advice(self) -> str:
        key = "expert_bias_rate" if self._has_biases else "balance_weight"
        now = getattr(self._config.loss, key)
        return f"Raise loss.{key} from {now:g} to {max(3 * now, 1e-2):g}"
