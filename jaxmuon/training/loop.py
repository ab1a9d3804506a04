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

NOT_FINITE = "The loss, a gradient or a weight was not finite"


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


class LossSpike(Exception):
    """The loss at a `step` has not come back to that of the `good` checkpoint, and the run may go back there."""

    def __init__(self, step: int, good: GoodStep, cause: str) -> None:
        super().__init__(cause)
        self.step = step
        self.good = good


class _Finished(NamedTuple):
    """A step that the host has caught up with."""

    step: int
    state: TrainState
    was_skipped: bool
    is_milestone: bool


class Loop:
    """Goes from the steps that are `done` to the `total`. `data_after` gives the position in the data at any step.

    Where it would save a state that has spiked, or stop a diverged run, it raises `LossSpike` if it
    `may_roll_back_to` its last good step.
    """

    def __init__(
        self,
        train_step: TrainStep,
        batches: grain.MapDataset[Rows],
        validation: Validation,
        intervals: Intervals,
        *,
        data_after: Callable[[int], list[Record]],
        done: int,
        total: int,
        last_good: GoodStep | None,
        ramp_steps: int,
        may_roll_back_to: Callable[[int], bool],
    ) -> None:
        self._ramp_steps = ramp_steps
        self._may_roll_back_to = may_roll_back_to
        self._step = done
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
            self._check_loss(done, state)

    def run(
        self,
        state: TrainState,
        steps: RunningSteps,
        writer: CheckpointWriter,
        pending_signal: Callable[[], int],
        profile_folder: Path | None = None,
    ) -> Outcome:
        try:
            return self._take_steps(state, steps, writer, pending_signal, profile_folder)
        except FloatingPointError:
            self._roll_back(NOT_FINITE)
            raise

    def _take_steps(
        self,
        state: TrainState,
        steps: RunningSteps,
        writer: CheckpointWriter,
        pending_signal: Callable[[], int],
        profile_folder: Path | None,
    ) -> Outcome:
        """The host starts a step before it reads the metrics of the one before, so that the devices never wait for it.

        A step consumes its state, so the host catches up wherever it needs one: to evaluate, to save or to stop.
        """
        metrics = {}
        signal = 0
        wants_save = is_milestone = False  # After a skipped step, they stay set until there is a finite state to save.
        with contextlib.ExitStack() as profiler:
            for step, rows in enumerate(read_ahead(self._batches, self._done, self._total), self._done + 1):
                if profile_folder and step == min(self._done + _PROFILED[0], self._total):
                    steps.finish()
                    profiler.enter_context(profiling(profile_folder))
                self._step = step
                state = steps.start(step, state, self._train_step.shard_batch(rows))

                signal = pending_signal()
                stops = step == self._total or bool(signal)
                is_milestone |= self._intervals.is_milestone(step)
                wants_save |= stops or is_milestone or step % self._intervals.save == 0
                if self._validation and (step == self._total or step % self._intervals.eval == 0):
                    metrics = steps.finish(functools.partial(self._validation.score, self._train_step, state))
                elif wants_save:
                    metrics = steps.finish()
                if profile_folder and step == self._done + _PROFILED[-1]:
                    steps.finish()
                    profiler.close()

                if wants_save:
                    steps.flush()  # A run resumes after its checkpoint, so it would never log those steps again.
                    finished = _Finished(step, state, was_skipped=bool(steps.skips), is_milestone=is_milestone)
                    if stops:
                        self._save_at_end(writer, finished)
                        break
                    if self._save_if_finite(writer, finished):
                        wants_save = is_milestone = False
                writer.check()
        return Outcome(metrics, 0 if metrics["step"] == self._total else signal)

    def _save_if_finite(self, writer: CheckpointWriter, finished: _Finished) -> bool:
        if has_overflowed(finished.state):
            raise diverged(f"at step {finished.step}, so the run stops")
        if finished.was_skipped:
            return False
        loss = self._check_loss(finished.step, finished.state)
        if math.isfinite(loss):
            self._save(writer, finished, loss, is_finite=True)
        return math.isfinite(loss)

    def _save_at_end(self, writer: CheckpointWriter, finished: _Finished) -> None:
        """Saves any state. A signal leaves no time to compile the evaluation, so resuming checks that one's loss."""
        is_last = finished.step == self._total
        is_finite = not (finished.was_skipped or has_overflowed(finished.state))
        loss = None
        if is_last and is_finite:
            loss = self._check_loss(finished.step, finished.state)
            is_finite = math.isfinite(loss)
        if is_last and not is_finite:
            self._roll_back(NOT_FINITE)
        self._save(writer, finished, loss, is_finite=is_finite)
        if is_finite:
            return
        if is_last:
            raise non_finite(finished.step)
        log.warning(non_finite(finished.step))

    def _save(self, writer: CheckpointWriter, finished: _Finished, loss: float | None, *, is_finite: bool) -> None:
        writer.save(
            finished.step,
            finished.state,
            self._data_after(finished.step),
            ruined=not is_finite,
            loss=loss,
            last_good=self._last_good,
            is_milestone=finished.is_milestone,
        )

    def _check_loss(self, step: int, state: TrainState) -> float:
        """Returns the loss after the update, which the step's own does not show, and notes the last good step.

        It is on the step's batch, or in a ramp on the first full one: a small batch's luck would pass for a spike.
        """
        rows: Any = self._batches[max(step - 1, self._ramp_steps)]
        loss = self._train_step.weighted_loss(state, [as_weighted(rows)])
        self._last_good = latest_good(self._last_good, step, loss)
        warning = loss_spike_warning(self._last_good, step, loss)
        if warning and self._last_good:
            self._roll_back(f"The loss had risen from {self._last_good.lowest_loss:.3f} to {loss:.3f}")
            log.warning(warning)
        return loss

    def _roll_back(self, cause: str) -> None:
        """Returns only if the run cannot."""
        if self._last_good and self._may_roll_back_to(self._last_good.step):
            raise LossSpike(self._step, self._last_good, cause)
