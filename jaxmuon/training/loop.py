"""Takes a run's steps, and between them evaluates, saves and stops."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import grain

from jaxmuon.data import Rows, as_weighted, read_ahead
from jaxmuon.training.checkpoint.health import (
    GoodStep,
    diverged,
    has_overflowed,
    latest_good,
    loss_spike_warning,
    non_finite,
)
from jaxmuon.training.checkpoint.save import CheckpointWriter
from jaxmuon.training.cluster.logger import log
from jaxmuon.training.migrate import Record
from jaxmuon.training.monitoring.tensorboard import profiling
from jaxmuon.training.running import RunningSteps
from jaxmuon.training.state import TrainState
from jaxmuon.training.step.train_step import TrainStep
from jaxmuon.training.step.validation import Validation

_PROFILED = range(3, 6)  # Steps since the start, by when all has warmed up.


class Intervals(NamedTuple):
    """The steps between evaluations, checkpoints and milestones, which are the checkpoints that stay.

    Under `wsd` the `last_stable_step` is a milestone too, from which a longer run can branch.
    """

    eval: int
    save: int
    keep: int | None = None
    last_stable_step: int | None = None

    def is_milestone(self, step: int) -> bool:
        return step == self.last_stable_step or (self.keep is not None and step % self.keep == 0)


class Outcome(NamedTuple):
    """The last step's metrics, and the signal that stopped the run early, or 0."""

    metrics: dict[str, float]
    signal: int


class Loop:
    """Goes from the steps that are `done` to the `total`. `data_after` gives the position in the data at any step."""

    def __init__(
        self,
        train_step: TrainStep,
        batches: grain.MapDataset[Rows],
        data_after: Callable[[int], list[Record]],
        validation: Validation,
        intervals: Intervals,
        done: int,
        total: int,
        last_good: GoodStep | None,
    ) -> None:
        self._train_step = train_step
        self._batches = batches
        self._data_after = data_after
        self._validation = validation
        self._intervals = intervals
        self._done = done
        self._total = total
        self._last_good = last_good

    def check_resumed_state(self, state: TrainState) -> None:
        """A state that was saved on a signal has not had its loss checked."""
        done = self._done
        if done and (self._last_good is None or self._last_good.step != done):
            (rows,) = read_ahead(self._batches, done, done + 1)
            self._check_loss(done, state, rows)

    def run(
        self,
        state: TrainState,
        steps: RunningSteps,
        writer: CheckpointWriter,
        pending_signal: Callable[[], int],
        profile_folder: Path | None = None,
    ) -> Outcome:
        """The host starts a step before it reads the metrics of the one before, so that the devices never wait for it.

        A step consumes its state, so the host catches up wherever it needs one: to evaluate, to save or to stop.
        """
        done = self._done
        total = self._total
        metrics = {}
        is_due = is_milestone = False  # After a skipped step, they stay set until there is a sound state to save.
        with contextlib.ExitStack() as profiler:
            for step, rows in enumerate(read_ahead(self._batches, done, total), done + 1):
                if profile_folder and step == min(done + _PROFILED[0], total):
                    steps.finish()
                    profiler.enter_context(profiling(profile_folder))
                state = steps.start(step, state, self._train_step.shard_batch(rows))

                is_last = step == total
                signal = pending_signal()
                is_milestone = is_milestone or self._intervals.is_milestone(step)
                is_due = is_due or is_milestone or step % self._intervals.save == 0
                evaluates = bool(self._validation) and (is_last or step % self._intervals.eval == 0)
                ends_profile = profile_folder and step == done + _PROFILED[-1]
                if is_last or signal or is_due or evaluates or ends_profile:
                    score = functools.partial(self._validation.score, self._train_step, state)
                    metrics = steps.finish(score if evaluates else None)
                if ends_profile:
                    profiler.close()

                if is_last or signal or is_due:
                    steps.flush()  # A run resumes after its checkpoint, so it would never log those steps again.
                if is_last or signal:
                    self._save_at_end(writer, step, state, rows, bool(steps.skips), is_milestone)
                    return Outcome(metrics, 0 if is_last else signal)
                if is_due and self._save_if_sound(writer, step, state, rows, bool(steps.skips), is_milestone):
                    is_due = is_milestone = False
                writer.check()
        return Outcome(metrics, 0)

    def _save_if_sound(
        self, writer: CheckpointWriter, step: int, state: TrainState, rows: Rows, was_skipped: bool, is_milestone: bool
    ) -> bool:
        if has_overflowed(state):
            raise diverged(f"at step {step}, so the run stops")
        if was_skipped:
            return False
        loss = self._check_loss(step, state, rows)
        if math.isfinite(loss):
            self._save(writer, step, state, loss=loss, is_milestone=is_milestone)
        return math.isfinite(loss)

    def _save_at_end(
        self, writer: CheckpointWriter, step: int, state: TrainState, rows: Rows, was_skipped: bool, is_milestone: bool
    ) -> None:
        """Saves any state. A signal leaves no time to compile the evaluation, so resuming checks that one's loss."""
        is_last = step == self._total
        is_finite = not (was_skipped or has_overflowed(state))
        loss = None
        if is_last and is_finite:
            loss = self._check_loss(step, state, rows)
            is_finite = math.isfinite(loss)
        self._save(writer, step, state, ruined=not is_finite, loss=loss, is_milestone=is_milestone)
        if is_finite:
            return
        if is_last:
            raise non_finite(step)
        log.warning(non_finite(step))

    def _save(self, writer: CheckpointWriter, step: int, state: TrainState, **verdict: Any) -> None:
        writer.save(step, state, self._data_after(step), last_good=self._last_good, **verdict)

    def _check_loss(self, step: int, state: TrainState, rows: Rows) -> float:
        """Notes whether a state is good, and returns its loss. A step whose own loss was finite may have spoilt it."""
        loss = self._train_step.weighted_loss(state, [as_weighted(rows)])
        self._last_good = latest_good(self._last_good, step, loss)
        warning = loss_spike_warning(self._last_good, step, loss)
        if warning:
            log.warning(warning)
        return loss
