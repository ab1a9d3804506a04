"""Says in which layer a run is going wrong."""

import math
from collections.abc import Mapping

from jaxmuon.training.cluster.logger import log

ALARMING_LOGIT = 1000.0  # Kimi K2's report (arXiv 2507.20534) sees spikes and divergence beyond it.


def layers_of(details: Mapping[str, float], metric: str) -> dict[str, float]:
    """In the model's order."""
    return {name.removeprefix(f"{metric}/"): x for name, x in details.items() if name.startswith(f"{metric}/")}


def where_non_finite(metrics: Mapping[str, float], details: Mapping[str, float]) -> str:
    """The end of a sentence, if the layers tell. A fault spreads to later outputs, and to earlier gradients."""

    def faulty(metric: str) -> list[str]:
        return [layer for layer, value in layers_of(details, metric).items() if not math.isfinite(value)]

    if faulty("weight_norm"):
        return f", first in the weights of {faulty('weight_norm')[0]}"
    if faulty("activation_rms"):
        return f", first in the output of {faulty('activation_rms')[0]}"
    if faulty("grad_norm") and math.isfinite(metrics["loss"]):
        return f", first in the gradient of {faulty('grad_norm')[-1]}"
    return ""


class LogitWatch:
    """Warns when attention logits pass `ALARMING_LOGIT`, and again each time that they have grown tenfold.

    A model that `is_pretrained` may have large ones by design, so there they must also have doubled.
    """

    def __init__(self, *, is_pretrained: bool) -> None:
        self._limit = None if is_pretrained else ALARMING_LOGIT

    def log(self, step: int, metrics: Mapping[str, float], details: Mapping[str, float]) -> None:
        logits = layers_of(details, "max_attention_logit")
        if not logits or metrics.get("skipped"):
            return
        layer = max(logits, key=logits.__getitem__)
        self._limit = self._limit or max(ALARMING_LOGIT, 2 * logits[layer])
        if logits[layer] > self._limit:
            self._limit = 10 * logits[layer]
            log.warning(
                f"Attention logits have reached {logits[layer]:,.0f} in {layer} at step {step}, and such growth often "
                "ends in a loss spike. Set optimizer.qk_clip=100. The run may resume with it."
            )

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
