"""Compares each kernel that a run would use with its reference, at the run's own shapes and on its own devices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxmuon.models.ops import Errors, compare_call, on_every_device, worst_row_error
from jaxmuon.optim.newton_schulz import (
    PLATFORMS,
    Iteration,
    Product,
    Symmetric,
    SymmetricProduct,
    choose,
    symmetric_product,
)
from jaxmuon.training.optimizer import MUON_KERNELS, muon_shapes, newton_schulz, uses_muon_kernel
from jaxmuon.training.reporting.log import log
from jaxmuon.training.step import Trainer

_FLOAT32_TOLERANCE = 1e-3


class Comparison(NamedTuple):
    """`measure` gives the forward pass's error and, if there is one, the backward pass's."""

    kernel: str
    shapes: str
    measure: Callable[[], Errors]
    tolerance: float


class Outcome(NamedTuple):
    """`problem` is empty if the comparison passed."""

    name: str
    shapes: str
    errors: tuple[float, ...]
    problem: str


def comparisons(trainer: Trainer) -> list[Comparison]:
    """One for each kernel and shape in a step. Nothing is compiled."""
    most = _FLOAT32_TOLERANCE if trainer.config.dtype == "float32" else math.inf
    found = [
        Comparison(
            call.kernel.name,
            _describe(*(x.shape for x in call.types[:2])),
            functools.partial(compare_call, call),
            min(call.op.tolerance, most),
        )
        for call in trainer.dry_run.kernel_calls
    ]
    return found + list(_muon_comparisons(trainer))


def kernel_names(trainer: Trainer) -> list[str]:
    return list(dict.fromkeys(comparison.kernel for comparison in comparisons(trainer)))


def check_kernels(trainer: Trainer) -> Iterator[Outcome]:
    """All processes must call it together, and they get the same verdicts."""
    for comparison in comparisons(trainer):
        with trainer.tracing():
            errors, problem = _measure(comparison, trainer.mesh)
        if errors and max(errors) > (limit := comparison.tolerance):
            problem = f"differs from its reference by {max(errors):.1e}, where rounding explains {limit:.0e}"
        yield Outcome(comparison.kernel, comparison.shapes, errors, problem)


def with_checked_kernels(trainer: Trainer) -> Trainer:
    """Checks them, logs what it finds, and does without those that fail."""
    outcomes = list(check_kernels(trainer))
    problems = {outcome.name: outcome.problem for outcome in outcomes if outcome.problem}
    if passed := [name for name in dict.fromkeys(outcome.name for outcome in outcomes) if name not in problems]:
        log.info(f"Kernels  {', '.join(passed)}: each agrees with its reference")
    for name, problem in problems.items():
        log.warning(f"Kernels  {name} {problem}, so its reference runs in its place")
    return without_failed(trainer, outcomes)


def without_failed(trainer: Trainer, outcomes: list[Outcome]) -> Trainer:
    """The same trainer, with references in place of the kernels that failed at any shape."""
    failed = {outcome.name for outcome in outcomes if outcome.problem}
    if not failed:
        return trainer
    kernels = dataclasses.replace(trainer.kernels, without=trainer.kernels.without | failed)
    return Trainer(trainer.config, trainer.mesh, 0, trainer.moments_since, kernels, trainer.schedule_start)


def _measure(comparison: Comparison, mesh: Mesh) -> tuple[tuple[float, ...], str]:
    program, problem = None, ""
    try:
        program = on_every_device(comparison.measure, mesh).lower().compile()
    except Exception as error:  # Pallas, Mosaic, cuDNN and XLA each raise kinds of their own.
        problem = f"does not compile ({_first_line(error)})"
    # A process that ran the program alone would wait for the others for ever.
    if jax.process_count() > 1 and multihost_utils.process_allgather(np.int32(program is None)).any():
        return (), problem or "does not compile in another process"
    if program is None:
        return (), problem
    try:
        return tuple(np.asarray(program()).tolist()), ""
    except jax.errors.JaxRuntimeError as error:
        if jax.process_count() > 1:  # The others may not have failed, and all must run the same step.
            raise OSError(
                f"{comparison.kernel} failed ({_first_line(error)}). Set kernels=xla to do without."
            ) from None
        return (), f"does not run ({_first_line(error)})"


def _muon_comparisons(trainer: Trainer) -> Iterator[Comparison]:
    architecture = trainer.kernels.architecture
    if not uses_muon_kernel(trainer.kernels):
        return
    settings = newton_schulz(trainer.config, kernel=True)
    for shape in muon_shapes(trainer.config, trainer.model):
        iteration = choose(settings, PLATFORMS["tpu" if architecture == "tpu" else "cuda"], shape)
        if iteration.kernel:
            measure = functools.partial(_compare_products, iteration, iteration.kernel, shape)
            tolerance = 2 * float(jnp.finfo(iteration.dtype).eps)  # A result is rounded once.
            yield Comparison(MUON_KERNELS[architecture], _describe(shape), measure, tolerance)


def _compare_products(iteration: Iteration, kernel: SymmetricProduct, shape: tuple[int, int]) -> Errors:
    """Each product of an iteration alone. In its result, the rounding of all the others would hide a small fault."""
    errors = []

    def compare(product: Product) -> Symmetric:
        got, expected = kernel(product), symmetric_product(product)
        # A product is symmetric only up to its operands' rounding, and a kernel may compute either of two entries.
        is_mirrored = jnp.abs(got - expected.mT) < jnp.abs(got - expected)
        errors.append(worst_row_error(got, jnp.where(is_mirrored, expected.mT, expected)))
        return expected

    dataclasses.replace(iteration, kernel=compare)(jax.random.normal(jax.random.key(0), (2, *shape)))
    return jnp.stack(errors).max(keepdims=True)


def _describe(*shapes: tuple[int, ...]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def _first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line[:200]}"
