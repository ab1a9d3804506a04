"""What each layer needs of a device for one microbatch, found by tracing its two passes."""

import collections
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from pipeline.analysis.footprint import Traffic, peak_bytes, retained_bytes, traffic
from pipeline.execution.executor import Executor, WorkingBytes, count_bytes
from pipeline.execution.programs import (
    LayerArguments,
    LayerProgram,
    Residuals,
    differentiate,
    floats,
    residuals_of,
    select,
    with_residuals,
)


class LayerProfile(NamedTuple):
    """In bytes on one device, for one microbatch.

    Attributes:
        kind: Layers with the same number share their code.
        weights: Its variables, as it sees them, but for those that it reads in place.
        input: What it gets from the layer before.
        residuals: What it saves for the backward pass besides that.
        working: An estimate of the most that it holds besides all those while it runs, its gradients included.
        traffic: What its own collectives send in both passes, by the mesh axes that they span.
    """

    kind: int
    weights: int
    input: int
    residuals: int
    working: int
    traffic: Traffic


class Profile(NamedTuple):
    """What a device holds throughout a step, and what each layer needs, in order."""

    held: WorkingBytes
    layers: list[LayerProfile]
    is_unrolled: bool


def profile(executor: Executor) -> Profile:
    by_layer = {}
    for kind, program in enumerate(executor.programs):
        by_layer |= dict.fromkeys(program.layers, _profile_program(executor, kind, program))
    layers = [by_layer[layer] for layer in sorted(by_layer)]
    return Profile(executor.working_bytes(), layers, executor.plan.is_unrolled)


def _profile_program(executor: Executor, kind: int, program: LayerProgram) -> LayerProfile:
    def backward(arguments: LayerArguments, saved: Residuals, cotangent: PyTree) -> PyTree:
        y, _, pullback = differentiate(program.apply, arguments)
        totals = select(arguments.params, program.sinks)
        if program.output_type is None:
            return y, pullback((y, totals))
        return with_residuals(pullback, saved)((cotangent, totals))

    arguments = program.example
    cotangent = None if program.output_type is None else floats(executor.types[program.output_type])
    passes = [_trace(backward, arguments, program.residuals, cotangent)]
    if program.output_type is not None:  # The last layer's forward pass is part of its backward pass.
        passes.append(_trace(program.apply, *arguments))
    sent = collections.Counter()
    for jaxpr in passes:
        sent.update(traffic(jaxpr, executor.plan.storage.mesh.shape))
    variables = arguments.params | arguments.state
    totals = {count_bytes(arguments.params[stack]) for stack in program.sinks}
    return LayerProfile(
        kind=kind,
        weights=count_bytes([x for stack, x in variables.items() if stack not in executor.in_place]),
        input=0 if program.input_type is None else count_bytes(arguments.x),
        residuals=_residual_bytes(executor, program),
        working=max(peak_bytes(jaxpr, totals) for jaxpr in passes),
        traffic=dict(sent),
    )


def _residual_bytes(executor: Executor, program: LayerProgram) -> int:
    """Loops store each residual in a buffer. In straight-line code, the compiler fuses many of them away."""

    def forward(arguments: LayerArguments) -> Residuals:
        _, _, pullback = differentiate(program.apply, arguments)
        return residuals_of(program, pullback)

    stored = count_bytes(program.residuals)
    is_plain = executor.plan.is_unrolled and executor.plan.policy is jax.checkpoint_policies.everything_saveable
    return min(stored, retained_bytes(_trace(forward, program.example))) if stored and is_plain else stored


def _trace(fn: Any, *arguments: PyTree) -> Jaxpr:
    """Without what no result depends on, as the compiler would leave it."""
    jaxpr = jax.make_jaxpr(fn)(*arguments).jaxpr
    pruned, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return pruned
