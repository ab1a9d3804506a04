"""A traced function's peak memory and traffic on one device, estimated without compiling it.

The estimate follows what XLA does for an accelerator. Elementwise operations are fused into whatever reads them, so
their results take memory only when a matmul, a loop or a collective needs one whole. An array is freed after its last
use, and a loop updates its carry in place.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

Traffic = dict[tuple[str, ...], float]
"""The bytes that a device sends, by the mesh axes that the collectives span."""

_LOOPS = {"scan", "while", "cond"}
_VIEWS = {"reshape", "transpose", "squeeze", "pvary", "name", "stop_gradient", "optimization_barrier", "copy"}
_UNFUSED = {"dot_general", "ragged_dot_general", "conv_general_dilated", "sort", "top_k", "pallas_call", "ffi_call"}
_WRITERS = ("reduce_", "arg", "cum", "scatter", "gather", "dynamic_update_slice")  # They fuse their operands.
# In a ring of n devices, each sends n - 1 times these shares of its operand.
_SENT_PER_PEER = {
    "all_gather": lambda n: 1,
    "reduce_scatter": lambda n: 1 / n,
    "all_to_all": lambda n: 1 / n,
    "psum_invariant": lambda n: 2 / n,
}


@dataclasses.dataclass(eq=False)
class _Value:
    """An array. While it has `sources`, it is only a formula of those buffers, and takes no memory."""

    size: int
    sources: frozenset["_Value"] | None = None

    @property
    def buffers(self) -> frozenset["_Value"]:
        return frozenset([self]) if self.sources is None else self.sources


class _Timeline:
    """When each buffer is written and last read, counted in launches."""

    def __init__(self, totals: Collection[int] = ()) -> None:
        self._totals = totals
        self._scratch: list[int] = []
        self._lives: dict[_Value, tuple[int, int]] = {}

    def peak(self) -> int:
        changes = [0] * (len(self._scratch) + 1)
        for buffer, (written, last_read) in self._lives.items():
            changes[written] += buffer.size
            changes[last_read + 1] -= buffer.size
        return max(map(sum, zip(itertools.accumulate(changes), [*self._scratch, 0], strict=True)))

    def launch(self, reads: Iterable[_Value], writes: Iterable[_Value], scratch: int = 0) -> None:
        now = len(self._scratch)
        self._scratch.append(scratch)
        for buffer in (buffer for value in reads for buffer in value.buffers if buffer in self._lives):
            self._lives[buffer] = self._lives[buffer][0], now
        for value in writes:
            value.sources = None
            self._lives[value] = (now, now)

    def materialize(self, values: Iterable[_Value]) -> None:
        """Constants are left out, since the zeros that a loop starts from become its result."""
        for value in values:
            if value.sources:
                self.launch([value], [value])

    def run(self, jaxpr: Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        known: dict[Any, _Value] = dict(zip(jaxpr.invars, arguments, strict=True))

        def value_of(var: Any) -> _Value:
            return _Value(0, frozenset()) if isinstance(var, Literal) or var not in known else known[var]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._apply(equation, [*map(value_of, equation.invars)]), strict=True))
        return [*map(value_of, jaxpr.outvars)]

    def _apply(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        bodies = list(jaxprs_in_params(equation.params))
        results = [_Value(0 if size in self._totals else size) for size in map(_size, equation.outvars)]
        if name in _VIEWS:
            return operands[: len(results)]
        if name in _LOOPS or name in _UNFUSED or name in _SENT_PER_PEER:
            self.materialize(operands)
            scratch = max(peak_bytes(body, self._totals, in_place=True) for body in bodies) if name in _LOOPS else 0
            self.launch(operands, results, scratch)
        elif name.startswith(_WRITERS):
            self.launch(operands, results)
        elif bodies and (len(bodies[0].invars), len(bodies[0].outvars)) == (len(operands), len(results)):  # A call.
            return self.run(bodies[0], operands)
        else:
            sources = frozenset().union(*(operand.buffers for operand in operands))
            return [_Value(result.size, sources) for result in results]
        return results


def peak_bytes(jaxpr: Jaxpr, totals: Collection[int] = (), *, in_place: bool = False) -> int:
    """The most that the function holds besides its arguments. Its results count unless they are written `in_place`.

    `totals` are the sizes of arguments that it adds to in place. An array of such a size is taken to be that argument.
    """
    timeline = _Timeline(totals)
    results = timeline.run(jaxpr, [_Value(0) for _ in jaxpr.invars])
    if not in_place:
        timeline.materialize(results)
    timeline.launch(results, [])
    return timeline.peak()


def retained_bytes(jaxpr: Jaxpr) -> int:
    """What must be held besides the arguments, if the results' elementwise work is left to whatever reads them."""
    results = _Timeline().run(jaxpr, [_Value(0) for _ in jaxpr.invars])
    return sum(buffer.size for buffer in frozenset().union(*(result.buffers for result in results)))


def traffic(jaxpr: Jaxpr, axis_sizes: Mapping[str, int]) -> Traffic:
    """A loop of unknown length counts once."""
    sent: Traffic = collections.defaultdict(float)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        for body in jaxprs_in_params(params):
            for axes, size in traffic(body, axis_sizes).items():
                sent[axes] += params.get("length", 1) * size
        if name in _SENT_PER_PEER:
            named = jax.tree.leaves(params.get("axis_name", params.get("axes")))
            axes = tuple(axis for axis in named if axis_sizes.get(axis, 1) > 1)  # A `vmap` may name axes too.
            if axes:
                groups = params.get("axis_index_groups")
                devices = len(groups[0]) if groups else math.prod(axis_sizes[axis] for axis in axes)
                sent[axes] += (devices - 1) * _SENT_PER_PEER[name](devices) * sum(map(_size, equation.invars))
    return dict(sent)


def _size(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0  # A token has none.
