"""Exact counts of one device's work, from a program compiled for CPU. XLA's `cost_analysis` counts a loop once."""

import collections
import math
import re

import jax

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?(%\S+) = (.+?) ([a-z-]+)\((.*)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)


def count(compiled: jax.stages.Compiled) -> collections.Counter[str]:
    """The `flops` of matrix products, the number of `collectives`, and the `bytes` of their results.

    Every branch of a conditional counts, so the figures are upper bounds where there is one.
    """
    found = _COMPUTATION.findall(compiled.as_text() or "")
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def total(computation: str) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        types = {name: result for name, result, _, _ in bodies[computation]}
        for _, result, opcode, rest in bodies[computation]:
            names = re.findall(r"%[\w.-]+", rest)
            if opcode == "dot":
                (axis,) = re.findall(r"lhs_contracting_dims=\{(\d+)\}", rest)
                counts["flops"] += 2 * math.prod(_dims(result)) * _dims(types[names[0]])[int(axis)]
            elif opcode in _COLLECTIVES:
                arrays = re.findall(r"[a-z](\d+)(\[.*?\])", result)
                counts.update(
                    collectives=1, bytes=sum(int(bits) // 8 * math.prod(_dims(dims)) for bits, dims in arrays)
                )
            (trips,) = re.findall(r'"known_trip_count":\{"n":"(\d+)"', rest) if opcode == "while" else [1]
            for callee in bodies.keys() & names:
                counts.update({key: int(trips) * value for key, value in total(callee).items()})
        return counts

    return total(next(name for is_entry, name, _ in found if is_entry))


def _dims(array_type: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", array_type[array_type.index("[") : array_type.index("]")])]
