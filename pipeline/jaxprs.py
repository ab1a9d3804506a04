"""Questions about a traced function, answered through any nesting of `jit`, `remat` and control flow."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, subjaxprs


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def constants(closed_jaxpr: Any) -> Iterator[Any]:
    """The values that the function, or one that it calls, closes over."""
    yield from closed_jaxpr.consts
    for equation in equations(closed_jaxpr.jaxpr):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for param in jax.tree.leaves(list(equation.params.values())):
            yield from getattr(param, "consts", ())


def forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """For each output, the input that it passes on untouched, if any. Inputs count from the end, as -1, -2, ..."""
    source = {id(var): index for index, var in enumerate(jaxpr.invars, -len(jaxpr.invars))}
    for equation in jaxpr.eqns:
        bodies = [body for body in jaxprs_in_params(equation.params) if len(body.outvars) == len(equation.outvars)]
        for var, *indices in zip(equation.outvars, *map(forwarded_inputs, bodies), strict=True):
            index = indices[0] if len(set(indices)) == 1 else None
            if index is not None and id(equation.invars[index]) in source:
                source[id(var)] = source[id(equation.invars[index])]
    return [source.get(id(var)) for var in jaxpr.outvars]
