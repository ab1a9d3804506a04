"""The peer in PyTorch: a model of transformers with float32 weights, autocast, and gradient accumulation."""

import numpy as np
import torch
import transformers

from jaxmuon.training.config.settings import Config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TransformersStep:
    def __init__(self, config: Config, tokens: np.ndarray, model: transformers.PreTrainedModel, rows: int) -> None:
        """`rows` are those of a microbatch."""
        self.model, self.is_half = model.to(DEVICE).train(), config.dtype == "bfloat16"
        self.microbatches = torch.from_numpy(tokens).long().to(DEVICE).split(rows)
        hidden, others = [], []
        for name, weight in self.model.named_parameters():
            is_hidden = weight.ndim > 1 and ".layers." in name and not name.endswith(".gate.weight")
            if weight.requires_grad and ".indexer." not in name:  # The indexer gets no gradient.
                (hidden if is_hidden and config.optimizer.name == "muon" else others).append(weight)
        # torch's Muon takes only matrices, so it is given views of the stacked experts.
        self.views = {weight: [*_matrices(weight.detach())] for weight in hidden}
        rate = config.optimizer.learning_rate
        self.optimizers = [torch.optim.AdamW(others, rate, fused=True)]
        if matrices := [view for views in self.views.values() for view in views]:
            self.optimizers.append(torch.optim.Muon(matrices, rate, adjust_lr_fn="match_rms_adamw"))

    def __call__(self) -> float:
        total = sum(map(self._accumulate, self.microbatches))
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for weight, views in self.views.items():
            for view, grad in zip(views, _matrices(weight.grad), strict=True):
                view.grad = grad
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.model.zero_grad()
        return total.item()  # Waits for the optimizers too, which share its stream.

    def _accumulate(self, rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.is_half):
            logits = self.model(rows[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())
        share = loss / len(self.microbatches)
        share.backward()
        return share.detach()


def _matrices(stack: torch.Tensor) -> torch.Tensor:
    return stack.view(-1, *stack.shape[-2:])
