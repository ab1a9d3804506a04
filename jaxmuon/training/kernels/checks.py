"""Measures one call of an op on a run's own devices: its kernel's distance from the reference, and its time.

All processes must call these functions together, and they get the same answers.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmuon.models.ops import Kernels, on_every_device, use_kernels, workload_programs
from jaxmuon.training.cluster.sync import largest_of_all
from jaxmuon.training.kernels.op_calls import Call, step_calls
from jaxmuon.training.step.compiler import exchange_options
from jaxmuon.training.step.train_step import TrainStep

_TIMED_RUNS = 5


class Outcome(NamedTuple):
    """`name` is the kernel's, and `problem` is empty if it passed. Any `seconds` are its own and the reference's."""

    op: str
    name: str
    shapes: str
    errors: tuple[float, ...]
    problem: str
    seconds: tuple[float, ...] = ()


class Timing(NamedTuple):
    """`seconds` are infinite if there is a `problem`."""

    seconds: float
    problem: str = ""


class _ProgramError(Exception):
    """A program does not compile or does not run. Every process raises it at the same point."""


def comparisons(train_step: TrainStep) -> list[Call]:
    """One for each kernel and shape in the trainer's step. Nothing is compiled."""
    return [call for call in dict.fromkeys(step_calls(train_step, train_step.kernels)) if call.kernel]


def kernel_names(train_step: TrainStep) -> list[str]:
    return list(dict.fromkeys(call.kernel for call in comparisons(train_step) if call.kernel))


def check_kernels(train_step: TrainStep) -> Iterator[Outcome]:
    """Of the kernels in the trainer's step as it stands, and of none that would take their place."""
    return (check_call(train_step, train_step.kernels, call) for call in comparisons(train_step))


def check_call(train_step: TrainStep, kernels: Kernels, call: Call) -> Outcome:
    """`kernels` are for any other op that this one calls."""
    outcome = Outcome(call.op, call.kernel or "", call.shapes, (), "")
    try:
        with _compiling(train_step, kernels):
            program = on_every_device(call.measure, train_step.mesh).lower().compile(exchange_options(train_step.mesh))
        with _running(call):
            errors = tuple(np.asarray(program()).tolist())
    except _ProgramError as error:
        return outcome._replace(problem=str(error))
    if max(errors) > call.tolerance:
        problem = f"differs from its reference by {max(errors):.1e}, where rounding explains {call.tolerance:.0e}"
        return outcome._replace(errors=errors, problem=problem)
    return outcome._replace(errors=errors)


def time_call(train_step: TrainStep, kernels: Kernels, call: Call) -> Timing:
    """The slowest process's time for the call's workload, compiled as the step will be."""
    try:
        with _compiling(train_step, kernels):
            sampling, running = workload_programs(call.workload, train_step.mesh)
            sample = sampling.lower().compile()
            run = running.lower(sample.out_info).compile(train_step.compiler_options)
        with _running(call):
            inputs = sample()
            seconds = best_seconds(lambda: run(inputs))
    except _ProgramError as error:
        return Timing(math.inf, str(error))
    return Timing(largest_of_all(seconds))


def best_seconds(run: Callable[[], Any]) -> float:
    """The shortest of a few runs, since other work can only add to one. A first run, to warm up, does not count."""
    jax.block_until_ready(run())
    seconds = []
    for _ in range(_TIMED_RUNS):
        began = time.perf_counter()
        jax.block_until_ready(run())
        seconds.append(time.perf_counter() - began)
    return min(seconds)


@contextlib.contextmanager
def _compiling(train_step: TrainStep, kernels: Kernels) -> Iterator[None]:
    problem = ""
    try:
        with train_step.tracing(), use_kernels(kernels):
            yield
    except Exception as error:  # Pallas, Mosaic, cuDNN and XLA each raise kinds of their own.
        problem = f"does not compile ({_first_line(error)})"
    # A process that ran the program alone would wait for the others for ever.
    if largest_of_all(float(bool(problem))):
        raise _ProgramError(problem or "does not compile in another process")


@contextlib.contextmanager
def _running(call: Call) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if jax.process_count() > 1:  # The others may not have failed, and all must run the same step.
            subject = call.kernel or f"The reference of {call.op}"
            raise OSError(
                f"{subject} failed ({_first_line(error)}). Set kernels={{{call.op}: xla}} to do without its check."
            ) from None
        raise _ProgramError(f"does not run ({_first_line(error)})") from None


def _first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line[:200]}"
