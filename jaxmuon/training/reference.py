"""Gives pairs their log-probabilities under DPO's reference, which is loaded only if some are not known yet."""

import contextlib
import functools
from collections.abc import Callable, Iterable

from jaxmuon.data import Packed, Tokenizer, first_difference
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.cluster.mesh import is_main_process
from jaxmuon.training.config.settings import OptimizerConfig
from jaxmuon.training.inputs.reference import ReferenceTable
from jaxmuon.training.monitoring.console import counting
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import TrainStep
from jaxmuon.training.stored_model import StoredModel, stored_model


class Reference:
    """Making one checks all that it can, and compiles nothing.

    Args:
        table: What is known so far.
        rows: Gives the samples that will be trained on or scored.
    """

    def __init__(self, table: ReferenceTable, rows: Callable[[], Iterable[Packed]]) -> None:
        self.table = table
        self.is_complete = not table.lacks_any(rows())
        self._rows = rows
        self._load: Callable[[TrainStep], tuple[TrainStep, TrainState]] | None = None

    def open(
        self,
        source: tuple[str, str | None] | None,
        policy: TrainStep,
        tokenizer: Tokenizer | None,
        held: contextlib.ExitStack,
    ) -> None:
        """The model of this name and revision, or with none, the `policy`'s random start. It runs in that layout."""
        if source is None:
            self._load = lambda policy: (policy, policy.init())
            return
        try:
            model = held.enter_context(stored_model(*source))
            model.open()
            _check_tokens(model, policy, tokenizer)
            self._check_is_same(model)
            spec = policy.spec._replace(model=model.config, lora=model.lora, optimizer=OptimizerConfig(learning_rate=0))
            train_step = TrainStep(spec, policy.layout, policy.mesh)
        except ValueError as error:
            raise ValueError(
                f"{source[0]} cannot be the reference model. Name that with loss.reference. {error}"
            ) from None
        self._load = lambda policy: (train_step.with_kernels(policy.kernels), model.state(train_step))

    def fill_from_stored(self, policy: TrainStep) -> None:
        """If one was opened. Call it while the devices' memory is free."""
        if self._load and not self.is_complete:
            self.fill(*self._load(policy))

    def fill(self, train_step: TrainStep, state: TrainState) -> None:
        log.info("Scoring the pairs under the reference model...")
        rows = counting(self._rows(), None, "Scoring the reference")
        self.table.fill(rows, functools.partial(train_step.log_probs, state), train_step.spec.batch.size)
        self.is_complete = True

    def _check_is_same(self, model: StoredModel) -> None:
        if not is_main_process():  # It takes reading all the weights.
            return
        identity = model.identity()
        if self.table.model not in ("", identity):
            raise ValueError("Its weights are not those with which the run began.")
        self.table.model = identity


def _check_tokens(model: StoredModel, policy: TrainStep, tokenizer: Tokenizer | None) -> None:
    if not model.config.learns_preferences:
        raise ValueError(f"{model.config.model_type} has a loss of its own.")
    if tokenizer is None:
        return
    if model.config.vocab_size < min(tokenizer.size, policy.spec.model.vocab_size):
        raise ValueError(f"It has only {model.config.vocab_size} tokens.")
    try:
        token = first_difference(model.tokenizer(), tokenizer)
    except ValueError:  # It has no tokenizer to compare.
        return
    if token is not None:
        raise ValueError(f"Its token {token} is not that of the pairs' tokenizer.")
